"""The orders analysis gives the same results in many partitions as in one."""

import duckdb
import numpy as np
import pytest
from support.order_sites import get_order_set_paths, open_orders_context, open_tiny_context, simulate_cdm
from support.partitions import use_small_partitions
from support.sensitivity import DIFFERENTIAL, assert_neighbours, record_rounds
from support.studies import write_site, write_study
from support.tiny_cdm import write_cdm

import omop_topics
from omop_topics.analyses.orders.shared import tables
from omop_topics.analyses.orders.site import evaluation
from omop_topics.analyses.orders.site.admissions import read_admissions
from omop_topics.common.errors import UserError
from omop_topics.exchange.archive import read_archive
from omop_topics.site.execution.row_store import assign_buckets

SETTINGS = {"k": 4, "horizon_hours": [4, 24]}
VISIT = {"concept_id": 9201, "start_day": "2020-03-01", "start_time": "2020-03-01 08:00:00", "end_day": "2020-03-05"}


@pytest.fixture(scope="module")
def cdm(tmp_path_factory):
    """Every result has a range, because limits would be estimated from the first partition alone."""
    cdm = simulate_cdm(tmp_path_factory.mktemp("cdm"), 500, inpatient_share=1, visits_per_person=1)
    path = str(cdm / "measurement.parquet")
    duckdb.from_arrow(duckdb.sql(f"FROM '{path}' WHERE range_low < range_high").to_arrow_table()).write_parquet(path)
    return cdm


def run_threshold_study(directory, cdm):
    """Return each round's tables, a suggestion for each of some visits, and the draft order sets."""
    site = write_site(directory, "site", cdm, orders=get_order_set_paths(cdm))
    study = write_study(directory, orders=SETTINGS | {"cross_validate_below": 0})
    result_paths = [omop_topics.site_run(site, study, directory / "outbox")]
    request = omop_topics.coordinator_run(study, directory / "outbox", directory / "out")
    result_paths.append(omop_topics.site_run(site, request, directory / "outbox"))
    visits = duckdb.sql(f"SELECT DISTINCT visit_occurrence_id FROM '{cdm}/order_set_uses.csv' ORDER BY 1 LIMIT 3")
    return (
        [{name: rows for name, (_, rows) in read_archive(path).tables.items()} for path in result_paths],
        [omop_topics.site_suggest(site, study, visit=visit) for (visit,) in visits.fetchall()],
        omop_topics.site_order_sets(site, study).read_text(),
    )


def test_site_run_thresholds_in_partitions_matches_one_partition(cdm, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "FIT_PERSON_COUNT", 300)
    monkeypatch.setattr(evaluation, "MIN_PEOPLE_PER_TOPIC", 1)
    expected = run_threshold_study(tmp_path / "whole", cdm)
    with use_small_partitions(200):
        assert run_threshold_study(tmp_path / "split", cdm) == expected
    assert list((tmp_path / "split").rglob("admissions.1.npz"))
    assert tables.SET_USAGE.name in expected[0][0] and tables.TRANSFER.name in expected[0][1]


def test_site_run_differential_in_partitions_gives_identical_sums(cdm, tmp_path):
    def record_site(directory, reference=None):
        study = write_study(directory, privacy=DIFFERENTIAL | {"mu": 4}, orders=SETTINGS)
        privacy = {"max_mu": 4, "max_total_mu": 4}
        site = write_site(directory, "site", cdm, lab_limits=[], orders=get_order_set_paths(cdm), privacy=privacy)
        rounds = [study, lambda outbox: omop_topics.coordinator_run(study, outbox, directory / "out")]
        return record_rounds(site, rounds, reference)

    reference = record_site(tmp_path / "whole")
    with use_small_partitions(200):
        distances = assert_neighbours(reference, record_site(tmp_path / "split", reference))
    assert {key[1] for key in distances if key[0] == "orders"} == {1, 2}
    assert not any(distances.values())


def build_visit(person_id, visit_id=None):
    return VISIT | {
        "person_id": person_id,
        "visit_id": visit_id or person_id,
        "start_time": f"2020-03-01 08:{person_id:02}",
    }


def build_drug(person_id, concept_id, time, record_type=32817):
    columns = {"day": "2020-03-01", "time": f"2020-03-01 {time}", "type_concept_id": record_type}
    return {"person_id": person_id, "visit_id": person_id, "concept_id": concept_id, **columns}


def test_read_admissions_constant_time_rare_in_each_partition_is_detected(tmp_path):
    person_ids = range(1, 25)
    drugs = [
        build_drug(person_id, 100 + hour, f"{hour}:{person_id:02}") for person_id in person_ids for hour in (10, 11)
    ]
    drugs += [build_drug(person_id, 150, "09:00", 32818) for person_id in person_ids]
    with (
        use_small_partitions(12),
        open_tiny_context(
            tmp_path, orders={}, visit_occurrence=list(map(build_visit, person_ids)), drug_exposure=drugs
        ) as context,
    ):
        admissions = read_admissions(context)
        partitions = list(admissions.partitions.map(lambda partition: partition.timelines))
    assert len(partitions) == 2 and len(partitions[1]) == evaluation.FOLD_COUNT
    for timelines in (fold for folds in partitions for fold in folds):
        assert np.all(timelines.time[timelines.terms[timelines.item] == "drug:150"] > 15 * 3600)


def test_read_admissions_visit_id_shared_across_partitions_raises_user_error(tmp_path):
    (tmp_path / "sets.csv").write_text("order_set,concept_id\nSepsis,100\n")
    (tmp_path / "uses.csv").write_text(
        "order_set,visit_id,used_datetime\nSepsis,1,2020-03-01 10:05\nSepsis,99,2020-03-01 10:05\n"
    )
    person_ids = np.arange(2, 25)
    shared_ids = person_ids[np.unique(assign_buckets(person_ids, 2), return_index=True)[1]].tolist()
    visits = [build_visit(person_id, 99 if person_id in shared_ids else None) for person_id in range(1, 25)]
    cdm = write_cdm(tmp_path / "cdm", visit_occurrence=visits, drug_exposure=[build_drug(1, 100, "10:05")])
    local_settings = {"order_sets": "sets.csv", "order_set_uses": "uses.csv"}
    with (
        pytest.raises(UserError, match="line 3: in the CDM, several people"),
        use_small_partitions(12),
        open_orders_context(tmp_path, cdm, local_settings=local_settings) as context,
    ):
        read_admissions(context)
