"""The curator replays only equal queries, and releases nothing that exact data decided."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from support.sensitivity import DIFFERENTIAL, seed_noise
from support.studies import write_site, write_study
from support.tiny_cdm import write_cdm

import omop_topics
from omop_topics.common.errors import AnalysisSkippedError, UserError
from omop_topics.privacy.queries import SumQuery
from omop_topics.registry.specs import load_site
from omop_topics.site.disclosure import mechanisms
from omop_topics.site.disclosure.accountant import Accountant
from omop_topics.site.disclosure.charges import Run
from omop_topics.site.disclosure.contribution_bounds import UNIT_NORM
from omop_topics.site.disclosure.curator import LedgerCurator
from omop_topics.site.disclosure.ledger import Ledger
from omop_topics.site.execution.partitions import Partitioned

QUERY = SumQuery(name="sum", fraction=0.25, size=3)


@pytest.fixture
def create_curator(tmp_path):
    site = load_site(write_site(tmp_path, "north", tmp_path)).settings
    run = Run(
        site="north",
        cdm_location="cdm",
        study="study",
        fingerprint="fingerprint",
        study_mu=1,
        analysis="topics",
        weight=1,
        round=1,
        snapshot="snapshot",
        inputs="",
    )

    def create(compute_contributions=lambda query: (), get_names=None):
        partitions = Partitioned.from_value(SimpleNamespace(compute_contributions=compute_contributions))
        contributor = SimpleNamespace(get_partitions=lambda query: partitions, get_names=get_names)
        return LedgerCurator(Accountant(Ledger(site), site.privacy), run, 0, contributor)

    with seed_noise():
        yield create


@pytest.mark.parametrize("change", [{"size": 4}, {"l2_bound": 2.0}, {"fraction": 0.5}, {"split": "test"}])
def test_measure_other_query_with_a_stored_name_is_not_replayed(create_curator, change):
    answer = create_curator().measure(QUERY)
    np.testing.assert_array_equal(create_curator().measure(QUERY).values, answer.values)
    with pytest.raises(UserError, match="already answered"):
        create_curator().measure(replace(QUERY, **change))


def test_measure_concurrent_runs_get_one_draw(create_curator):
    concurrent_answers = []

    def measure_concurrently(query):
        concurrent_answers.append(create_curator().measure(query))
        return ()

    answer = create_curator(measure_concurrently).measure(QUERY)
    np.testing.assert_array_equal(answer.values, concurrent_answers[0].values)


def test_get_names_data_dependent_skip_stops_the_run(create_curator):
    with pytest.raises(UserError, match="No rows") as caught:
        create_curator(get_names=Mock(side_effect=AnalysisSkippedError("No rows."))).get_names(["term"])
    assert not isinstance(caught.value, AnalysisSkippedError)


def test_site_run_one_person_with_large_noise_releases_nothing(tmp_path, monkeypatch):
    def add_four_sds(sums, mu):
        return mechanisms.NoisyIntegers(sums + int(4 * UNIT_NORM / mu), (), UNIT_NORM / mu, mu**2, 0.0)

    monkeypatch.setattr(mechanisms, "add_noise", add_four_sds)
    conditions = [{"person_id": 1, "concept_id": 320128, "day": "2020-01-01"}]
    site = write_site(tmp_path, "north", write_cdm(tmp_path / "cdm", condition_occurrence=conditions))
    study = write_study(tmp_path, privacy=DIFFERENTIAL, topics={"k": 2})
    with pytest.raises(UserError, match="fewer than 38 people after privacy noise"):
        omop_topics.site_run(site, study, tmp_path / "outbox")
