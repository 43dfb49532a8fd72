"""Neighbouring CDMs at the tipping point of each site-wide inference. Person 0 is the one who is removed."""

import tomllib
from contextlib import ExitStack
from dataclasses import replace

import pytest
from support.tiny_cdm import THRESHOLDS_STUDY, open_tiny_snapshot, parse_rows, replace_site_settings

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.checks.terms import check_terms
from omop_topics.site.cdm.clinical.lab_results import compute_daily_means, get_lab_requirements
from omop_topics.site.cdm.clinical.mentions import get_mention_requirements, select_mentions
from omop_topics.site.cdm.clinical.note_coverage import select_processed_notes
from omop_topics.site.cdm.requirements import DataRequirements, TableRequirement
from omop_topics.site.cdm.terms.term_events import build_term_events
from omop_topics.site.cdm.terms.term_rule import TermRule
from omop_topics.study.settings import StudySettings
from omop_topics.vocabulary.concept_set import ConceptSet
from omop_topics.vocabulary.phecodes import PhecodeMap

CONCEPTS = parse_rows("""
    concept_id | name                   | vocabulary_id | code
    1          | Essential hypertension | ICD9CM        | 401
    2          | Hypertension NOS       | ICD9CM        | 401.9
    3          | Hypertension, US       | ICD10CM       | I10
    4          | Hypertension, German   | ICD10GM       | I10
    5          | Diabetes, German       | ICD10GM       | E11.90
    2000000001 | First name             | Ours          | 7
    2000000002 | Second name            | Ours          | 7
""")
PHECODES = PhecodeMap(
    {(9, "401.9"): ("401.1",), (10, "I10"): ("401.1",), (9, "E850"): ("965",), (10, "E85.0"): ("270.33",)}
    | {(9, f"{code / 100:.2f}"): ("1",) for code in range(50_000, 99_999, 10)},
    {},
    True,
)
PHECODE_RULE, SOURCE_RULE = TermRule("conditions", "phecode"), TermRule("conditions", "source")
LAB_RULE = TermRule("measurements")


def build_rows(person_ids, **columns):
    return [{"person_id": person_id, "day": "2020-01-01", **columns} for person_id in person_ids]


def read_terms(snapshot, rule):
    """Return the (person_id, term, name) triples of everyone but person 0."""
    events = build_term_events(snapshot, rule, phecodes=PHECODES)
    rows = snapshot.db.execute(f"SELECT person_id, term_index FROM ({events.sql}) WHERE person_id > 0").fetchall()
    return {(person_id, events.terms[index], events.names[index]) for person_id, index in rows}


def use_thresholds(snapshot):
    return replace(snapshot, study=StudySettings(**snapshot.study.model_dump() | THRESHOLDS_STUDY))


def apply_proposal(snapshot, message):
    return replace_site_settings(snapshot, tomllib.loads(str(message).partition("\n")[2]))


@pytest.fixture
def open_neighbours(tmp_path):
    """Return a function that opens private snapshots with and without person 0, whose note ids are negative."""
    with ExitStack() as stack:

        def open_snapshots(requirements, **tables):
            other_tables = {
                name: [row for row in rows if row.get("person_id") != 0 and row.get("note_id", 0) >= 0]
                for name, rows in tables.items()
            }
            study = {"shared_vocabularies": ["ICD9CM", "ICD10CM", "ICD10GM", "Ours"]}
            return [
                stack.enter_context(
                    open_tiny_snapshot(tmp_path / name, requirements, study=study, concept=CONCEPTS, **rows)
                )
                for name, rows in (("with", tables), ("without", other_tables))
            ]

        yield open_snapshots


def build_serial_rows(person_ids):
    """49 distinct numbers, of which 5 are codes. Person 0 has the 50th, at which they count as serial numbers."""
    rows = [row for number in range(50_001, 50_050) for row in build_rows(person_ids, source_value=number + 1)]
    return rows + build_rows([0], source_value=50_001)


