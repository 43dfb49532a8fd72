from collections import Counter
from functools import partial

import pytest
from support.partitions import use_small_partitions
from support.tiny_cdm import THRESHOLDS_STUDY, open_cdm_snapshot, write_cdm

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.clinical.mentions import NOTES, get_mention_requirements, validate_note_independence
from omop_topics.site.cdm.extraction import pipeline
from omop_topics.site.cdm.requirements import DataRequirements, TableRequirement
from omop_topics.site.cdm.snapshot import create_snapshot, open_snapshot

PEOPLE = range(1, 61)
REQUIREMENTS = DataRequirements((TableRequirement("condition_occurrence", ("visit_id",)),)) | get_mention_requirements()
MEMBER_QUERIES = (
    "SELECT * EXCLUDE (person_index) FROM cohort",
    "SELECT * EXCLUDE (person_index) FROM visit",
    "SELECT * EXCLUDE (person_index) FROM index_entry",
    "SELECT v.person_id FROM visit AS v JOIN cohort AS c USING (person_index) WHERE v.person_id = c.person_id",
    "FROM condition_occurrence SEMI JOIN cohort USING (person_id)",
    "FROM deleted_after_death SEMI JOIN cohort USING (person_id)",
    f"FROM note_nlp JOIN {NOTES} USING (note_id) SEMI JOIN cohort USING (person_id)",
    f"FROM processed_note JOIN {NOTES} USING (note_id) SEMI JOIN cohort USING (person_id)",
)


@pytest.fixture(scope="module")
def cdm(tmp_path_factory):
    days = ("2019-06-01", "2020-01-02", "2020-12-01")
    events = [
        {"person_id": person, "day": day, "visit_id": 10 * person + index}
        for person in PEOPLE
        for index, day in enumerate(days)
    ]
    notes = [event | {"note_id": 1000 - event["visit_id"]} for event in events]
    return write_cdm(
        tmp_path_factory.mktemp("cdm"),
        person=[{"person_id": person, "year_of_birth": 1950 + person} for person in PEOPLE],
        observation_period=[{"person_id": person, "start_day": "2000-01-01"} for person in PEOPLE if person % 9 < 7],
        death=[{"person_id": person, "day": "2020-02-01"} for person in PEOPLE[::5]],
        visit_occurrence=[
            {
                "person_id": event["person_id"],
                "visit_id": event["visit_id"],
                "start_day": event["day"],
                "concept_id": 9201,
            }
            for event in events
        ],
        condition_occurrence=[event | {"concept_id": 100 + event["person_id"]} for event in events],
        note=[*notes, *(notes[4] | {"person_id": person} for person in (3, 4, 5))],
        note_nlp=[{"note_id": note["note_id"], "concept_id": note["person_id"]} for note in notes],
    )


def fetch_rows(snapshot):
    return [Counter(snapshot.db.execute(sql).fetchall()) for sql in MEMBER_QUERIES]


def read_snapshot(snapshot):
    parts = snapshot.partition(REQUIREMENTS).map(fetch_rows)
    rows = [sum(counters, Counter()) for counters in zip(*parts, strict=True)]
    return rows, snapshot.db.execute("FROM attrition").fetchall(), snapshot.get_person_ids().tolist()


@pytest.mark.parametrize(
    "cohort", [{}, {"visits": "inpatient", "min_age": 40}, {"visits": "inpatient", "start": "2020-01-01"}]
)
def test_create_snapshot_many_partitions_have_same_rows_as_one(cdm, tmp_path, cohort):
    open_test_snapshot = partial(
        open_cdm_snapshot, cdm, requirements=REQUIREMENTS, cohort=cohort, study=THRESHOLDS_STUDY
    )
    with open_test_snapshot(tmp_path / "whole") as whole:
        expected = read_snapshot(whole)
    assert all(expected[0][index] for index in (0, 1, 4, 5, 6, 7))
    with use_small_partitions(12), open_test_snapshot(tmp_path / "split") as split:
        assert len(split.partition(REQUIREMENTS)) == 5
        assert read_snapshot(split) == expected
        if cohort.get("min_age"):
            directories = tmp_path / "copy", tmp_path / "split" / "snapshot"
            create_snapshot(split.site, split.study, REQUIREMENTS, directories[0], cohort_snapshot=directories[1])
            with open_snapshot(directories[0], split.site, split.study) as copy:
                assert read_snapshot(copy) == expected


def test_validate_note_independence_owners_in_different_partitions_raises(tmp_path):
    notes = [{"person_id": person, "note_id": max(person, 2), "day": "2020-01-01"} for person in PEOPLE]
    cdm = write_cdm(tmp_path / "cdm", note=notes, note_nlp=[{"note_id": note["note_id"]} for note in notes])
    with use_small_partitions(12), open_cdm_snapshot(cdm, tmp_path, REQUIREMENTS) as snapshot:
        partitions = snapshot.partition(REQUIREMENTS)
        assert max(partitions.map(lambda part: len(part.db.execute("FROM cohort WHERE person_id < 3").fetchall()))) == 1
        with pytest.raises(UserError, match="Several people have the same note_id"):
            list(partitions.map(validate_note_independence))


@pytest.mark.parametrize("cohort", [{}, {"visits": "inpatient"}])
def test_create_snapshot_cohort_over_limit_raises_before_reading_events(cdm, tmp_path, monkeypatch, cohort):
    monkeypatch.setattr(pipeline, "MAX_COHORT_SIZES", {"local": 30})
    monkeypatch.delattr(pipeline.Extraction, "_fetch_events")
    with (
        pytest.raises(UserError, match="over 30 people"),
        open_cdm_snapshot(cdm, tmp_path, REQUIREMENTS, cohort=cohort),
    ):
        pass


def test_open_snapshot_truncated_file_raises(cdm, tmp_path):
    with open_cdm_snapshot(cdm, tmp_path, REQUIREMENTS) as snapshot:
        path = max((tmp_path / "snapshot" / "rows").iterdir(), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:-100])
    with (
        pytest.raises(UserError, match="missing or damaged"),
        open_snapshot(tmp_path / "snapshot", snapshot.site, snapshot.study),
    ):
        pass
