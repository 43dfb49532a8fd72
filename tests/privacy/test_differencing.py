"""No count below min_cell_count is determined by a small site's releases. The relations are in linked_counts.py."""

import copy

import pytest
from support.case_differencing import ExactRound
from support.linked_counts import SiteConstraints
from support.studies import write_site, write_study

import omop_topics
from omop_topics.analyses.topics.site.corpus import build_corpus, build_term_rule, find_events, read_group_indices
from omop_topics.commands.site.context import open_analysis
from omop_topics.simulate import simulate_site
from omop_topics.site.disclosure.thresholds import apply_disclosure_control

MIN_CELL_COUNTS = {"north": 11, "south": 6}
SIMULATION_PARAMETERS = {
    "people": 450,
    "labels": 450,
    "note_concepts": 0,
    "visits_per_person": 3,
    "inpatient_share": 0.5,
}


def count_term_people(site, study):
    person_counts = {}
    with open_analysis(site, study, "topics") as context:
        snapshot, settings = context.snapshot, context.settings
        group_indices = read_group_indices(snapshot, settings.groups)
        for level in ("standard", "source"):
            corpus = build_corpus(snapshot, [find_events(snapshot, build_term_rule(settings, "conditions", level))])
            for index, group in enumerate(settings.groups):
                counts = corpus.counts[group_indices == index].count_nonzero(axis=0)
                person_counts |= {
                    (group.name, level, term): count for term, count in zip(corpus.terms, counts, strict=True) if count
                }
    return person_counts


def get_parent_terms(simulated):
    return {
        ("source", f"{vocabulary}:{code}"): ("standard", str(diagnosis.concept_id))
        for diagnosis in simulated.planted.diagnoses
        for vocabulary, code in (("ICD10CM", diagnosis.icd10), ("ICD9CM", diagnosis.icd9))
    }


@pytest.fixture(scope="module")
def site_constraints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("differencing")
    study = write_study(
        directory,
        min_cell_count=6,
        cohort={"max_age": 93},
        topics={"k": 8, "seeds": 1, "by_sex": True},
        process={"labs": ["creatinine", "lipase"], "notes": [], "max_lag": 5},
        orders={"k": [4]},
        cases={},
    )
    sites, simulated = {}, {}
    for index, (name, min_cell_count) in enumerate(MIN_CELL_COUNTS.items()):
        simulated[name] = simulate_site(
            directory / name, name, site_index=index, conditions_per_person=6, **SIMULATION_PARAMETERS
        )
        cdm = simulated[name].folder
        order_sets = {"order_sets": cdm / "order_sets.csv", "order_set_uses": cdm / "order_set_uses.csv"}
        sites[name] = write_site(
            directory, name, cdm, min_cell_count=min_cell_count, cases={"labels": cdm / "labels.csv"}, orders=order_sets
        )

    rounds, aggregates, request = {name: [] for name in sites}, [], None

    def record_and_release(values, *arguments):
        aggregates.append(values)
        return apply_disclosure_control(values, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("omop_topics.site.disclosure.gate.apply_disclosure_control", record_and_release)
        for round_number in (1, 2):
            if round_number == 2:
                request = omop_topics.coordinator_run(study, directory / "inbox", directory / "out")
            for name, site in sites.items():
                rounds[name].append(ExactRound(site, study, request, directory / "inbox"))
    return {
        name: SiteConstraints(
            rounds[name],
            aggregates[index :: len(sites)],
            count_term_people(site, study),
            get_parent_terms(simulated[name]),
        )
        for index, (name, site) in enumerate(sites.items())
    }


@pytest.mark.parametrize(("site", "min_cell_count"), MIN_CELL_COUNTS.items())
def test_find_determined_secrets_full_study_finds_none(site_constraints, site, min_cell_count):
    system = site_constraints[site]
    assert system.find_unmodelled_tables() == set()
    assert sum(0 < count.evaluate(system.true_values) < min_cell_count for count in system.secrets.values()) > 500
    assert system.find_determined_secrets(min_cell_count) == []


def test_find_determined_secrets_exact_totals_finds_a_small_count(site_constraints):
    system = copy.copy(site_constraints["north"])
    system.constraints = list(system.constraints)
    for total in system.totals:
        system.add_equality(total, total.evaluate(system.true_values))
    assert any(name[0] == "lost at" for name in system.find_determined_secrets(11))
