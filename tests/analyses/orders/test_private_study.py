"""The orders analysis under differential privacy, from CDM rows to the report."""

import math
import shutil
import tomllib
from collections import Counter
from contextlib import contextmanager

import duckdb
import numpy as np
import pytest
from scipy import sparse
from support.order_sites import get_order_set_paths, simulate_cdm
from support.sensitivity import DIFFERENTIAL, assert_neighbours, record_rounds, remove_person, seed_noise
from support.studies import read_table, write_site, write_study
from support.tiny_cdm import write_cdm

import omop_topics
from omop_topics.analyses.orders.coordinator import analysis
from omop_topics.analyses.orders.shared import tables
from omop_topics.analyses.orders.shared.noisy_means import MeanEncoding
from omop_topics.analyses.orders.shared.queries import AccuracyParameters, AdmittedParameters
from omop_topics.analyses.orders.site.contributions import create_contributor
from omop_topics.analyses.orders.site.declarations import check_declarations
from omop_topics.analyses.orders.site.forecast import forecast_precision
from omop_topics.commands.site.context import open_analysis
from omop_topics.common.errors import UserError
from omop_topics.exchange.matrices import TopicCounts
from omop_topics.privacy.queries import NoisySum, SumQuery
from omop_topics.site.disclosure.contribution_bounds import UNIT_NORM, is_in_test_split
from omop_topics.site.disclosure.curator import compute_exact_sums

SETTINGS = {"horizon_hours": [4, 24]}
ADMISSION = {"concept_id": 9201, "start_day": "2020-01-01", "end_day": "2020-01-05"}


def write_private_study(directory, mu=1, **settings):
    return write_study(directory, privacy=DIFFERENTIAL | {"mu": mu}, seed=0, orders=SETTINGS | settings)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with a finished study. north has order sets, and ward is mostly noise."""
    directory = tmp_path_factory.mktemp("private")
    parameters = {"visits_per_person": 1, "inpatient_share": 1, "conditions_per_person": 2}
    sites = []
    for index, (name, person_count) in enumerate({"north": 2000, "south": 2000, "ward": 60}.items()):
        cdm = simulate_cdm(directory / name, person_count, site_index=index, **parameters)
        sites.append(write_site(directory, name, cdm, orders=get_order_set_paths(cdm) if name == "north" else {}))
    with seed_noise():
        omop_topics.rehearse(write_private_study(directory), sites, directory / "out")
    return directory


def test_rehearse_planted_topics_outperform_popularity_beyond_their_intervals(directory):
    rows = [row for row in read_table(directory / "out", "order_metrics") if row["horizon_hours"] == "24"]
    metrics = {(row["site"], row["model_site"], row["method"]): row for row in rows}
    transfer = {
        (row["site"], row["model_site"], row["method"]): row for row in read_table(directory / "out", "order_transfer")
    }
    for site, other_site in (("north", "south"), ("south", "north")):
        lower = float(metrics[site, site, "topics"]["auc_lower"])
        assert lower > float(metrics[site, site, "popularity"]["auc_upper"])
        for model_site in (site, other_site, "network"):
            assert float(transfer[site, model_site, "topics"]["precision_gain_lower"]) > 0
    assert float(metrics["north", "north", "order_sets"]["auc_lower"]) > 0.5


def test_rehearse_small_site_is_mostly_noise_and_not_merged(directory):
    ward_rows = [row for row in read_table(directory / "out", "order_metrics") if row["site"] == "ward"]
    assert {(row["status"], row["auc"]) for row in ward_rows} == {("mostly noise", "")}
    assert "network" in {row["model_site"] for row in ward_rows if row["method"] == "topics"}
    assert {row["site"] for row in read_table(directory / "out", "order_topics")} == {"network", "north", "south"}


def add_extreme_rows(cdm, person_id):
    """Give one person thousands of unique procedures, and non-finite and huge results without a range."""
    visit = f"""(SELECT min(visit_start_datetime) + INTERVAL 5 HOUR FROM '{cdm}/visit_occurrence.parquet'
        WHERE person_id = {person_id})"""
    additions = {
        "procedure_occurrence": f"""SELECT {person_id} AS person_id, 10000000 + range AS procedure_occurrence_id,
            9000000 + range AS procedure_concept_id, {visit} AS procedure_datetime, {visit}::DATE AS procedure_date
            FROM range(3000)""",
        "measurement": f"""SELECT {person_id} AS person_id, 10000000 + row_number() OVER () AS measurement_id, *,
            {visit} AS measurement_datetime, {visit}::DATE AS measurement_date
            FROM (SELECT DISTINCT measurement_concept_id, unit_concept_id FROM '{cdm}/measurement.parquet'),
                 (SELECT unnest(['nan', 'inf', '1e30']::DOUBLE[]) AS value_as_number)""",
    }
    with duckdb.connect() as db:
        for name, query in additions.items():
            path = cdm / f"{name}.parquet"
            db.execute(f"CREATE TABLE {name} AS FROM '{path}' UNION ALL BY NAME {query}")
            db.table(name).write_parquet(str(path))


def build_crafted_request(context, build_request=analysis.build_request):
    """Add models that single out the extreme person's terms, with huge cells, empty topics or no cell."""
    terms = [f"procedure:{9000000 + index}" for index in range(50)]
    counts = np.zeros((3, len(terms)))
    counts[2, ::2] = 1e12
    models = analysis.read_site_models(context) | {
        "crafted": TopicCounts(terms, sparse.csr_array(counts), counts.sum(axis=0)),
        "empty": TopicCounts(terms, sparse.csr_array((1, len(terms))), np.ones(len(terms))),
    }
    rows = tables.MODELS.create_rows({(site,): model for site, model in models.items()})
    return {**build_request(context), tables.MODELS: rows}


