"""Studies of simulated sites under differential privacy."""

import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from support.sensitivity import DIFFERENTIAL, record_rounds, seed_noise
from support.studies import read_table, write_site, write_study

import omop_topics
from omop_topics.analyses.cases.site.forecast import forecast_precision
from omop_topics.commands.site.context import open_analysis
from omop_topics.simulate import simulate_site

PARAMETERS = {"analyses": ("cases",), "note_concepts": 0, "visits_per_person": 1, "inpatient_share": 1}


@pytest.fixture(scope="module")
def cdms(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cdms")
    return {
        name: simulate_site(directory / name, name, people=person_count, site_index=index, **PARAMETERS)
        for index, (name, person_count) in enumerate({"north": 900, "south": 600, "east": 250}.items())
    }


@pytest.fixture(scope="module", params=[False, True], ids=["two_rounds", "third_round"])
def study(request, cdms, tmp_path_factory):
    """North has labels from round 1, south from round 2, and east has none."""
    directory = tmp_path_factory.mktemp("private")
    labels = {"north": {"labels": cdms["north"].folder / "labels.csv"}, "south": {"labels": "late.csv"}, "east": {}}
    sites = {name: write_site(directory, name, cdm.folder, cases=labels[name]) for name, cdm in cdms.items()}
    round_input = path = write_study(directory, privacy=DIFFERENTIAL, cases={"third_round": request.param})
    fractions = {name: Counter() for name in sites}
    for _ in range(2 + request.param):
        for name, site in sites.items():
            for (analysis, _, _), query in record_rounds(site, [round_input]).queries.items():
                fractions[name][query.split] += query.fraction * (analysis == "cases")
        round_input = omop_topics.coordinator_run(path, directory / "outbox", directory / "out")
        shutil.copy(cdms["south"].folder / "labels.csv", directory / "late.csv")
    metrics = {
        (row["site"], row["model_site"], row["method"], row["scored_on"]): row
        for row in read_table(directory / "out", "case_metrics")
        if row["stratum"] == "all"
    }
    return SimpleNamespace(
        output_directory=directory / "out",
        cdms=cdms,
        fractions=fractions,
        metrics=metrics,
        has_third_round=request.param,
    )


def test_build_release_early_late_or_no_labels_fractions_sum_to_one(study):
    for fractions in study.fractions.values():
        assert [fractions["all"] + fractions[split] for split in ("train", "test")] == pytest.approx([1, 1])


@pytest.mark.parametrize("site", ["north", "south"])
def test_case_metrics_fixed_rules_recover_planted_rates(study, site):
    planted = study.cdms[site].cases
    for method, rates in {"concept_search": planted.search, "icd": planted.icd}.items():
        row = study.metrics[site, site, method, "labelled"]
        for name, rate in rates._asdict().items():
            assert float(row[name]) == pytest.approx(rate, abs=0.1)
            assert 0 < float(row[f"{name}_noise_sd"]) < float(row[f"{name}_ci_high"]) - float(row[f"{name}_ci_low"])


def test_case_metrics_learned_model_is_validated_at_other_site(study):
    terms = {row["term"] for row in read_table(study.output_directory, "case_features") if row["site"] == "north"}
    assert str(study.cdms["north"].cases.concept_id) in terms
    assert float(study.metrics["south", "north", "logistic_model", "labelled"]["sensitivity"]) > 0.8
    assert ("south", "south", "logistic_model", "test") in study.metrics
    assert (("north", "south", "logistic_model", "labelled") in study.metrics) == study.has_third_round
    assert (("north", "network", "logistic_model", "test") in study.metrics) == study.has_third_round


def test_case_agreement_site_without_labels_scores_definitions_against_codes(study):
    rows = read_table(study.output_directory, "case_agreement")
    assert ("east", "north", "logistic_model") in {(row["site"], row["model_site"], row["method"]) for row in rows}


def test_site_run_few_people_skips_on_noisy_count(tmp_path):
    cdm = simulate_site(tmp_path / "cdm", "west", people=200, **PARAMETERS | {"inpatient_share": 0})
    study_path = write_study(tmp_path, privacy=DIFFERENTIAL, cases={})
    with seed_noise(), pytest.raises(omop_topics.UserError, match="under the privacy noise"):
        omop_topics.site_run(write_site(tmp_path, "west", cdm.folder), study_path, tmp_path / "outbox")


def test_forecast_precision_small_mu_warns_of_noisy_prevalence(tmp_path):
    cdm = simulate_site(tmp_path / "cdm", "west", people=200, **PARAMETERS)
    study_path = write_study(tmp_path, privacy=DIFFERENTIAL, cases={})
    with open_analysis(write_site(tmp_path, "west", cdm.folder), study_path, "cases") as context:
        assert [forecast_precision(context, 10_000, mu)[0].level for mu in (0.35, 0.01)] == ["ok", "warning"]
