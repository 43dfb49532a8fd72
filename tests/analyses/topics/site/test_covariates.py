"""`site covariates` with a model file of two topics, on small CDMs."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support.studies import run_command, write_site, write_study
from support.tiny_cdm import open_cdm_snapshot, write_cdm

import omop_topics
from omop_topics.analyses.topics.site import entries
from omop_topics.common.errors import UserError
from omop_topics.exchange.model_file import ModelMetadata, SavedModel, encode_model
from omop_topics.site.cdm.cohort.builder import derive_index_entries
from omop_topics.site.cdm.requirements import DataRequirements

INDEX_DAY = date(2020, 6, 1)
STUDY = {"name": "applied", "cohort": {"definition_id": 1}}
# (person_id, days from INDEX_DAY), and for conditions also the concept id. Person 9 is 50 from 2020.
ENTRIES = [(9, 0), (9, -400), (9, 20), (7, 0)]
CONDITIONS = [(9, -500, 101), (9, -1, 102), (9, 0, 103), (9, 30, 104), (7, 0, 101)]


def write_model(directory, group="all", analysis="topics", mechanism="differential", **topics):
    settings = {"name": "trained", "privacy": {"mechanism": mechanism}, "topics": {"k": 2, **topics}}
    metadata = ModelMetadata(analysis=analysis, site="network", group=group, settings=settings)
    terms, counts = ["101", "102", "103", "104"], np.array([[90, 90, 1, 1], [1, 1, 90, 90]], np.float32)
    model = SavedModel(metadata, terms, terms, np.array([1, 2]), ["first", "second"], counts, np.array([0.5, 0.5]))
    (path := directory / "model.zip").write_bytes(encode_model(model))
    return path


def create_site(directory, cohort_entries=ENTRIES, conditions=CONDITIONS):
    def get_day(offset):
        return INDEX_DAY + timedelta(int(offset))

    cdm = write_cdm(
        directory / "cdm",
        condition_occurrence=[
            {"person_id": person_id, "day": get_day(offset), "concept_id": concept_id}
            for person_id, offset, concept_id in conditions
        ],
        visit_occurrence=[
            {"visit_id": index, "person_id": person_id, "concept_id": 9201, "start_day": get_day(offset)}
            for index, (person_id, offset) in enumerate(cohort_entries, 1)
        ],
        cohort=[
            {
                "cohort_definition_id": 1,
                "subject_id": person_id,
                "cohort_start_date": get_day(offset),
                "cohort_end_date": get_day(offset),
            }
            for person_id, offset in cohort_entries
        ],
    )
    return write_site(directory, "north", cdm, privacy={})


def compute_weights(site, study, model_file, **options):
    return pd.read_parquet(omop_topics.site_covariates(site, study, model_file, **options) / "weights.parquet")


def test_site_covariates_later_outcome_is_predicted_only_if_window_includes_it(tmp_path):
    rng = np.random.default_rng(0)
    person_ids = np.arange(1, 1001)
    has_outcome = rng.random(len(person_ids)) < 0.5
    conditions = [(person_id, -rng.integers(1, 300), rng.integers(101, 104)) for person_id in person_ids.repeat(3)]
    conditions += [(person_id, offset, 104) for person_id in person_ids[has_outcome] for offset in range(0, 80, 10)]
    site, model = create_site(tmp_path, [(person_id, 0) for person_id in person_ids], conditions), write_model(tmp_path)
    default_weights = compute_weights(site, STUDY, model)
    for column in ("topic_2", "term_count"):
        assert roc_auc_score(has_outcome, default_weights[column]) == pytest.approx(0.5, abs=0.06)
    assert roc_auc_score(has_outcome, compute_weights(site, STUDY, model, window=(-365, 365))["topic_2"]) > 0.95


@pytest.mark.parametrize(
    ("cohort", "expected_counts"),
    [
        ({"definition_id": 1}, [0, 1, 2, 3]),
        ({"visits": "inpatient"}, [0, 1, 2, 3]),
        ({"definition_id": 1, "window": [-365, 365]}, [0, 1, 1, 2]),
    ],
)
def test_site_covariates_several_entries_use_own_prior_events(tmp_path, monkeypatch, cohort, expected_counts):
    monkeypatch.setattr(entries, "BATCH_SIZE", 3)
    weights = compute_weights(create_site(tmp_path), {"name": "applied", "cohort": cohort}, write_model(tmp_path))
    assert [(row.person_id, (row.index_date - INDEX_DAY).days) for row in weights.itertuples()] == sorted(ENTRIES)
    assert weights["term_count"].tolist() == expected_counts
    assert weights["topic_1"].isna().tolist() == [True, False, False, False]


def test_site_covariates_long_format_numbers_entries_and_uses_analysis_id(tmp_path):
    site, study = create_site(tmp_path), write_study(tmp_path, cohort={"definition_id": 1})
    options = ["--analysis-id", 42, "--window", -365, 0, "--out", tmp_path / "out"]
    assert run_command("site", "covariates", site, study, write_model(tmp_path), *options).exit_code == 0
    covariates, references, analyses = (
        pd.read_csv(tmp_path / "out" / f"{name}.csv") for name in ("covariates", "covariateRef", "analysisRef")
    )
    assert references["covariateId"].tolist() == [1042, 2042, 9999042]
    assert analyses[["analysisId", "startDay", "endDay"]].to_numpy().tolist() == [[42, -365, 0]]
    assert covariates.query("covariateId == 9999042").drop(columns="covariateId").to_numpy().tolist() == [
        [1, 1, 7, "2020-06-01"],
        [2, 1, 9, "2019-04-28"],
        [3, 2, 9, "2020-06-01"],
        [4, 2, 9, "2020-06-21"],
    ]


@pytest.mark.parametrize("mechanism", ["differential", "thresholds"])
def test_site_covariates_model_file_gives_same_weights_alone_and_stores_nothing(tmp_path, mechanism):
    model = write_model(tmp_path, mechanism=mechanism)
    in_cohort = compute_weights(create_site(tmp_path), {"name": "everyone"}, model)
    alone = compute_weights(create_site(tmp_path, ENTRIES[:1], CONDITIONS[:-1]), {"name": "everyone"}, model)
    assert in_cohort["person_id"].tolist() == [7, 9]
    assert alone.equals(in_cohort[1:].reset_index(drop=True))
    assert not [*tmp_path.rglob("snapshot.duckdb*"), *tmp_path.glob("ledger/**/*.*")]


def test_site_covariates_model_file_uses_own_filters_and_age_at_entry(tmp_path):
    model = write_model(tmp_path, "age 50+", age_groups=[0, 50], exclude=[102])
    weights = compute_weights(create_site(tmp_path), {**STUDY, "topics": {"exclude": [101, 103]}}, model)
    assert weights["term_count"].fillna(-1).tolist() == [0, -1, 1, 2]
    assert weights["age_50_up_topic_1"].notna().tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("cohort", "options", "expected_message"),
    [
        ({"definition_id": 1, "window": [0, 30]}, {}, "no day before the index day"),
        ({"definition_id": 1, "window": [-30, -1]}, {"window": (-60, -1)}, "widen window"),
        ({"definition_id": 1}, {"window": (-1, -5)}, "in that order"),
        ({"definition_id": 1}, {"window": (200, 300)}, "No person"),
        ({}, {"window": (-5, -1)}, "counts days from an index date"),
        ({}, {"analysis_id": 1000}, "from 1 to 999"),
        ({}, {"model": "south"}, "only the model 'network'"),
    ],
)
def test_site_covariates_invalid_options_are_rejected(tmp_path, cohort, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        compute_weights(create_site(tmp_path), {"name": "applied", "cohort": cohort}, write_model(tmp_path), **options)
    assert not list(tmp_path.rglob("weights.parquet"))


@pytest.mark.parametrize("cohort", [{}, {"visits": "inpatient"}])
def test_derive_index_entries_read_only_snapshot_matches_stored_entries(tmp_path, cohort):
    create_site(tmp_path)
    cohort = {"definition_id": 1, "min_age": 50, **cohort}
    with open_cdm_snapshot(tmp_path / "cdm", tmp_path / "work", DataRequirements(), cohort=cohort) as snapshot:
        expected = snapshot.db.execute("FROM index_entry").fetchall()
        snapshot.db.unregister("index_entry")
        derive_index_entries(snapshot.db, snapshot.study.cohort)
        assert len(expected) == 3
        assert snapshot.db.execute("FROM temp.index_entry").fetchall() == expected


def test_site_covariates_orders_model_is_rejected(tmp_path):
    with pytest.raises(UserError, match="Pass a topics model file"):
        compute_weights(create_site(tmp_path), STUDY, write_model(tmp_path, analysis="orders"))