def record_site(directory, cdm, local_settings, reference=None, **settings):
    study = write_private_study(directory, **settings)

    def write_request(outbox):
        return omop_topics.coordinator_run(study, outbox, directory / "out")

    return record_rounds(
        write_site(
            directory, "site", cdm, lab_limits=[], orders=local_settings, privacy={"max_mu": 4, "max_total_mu": 4}
        ),
        [study, write_request],
        reference,
    )


def test_site_run_removing_one_person_moves_each_sum_within_its_sensitivity(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(analysis, "build_request", build_crafted_request)
    cdm = shutil.copytree(directory / "north", tmp_path / "cdm")
    person_ids = duckdb.sql(f"""
        SELECT DISTINCT person_id FROM '{cdm}/visit_occurrence.parquet'
        SEMI JOIN '{cdm}/order_set_uses.csv' USING (visit_occurrence_id) ORDER BY 1
    """).fetchnumpy()["person_id"]
    is_test = is_in_test_split(person_ids, 0)
    train_id, test_id, ordinary_id = person_ids[~is_test][0], *person_ids[is_test][:2]
    for person_id in (train_id, test_id):
        add_extreme_rows(cdm, person_id)
    local_settings = get_order_set_paths(cdm)
    reference = record_site(tmp_path / "all", cdm, local_settings)
    queries = {key: query for key, query in reference.queries.items() if key[0] == "orders"}
    fractions = Counter()
    for query in queries.values():
        fractions[query.split] += query.fraction
    assert fractions == pytest.approx({"train": 1, "test": 1})

    for person_id, split in ((train_id, "train"), (test_id, "test"), (ordinary_id, "test")):
        neighbour = remove_person(cdm, tmp_path / f"cdm{person_id}", person_id)
        uses = neighbour / "order_set_uses.csv"
        duckdb.sql(f"""
            FROM '{cdm}/order_set_uses.csv' SEMI JOIN '{neighbour}/visit_occurrence.parquet' USING (visit_occurrence_id)
        """).write_csv(str(uses))
        transcript = record_site(tmp_path / str(person_id), neighbour, get_order_set_paths(neighbour), reference)
        distances = assert_neighbours(reference, transcript)
        assert {query.split for key, query in queries.items() if distances[key] > 0} == {split}
        if split == "test":
            assert all(distances[key] > 0 for key, query in queries.items() if key[1] == 2)
    assert any(isinstance(query.parameters, AccuracyParameters) for key, query in queries.items() if key[1] == 2)


def write_tiny_cdm(directory, person_count, *, visit_time=None, drug_time=None):
    """Write one admission per person, with a drug and a result that has no range. Times vary unless given."""
    person_ids = range(1, person_count + 1)
    event = {"day": "2020-01-01", "type_concept_id": 32817}

    def format_time(time, hour, person_id):
        return f"2020-01-01 {time or f'{hour:02}:{person_id % 60:02}:01'}"

    return write_cdm(
        directory,
        visit_occurrence=[
            ADMISSION | {"visit_id": i, "person_id": i, "start_time": format_time(visit_time, 1, i)} for i in person_ids
        ],
        drug_exposure=[
            event | {"person_id": i, "concept_id": 1000, "time": format_time(drug_time, 9, i)} for i in person_ids
        ],
        measurement=[
            event | {"person_id": i, "concept_id": 2000, "time": format_time(None, 2, i), "value": 100 * (i < 3) + i}
            for i in person_ids
        ],
    )


def test_site_run_at_detection_boundaries_stays_within_sensitivity(tmp_path):
    """From 19 to 20 rows, detection would find a constant time of day, and would estimate a normal range."""
    transcripts = []
    for count in (20, 19):
        cdm = write_tiny_cdm(tmp_path / f"cdm{count}", count, drug_time="09:00:00")
        # At mu = 1, a cohort of this size is too close to the noise to release anything.
        transcripts.append(record_site(tmp_path / str(count), cdm, {}, *transcripts, mu=4, horizon_hours=24))
    assert_neighbours(*transcripts)
    fractions = [query.fraction for key, query in transcripts[0].queries.items() if key[0] == "orders"]
    assert sum(fractions) == pytest.approx(2)


@contextmanager
def open_private_context(directory, cdm, **local_settings):
    site = write_site(directory, "site", cdm, lab_limits=[], orders=local_settings)
    with open_analysis(site, write_private_study(directory), "orders") as context:
        yield context


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"visit_time": "00:00:00"}, {"whole_days": True}),
        ({"drug_time": "09:00:00"}, {"constant_time_types": {"drug": [32817]}}),
    ],
)
def test_get_partitions_contradicted_declaration_stops_until_the_line_is_pasted(tmp_path, times, expected):
    cdm = write_tiny_cdm(tmp_path / "cdm", 60, **times)
    query = SumQuery(name="admitted", fraction=1, size=1, parameters=AdmittedParameters())
    with open_private_context(tmp_path, cdm) as context, pytest.raises(UserError) as error:
        create_contributor(context).get_partitions(query)
    assert tomllib.loads(str(error.value).rpartition("set: ")[2]) == expected
    with open_private_context(tmp_path, cdm, **expected) as context:
        assert check_declarations(context) == []
        assert compute_exact_sums(query, create_contributor(context), 0) / UNIT_NORM == pytest.approx([60])


