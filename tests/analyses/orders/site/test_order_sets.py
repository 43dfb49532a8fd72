from contextlib import contextmanager

import duckdb
import numpy as np
import pytest
from support.engines import load_duckdb
from support.order_sites import open_orders_context
from support.tiny_cdm import write_cdm

from omop_topics.analyses.orders.site.admissions import read_admissions
from omop_topics.analyses.orders.site.evaluation import EvaluationProtocol
from omop_topics.analyses.orders.site.usage import compute_usage_measures
from omop_topics.common.errors import UserError

ORAL, IV = 4132161, 4171047
CONTENTS = "order_set,concept_id,route_concept_id\nSepsis,1,\nSepsis,2,4171047\nSepsis,3,\nSepsis,4,\nOther,5,\n"
USES = "order_set,visit_occurrence_id,used_datetime\nSepsis,10,2020-03-21 10:05\nSepsis,10,2020-03-23 10:05\n"
ORDERS = [
    (1, ORAL, "21 09:01"),
    (2, IV, "21 10:05"),
    (2, ORAL, "21 10:05"),
    (3, IV, "21 14:07"),
    (5, IV, "21 15:09"),
    (4, IV, "23 15:11"),
    (6, IV, "23 15:13"),
]


def write_example_cdm(directory):
    visit_dates = {"start_day": "2020-03-21", "start_time": "2020-03-21 08:00:00", "end_day": "2020-03-25"}
    return write_cdm(
        directory / "cdm",
        visit_occurrence=[{"visit_id": 10, "person_id": 1, "concept_id": 9201, **visit_dates}],
        drug_exposure=[
            {"person_id": 1, "concept_id": drug, "route_concept_id": route}
            | {"day": f"2020-03-{time[:2]}", "time": f"2020-03-{time}:00"}
            for drug, route, time in ORDERS
        ],
    )


@contextmanager
def open_context_with_files(directory, contents=CONTENTS, uses=USES):
    (directory / "sets.csv").write_text(contents)
    (directory / "uses.csv").write_text(uses)
    with open_orders_context(
        directory, write_example_cdm(directory), local_settings={"order_sets": "sets.csv", "order_set_uses": "uses.csv"}
    ) as context:
        yield context


def build_protocol(context):
    admissions = read_admissions(context)
    ((timelines, uses),) = admissions.partitions.map(lambda partition: (partition.timelines[0], partition.uses))
    contents = admissions.order_sets.contents.build_matrix(timelines.terms[: timelines.n_orders].tolist())
    return EvaluationProtocol(timelines, context.settings, uses, contents)


def assert_expected_metrics(protocol):
    measures = compute_usage_measures(protocol.timelines, protocol.uses, protocol.contents)
    assert {name: values.item() for name, values in measures.items()} == {
        "sets_used": 1,
        "orders": 5,
        "orders_from_sets": 1,
        "orders_offered": 4,
        "precision": 1 / 4,
        "recall": 1 / 5,
    }
    # Drug 1 is a prior order, so the set offers three candidates, and every method's cutoff is 3.
    ascending_scores = np.arange(protocol.timelines.n_orders)[None]
    metrics = protocol.score_methods(np.array([0]), lambda *_: [("last", ascending_scores)])
    assert metrics["order_sets"][0, -1, 1:].tolist() == [2 / 3, 2 / 4]
    assert metrics["order_sets"][0, 0, 1:].tolist() == [1 / 3, 1 / 2]
    assert metrics["last"][0, -1, 1:].tolist() == [1 / 3, 1 / 4]


def test_compute_usage_measures_worked_example_matches_expected_values(tmp_path):
    with open_context_with_files(tmp_path) as context:
        assert_expected_metrics(build_protocol(context))


def test_read_order_sets_spreadsheet_export_is_parsed(tmp_path):
    uses = "Uses in March\n\nOrder Set;Visit ID;Used at\n SEPSIS ;10.0;21/03/2020 10:05\n;;\n"
    with open_context_with_files(tmp_path, CONTENTS.upper().replace(",", "\t"), uses) as context:
        assert_expected_metrics(build_protocol(context))


def test_read_order_sets_database_tables_are_read(tmp_path):
    load_duckdb(write_example_cdm(tmp_path), tmp_path / "cdm.duckdb")
    with duckdb.connect(tmp_path / "cdm.duckdb") as db:
        for name, text in {"sets": CONTENTS, "uses": USES}.items():
            (tmp_path / "rows.csv").write_text(text)
            db.read_csv(tmp_path / "rows.csv").to_table(name)
    local_settings = {"order_sets_table": "sets", "order_set_uses_table": "uses"}
    with open_orders_context(tmp_path, tmp_path / "cdm.duckdb", local_settings=local_settings) as context:
        assert_expected_metrics(build_protocol(context))


def test_read_uses_dates_only_uses_whole_days(tmp_path):
    with open_context_with_files(tmp_path, uses=USES.replace(" 10:05", "")) as context:
        protocol = build_protocol(context)
    assert protocol.timelines.whole_days and protocol.uses.time.tolist() == [0]


def test_read_uses_untimed_use_among_timed_uses_is_excluded(tmp_path):
    with open_context_with_files(tmp_path, uses=USES + "Other,10,2020-03-21\n") as context:
        assert_expected_metrics(build_protocol(context))


@pytest.mark.parametrize(
    ("uses", "message"),
    [
        (USES.replace("Sepsis", "Stroke"), "uses.csv, line 2: its order_set is not in sets.csv"),
        (USES.replace("2020-03-23 10:05", ""), "line 3: used_datetime is empty"),
        (USES.replace("2020-03-2", "2019-03-2"), "used_datetime more than a day outside"),
        ("order_set,visit_id,used_datetime,person_id\nSepsis,10,2020-03-21 10:05,2\n", "another person_id"),
        (USES.splitlines()[0], "uses.csv has no rows"),
    ],
)
def test_read_order_sets_invalid_uses_raises_user_error(tmp_path, uses, message):
    with pytest.raises(UserError, match=message), open_context_with_files(tmp_path, uses=uses) as context:
        read_admissions(context)


def test_site_settings_contents_without_uses_raises_user_error(tmp_path):
    with (
        pytest.raises(UserError, match="contents and their uses"),
        open_orders_context(tmp_path, "cdm", local_settings={"order_sets": "a"}),
    ):
        pass
