"""Properties of a site's data that are inferred on the first partition, and hold in all."""

from datetime import date, timedelta

from support.partitions import use_small_partitions
from support.tiny_cdm import THRESHOLDS_STUDY, open_tiny_snapshot

from omop_topics.site.cdm.clinical.abnormal_results import select_abnormal_results
from omop_topics.site.cdm.clinical.mentions import get_mention_requirements
from omop_topics.site.cdm.clinical.note_coverage import select_processed_notes
from omop_topics.site.cdm.terms.term_events import build_term_events
from omop_topics.site.cdm.terms.term_rule import TermRule

PEOPLE = range(1, 121)


def map_partitions(tmp_path, requirements, task, **tables):
    with (
        use_small_partitions(40),
        open_tiny_snapshot(tmp_path, requirements, study=THRESHOLDS_STUDY, **tables) as snapshot,
    ):
        results = list(snapshot.partition(requirements).map(task))
    assert len(results) == 3
    return results


def read_last_processed_day(snapshot):
    sql = f"SELECT max(day), count(*) / count(DISTINCT person_id) FROM {select_processed_notes(snapshot)}"
    return snapshot.db.execute(sql).fetchall()[0]


def test_select_processed_notes_pipeline_end_is_applied_in_every_partition(tmp_path):
    days = [date(2020, 1, 1) + timedelta(100 * index) for index in range(6)]
    notes = [
        {"note_id": 10 * person + index, "person_id": person, "day": day}
        for person in PEOPLE
        for index, day in enumerate(days)
    ]
    mentions = [
        {"note_id": note["note_id"], "concept_id": 5}
        for note in notes
        if note["day"] <= days[3] and note["person_id"] % 4
    ]
    visits = [{"visit_id": 1, "person_id": 1, "start_day": days[0]}]
    tables = {"note": notes, "note_nlp": mentions, "visit_occurrence": visits}
    assert set(map_partitions(tmp_path, get_mention_requirements(), read_last_processed_day, **tables)) == {
        (days[3], 4)
    }


def read_limits(snapshot):
    select_abnormal_results(snapshot, "limits")
    return snapshot.db.execute("SELECT concept_id, low, high FROM limits").fetchall()


def test_select_abnormal_results_estimated_limits_are_equal_in_every_partition(tmp_path):
    results = [{"person_id": person, "concept_id": 7, "day": "2020-01-01", "value": person} for person in PEOPLE]
    first, *others = map_partitions(tmp_path, TermRule("measurements").requirements, read_limits, measurement=results)
    assert len(first) == 1 and others == [first, first]


def read_source_terms(snapshot):
    return build_term_events(snapshot, TermRule("conditions", "source")).terms


def test_build_term_events_revision_of_first_partition_resolves_codes_in_others(tmp_path):
    (first_people, *_) = map_partitions(
        tmp_path / "people",
        TermRule("conditions").requirements,
        lambda snapshot: snapshot.get_person_ids(),
        person=[{"person_id": person} for person in PEOPLE],
    )
    diagnoses = [
        {"person_id": person, "day": "2020-01-01", "source_concept_id": 44, "source_value": code}
        for person in PEOPLE
        for code in ["I10" if person in first_people else "E8809"]
    ]
    requirements = TermRule("conditions", "source").requirements
    terms = map_partitions(tmp_path, requirements, read_source_terms, condition_occurrence=diagnoses)
    assert terms == [("ICD10CM:I10",), ("ICD10CM:E88.09",), ("ICD10CM:E88.09",)]