def build_revision_rows(person_ids):
    return build_rows(person_ids, source_value="E850") + build_rows([0], source_value="4019")


def build_edition_rows(person_ids):
    return build_rows(person_ids, source_value="I10") + build_rows([0], source_value="E11.90")


TIPPING_POINTS = {
    "revision": (PHECODE_RULE, build_revision_rows([1]) + build_rows([2], source_value="E850")),
    "edition": (SOURCE_RULE, build_edition_rows([1])),
    "serial_numbers": (PHECODE_RULE, build_serial_rows([1])),
    "phecode_name": (PHECODE_RULE, build_rows(range(11), source_concept_id=2)),
    "parent_name": (
        replace(SOURCE_RULE, parents=1),
        build_rows([1], source_concept_id=2) + build_rows([0], source_concept_id=1),
    ),
    "duplicate_code_name": (
        SOURCE_RULE,
        build_rows([1], source_concept_id=2000000002) + build_rows([0], source_concept_id=2000000001),
    ),
    "lab_limits": (
        LAB_RULE,
        [row for value in range(18) for row in build_rows([1], concept_id=9, value=value)]
        + build_rows([2], concept_id=9, value=100)
        + build_rows([0], concept_id=9, value=5),
    ),
}


@pytest.mark.parametrize("name", TIPPING_POINTS)
def test_build_term_events_private_neighbours_give_identical_terms(open_neighbours, name):
    rule, rows = TIPPING_POINTS[name]
    first, second = open_neighbours(rule.requirements, **{rule.table: rows})
    assert read_terms(first, rule) == read_terms(second, rule)
    if name != "parent_name":  # There the mechanisms differ in what they fetch.
        assert read_terms(use_thresholds(first), rule) != read_terms(use_thresholds(second), rule)


@pytest.mark.parametrize(
    ("rule", "build_condition_rows", "setting"),
    [
        (PHECODE_RULE, build_revision_rows, "icd_revision = 9"),
        (SOURCE_RULE, build_edition_rows, 'icd_editions = ["ICD10GM"]'),
        (PHECODE_RULE, build_serial_rows, 'serial_number_tables = ["condition_occurrence"]'),
    ],
)
def test_build_term_events_undeclared_convention_raises_with_working_setting(
    open_neighbours, rule, build_condition_rows, setting
):
    first, second = open_neighbours(rule.requirements, condition_occurrence=build_condition_rows(range(1, 12)))
    with pytest.raises(UserError) as error:
        read_terms(first, rule)
    assert str(error.value).endswith(f"\n{setting}")
    declared_terms = [read_terms(apply_proposal(snapshot, error.value), rule) for snapshot in (first, second)]
    assert declared_terms[0] == declared_terms[1]
    inferred_terms = read_terms(use_thresholds(first), rule)
    assert {row[:2] for row in declared_terms[0]} == {row[:2] for row in inferred_terms}


def test_build_term_events_contradicted_revision_raises(tmp_path):
    rows = build_rows(range(11), source_value="I10") + build_rows([20], source_value="E850")
    with (
        open_tiny_snapshot(
            tmp_path, PHECODE_RULE.requirements, site={"icd_revision": 9}, condition_occurrence=rows
        ) as snapshot,
        pytest.raises(UserError, match="diagnoses of the other revision"),
    ):
        read_terms(snapshot, PHECODE_RULE)


def test_build_term_events_standard_term_with_two_names_raises(open_neighbours):
    rule = TermRule("conditions")
    rows = build_rows([1], concept_id=2000000002) + build_rows([0], concept_id=2000000001)
    first, second = open_neighbours(rule.requirements, condition_occurrence=rows)
    assert read_terms(second, rule) == {(1, "Ours:7", "Second name")}
    with pytest.raises(UserError, match="different names"):
        read_terms(first, rule)


