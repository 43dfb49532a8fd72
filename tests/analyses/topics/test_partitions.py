"""Any partitioning of a simulated site gives the same results, in every round and in `site covariates`."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from support.partitions import use_small_partitions
from support.sensitivity import DIFFERENTIAL, compute_distance, record_rounds
from support.studies import write_site, write_study

import omop_topics
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.site import applying, group_sample
from omop_topics.exchange.archive import read_archive
from omop_topics.exchange.matrices import read_matrices
from omop_topics.simulate import simulate_site

TOPICS = {"k": 3, "seeds": 2, "domains": ["conditions", "drugs"], "by_sex": True}
COHORT = {"visits": "inpatient"}


@pytest.fixture(scope="module")
def cdm(tmp_path_factory):
    return simulate_site(tmp_path_factory.mktemp("cdm"), people=1500, analyses=("topics", "orders")).folder


def select_partitioning(name):
    return use_small_partitions(500) if name == "partitioned" else nullcontext()


def test_site_run_thresholds_sampled_partitions_match_one_partition(tmp_path, monkeypatch, cdm):
    monkeypatch.setattr(group_sample, "MIN_SAMPLE_SIZE", 200)
    monkeypatch.setattr(group_sample, "SAMPLE_ENTRY_COUNT", 1)
    monkeypatch.setattr(applying, "MAX_APPLIED_SIZE", 150)
    study, outputs = write_study(tmp_path, cohort=COHORT, topics={**TOPICS, "refinements": 1}), {}
    for name in ("whole", "partitioned"):
        site, inbox = write_site(tmp_path / name, "north", cdm), tmp_path / name / "inbox"
        with select_partitioning(name):
            paths = [omop_topics.site_run(site, study, inbox)]
            for _ in range(2):
                request = omop_topics.coordinator_run(study, inbox, tmp_path / name / "requests")
                paths.append(omop_topics.site_run(site, request, inbox))
            directory = omop_topics.site_covariates(site, study, request)
        outputs[name] = (
            [{name: rows for name, (_, rows) in read_archive(path).tables.items()} for path in paths],
            [(entry.populations.keys(), entry.data.keys()) for entry in omop_topics.site_ledger(site)],
            pd.read_csv(directory / "covariates.csv").sort_values(["rowId", "covariateId"]).to_numpy().tolist(),
        )
    assert outputs["partitioned"] == outputs["whole"]
    # The model is fitted to a sample, but counts the terms of everyone who is not held out.
    rows = outputs["whole"][0][0]
    model = read_matrices(tables.MODEL, rows[tables.MODEL.name])["female",]
    term_people = rows[tables.TERM_PEOPLE.name].to_pandas().query("group == 'female' and level == 'standard'")
    assert rows[tables.GROUP_SIZE.name]["people_low"][0].as_py() > 400
    assert np.sum(model.totals) > 0.6 * term_people["people_low"].sum()


def test_site_run_differential_partitions_give_identical_sums(tmp_path, cdm):
    study = write_study(tmp_path, privacy=DIFFERENTIAL, cohort=COHORT, topics={**TOPICS, "k": 2})
    transcripts = {}
    for name in ("whole", "partitioned"):
        inputs = [study, lambda outbox: omop_topics.coordinator_run(study, outbox, outbox.parent / "requests")]
        with select_partitioning(name):
            transcripts[name] = record_rounds(write_site(tmp_path / name, "north", cdm), inputs)
    whole, partitioned = transcripts.values()
    assert whole.exact_sums.keys() == partitioned.exact_sums.keys() >= {("topics", 2, "prevalence_year")}
    assert not any(compute_distance(sums, partitioned.exact_sums[key]) for key, sums in whole.exact_sums.items())
    assert whole.tables == partitioned.tables