def test_compute_exact_sums_no_admission_gives_zero(tmp_path):
    visits = [ADMISSION | {"visit_id": i, "person_id": i, "concept_id": 9202} for i in range(1, 30)]
    query = SumQuery(name="admitted", fraction=1, size=1, parameters=AdmittedParameters())
    with open_private_context(tmp_path, write_cdm(tmp_path / "cdm", visit_occurrence=visits)) as context:
        assert compute_exact_sums(query, create_contributor(context), 0).tolist() == [0]


@pytest.mark.parametrize(("name", "expected_level"), [("south", "ok"), ("ward", "warning")])
def test_forecast_precision_agrees_with_the_study(directory, tmp_path, name, expected_level):
    with open_private_context(tmp_path, directory / name) as context:
        findings = forecast_precision(context, context.snapshot.cohort_size, 0.96)
    assert [finding.level for finding in findings] == [expected_level] * 2


def test_estimate_moments_negligible_noise_returns_the_sample_moments():
    values, encoding = np.random.default_rng(0).beta(5, 2, (300, 2)), MeanEncoding(2, [(0, 1)])
    vectors = encoding.encode_values(values)
    assert np.linalg.norm(encoding.encode_values(np.array([[1.0, 0.0]]))) == pytest.approx(encoding.l2_bound)
    moments, differences = encoding.estimate_moments(NoisySum(vectors.sum(axis=0), 1e-9))
    assert math.isclose(moments.people, 300)
    np.testing.assert_allclose([moments.mean, moments.variance], [values.mean(axis=0), values.var(axis=0)])
    np.testing.assert_allclose(differences.variance, np.var(values[:, 0] - values[:, 1]))