def test_build_term_events_no_reference_ranges_raises_with_working_limits(open_neighbours):
    rows = [
        {"person_id": person_id, "day": "2020-01-01", "concept_id": 9, "unit_source_value": "K/uL", "value": value}
        for person_id, value in enumerate([7, *[9, 10, 11] * 10, 20])
    ]
    first, second = open_neighbours(LAB_RULE.requirements, measurement=rows)
    with pytest.raises(UserError, match="no flag or reference range") as error:
        read_terms(first, LAB_RULE)
    for snapshot in (first, second):
        assert read_terms(apply_proposal(snapshot, error.value), LAB_RULE) == {(31, "9|high", "9|high")}
    assert read_terms(replace_site_settings(first, {"lab_limits": []}), LAB_RULE) == set()


def test_check_terms_one_test_without_range_proposes_limits(tmp_path):
    rows = [row for value in (9, 10, 11) for row in build_rows(range(11), concept_id=9, value=value)]
    rows += build_rows(range(11), concept_id=8, value=5, range_low=1, range_high=2)
    with open_tiny_snapshot(tmp_path, LAB_RULE.requirements, measurement=rows) as snapshot:
        fixes = [finding.fix for finding in check_terms(snapshot, build_term_events(snapshot, LAB_RULE))]
    assert any('[\n  { concept_id = 9, unit = "", low = 8.3, high = 11.7 },\n]' in fix for fix in fixes)


def test_compute_daily_means_unit_tie_ignores_other_peoples_units(open_neighbours):
    variable = ConceptSet(include=(9,))
    rows = [
        row
        for person_id, unit, value in ((1, "mg/dL", 90), (1, "mmol/L", 5), (0, "aa", 1), (0, "MMOL/l", 2), (0, "zz", 3))
        for row in build_rows([person_id], concept_id=9, unit_source_value=unit, value=value)
    ]
    for snapshot in open_neighbours(get_lab_requirements([variable]), measurement=rows):
        (means,) = compute_daily_means(snapshot, [variable])
        assert means.value[means.offsets[-1] - 1] == 5


def test_select_processed_notes_general_pipeline_tipping_point_keeps_other_notes(open_neighbours):
    note_ids = [-1, *range(1, 12)]
    notes = [{"note_id": note_id, "person_id": max(note_id, 0), "day": "2020-01-01"} for note_id in note_ids]
    mentions = [{"note_id": note_id, "concept_id": concept_id} for note_id in note_ids[:10] for concept_id in (1, 2, 3)]
    requirements = get_mention_requirements() | DataRequirements((TableRequirement("visit_occurrence"),))
    snapshots = open_neighbours(requirements, note=notes, note_nlp=mentions, visit_occurrence=[])

    def count_notes(snapshot):
        return len(snapshot.db.execute(f"FROM {select_processed_notes(snapshot)} WHERE person_id > 0").fetchall())

    assert [count_notes(snapshot) for snapshot in snapshots] == [11, 11]
    assert [count_notes(use_thresholds(snapshot)) for snapshot in snapshots] == [9, 11]


def test_select_mentions_only_person_with_note_nlp_raises(open_neighbours):
    notes = build_rows([0], note_id=-1) + build_rows([1], note_id=1)
    requirements = get_mention_requirements() | DataRequirements(text_without_note_nlp=True)
    first, second = open_neighbours(requirements, note=notes, note_nlp=[{"note_id": -1, "concept_id": 1}])
    assert second.lacks_note_nlp
    with pytest.raises(UserError, match="replace_note_nlp = true"):
        select_mentions(first)


def test_select_mentions_shared_note_id_raises(open_neighbours):
    mentions = [{"note_id": 1, "concept_id": 1}]
    first, second = open_neighbours(get_mention_requirements(), note=build_rows([0, 1], note_id=1), note_nlp=mentions)
    assert second.db.execute(f"SELECT person_id FROM ({select_mentions(second)})").fetchall() == [(1,)]
    with pytest.raises(UserError, match="Make note_id unique"):
        select_mentions(first)
