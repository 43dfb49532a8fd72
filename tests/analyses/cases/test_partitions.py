"""Several partitions give the results and the errors of one."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.partitions import use_small_partitions
from support.sensitivity import DIFFERENTIAL, record_rounds
from support.studies import write_site, write_study
from support.tiny_cdm import write_cdm

import omop_topics
from omop_topics.analyses.cases.shared import tables
from omop_topics.analyses.cases.shared.settings import SiteSettings
from omop_topics.analyses.cases.site.eligibility import create_eligible_admissions, get_requirements
from omop_topics.analyses.cases.site.labels import match_labels, merge_labels, read_labels
from omop_topics.analyses.cases.site.review_sample import draw_review_sample
from omop_topics.analyses.cases.site.study_data import load_study_data
from omop_topics.commands.site.context import open_analysis
from omop_topics.common.errors import UserError
from omop_topics.exchange.archive import read_archive
from omop_topics.simulate import simulate_site


@pytest.fixture(scope="module")
def cdm(tmp_path_factory):
    """A simulated CDM with a surgical list, in which a few notes have concepts that no other note has."""
    simulated = simulate_site(
        tmp_path_factory.mktemp("partitions") / "cdm", "west", people=400, analyses=("cases",), note_concepts=0
    )
    mentions = parquet.read_table(path := simulated.folder / "note_nlp.parquet")
    concept_ids = mentions["note_nlp_concept_id"].to_numpy().copy()
    concept_ids[::500] = 900_000_000 + np.arange(len(concept_ids[::500]))
    index = mentions.column_names.index("note_nlp_concept_id")
    parquet.write_table(mentions.set_column(index, "note_nlp_concept_id", pa.array(concept_ids)), path)
    surgical_ids = map(str, simulated.cases.visit_ids[::2])
    (simulated.folder / "surgical.csv").write_text("\n".join(["visit_occurrence_id", *surgical_ids]))
    return simulated.folder


def run_both_ways(run_study, cdm, directory, **study):
    """Return `run_study(site, study)` with one partition and with two."""
    results, settings = [], {"labels": cdm / "labels.csv", "surgical_visits": cdm / "surgical.csv"}
    for name, partitioning, expected_count in (("one", nullcontext(), 1), ("two", use_small_partitions(200), 2)):
        site = write_site(directory / name, "west", cdm, cases=settings)
        study_path = write_study(directory / name, cases={}, **study)
        with partitioning:
            results.append(run_study(site, study_path))
            with open_analysis(site, study_path, "cases") as context:
                assert len(context.partition(get_requirements(context))) == expected_count
    return results


def test_site_run_thresholds_in_partitions_gives_identical_files(cdm, tmp_path):
    def run_study(site, study):
        outbox = site.parent / "outbox"
        paths = [omop_topics.site_sample(site, study, size=60), omop_topics.site_run(site, study, outbox)]
        paths.append(
            omop_topics.site_run(site, omop_topics.coordinator_run(study, outbox, site.parent / "out"), outbox)
        )
        assert len(read_archive(paths[1]).get_rows(tables.FEATURES))
        assert len(read_archive(paths[2]).get_rows(tables.CONFUSION))
        return [path.read_bytes() for path in (*paths, omop_topics.site_cases(site, study).reasons)]

    expected, actual = run_both_ways(run_study, cdm, tmp_path)
    assert actual == expected


def test_site_run_differential_privacy_in_partitions_gives_identical_sums(cdm, tmp_path):
    def run_study(site, study):
        write_request = partial(omop_topics.coordinator_run, study, out=site.parent / "out")
        return record_rounds(site, [study, write_request]).exact_sums

    expected, actual = run_both_ways(run_study, cdm, tmp_path, privacy=DIFFERENTIAL)
    assert {("cases", 1, "concepts"), ("cases", 1, "label_contrast"), ("cases", 2, "rules")} <= expected.keys()
    np.testing.assert_equal(actual, expected)


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """Person i has the admission 1000 + i, and all have the visit 7. People 1 to 12 have no note."""
    directory, day = tmp_path_factory.mktemp("matching"), "2020-01-01"
    person_ids = range(1, 61)
    visits = [
        {"visit_id": visit_id, "person_id": person_id, "concept_id": concept_id, "start_day": start, "end_day": start}
        for person_id in person_ids
        for visit_id, concept_id, start in ((1000 + person_id, 9201, day), (7, 9202, "2020-06-01"))
    ]
    notes = [{"note_id": index, "person_id": index, "day": day, "visit_id": 1000 + index} for index in person_ids[12:]]
    mentions = [{"note_id": index, "concept_id": 316866, "term_exists": "Y"} for index in person_ids[12:]]
    conditions = [{"person_id": 60, "concept_id": 0, "day": day, "visit_id": 1060, "source_value": "I10"}]
    cdm = write_cdm(
        directory / "cdm", visit_occurrence=visits, note=notes, note_nlp=mentions, condition_occurrence=conditions
    )
    files = write_site(directory, "west", cdm), write_study(directory, cases={"exclude_obstetric": False})
    with use_small_partitions(20), open_analysis(*files, "cases") as context:
        yield context


def test_load_study_data_evidence_spread_over_partitions_is_merged(context):
    """No partition alone has enough admissions without notes to exclude them, and only one has an ICD code."""
    data = load_study_data(context)
    assert len(data.mentions.partitions) == 3
    assert data.admissions.get_integer_column("person_id").tolist() == list(range(13, 61))
    assert np.flatnonzero(data.rule_predictions["icd"]).tolist() == [47]
    assert sorted(draw_review_sample(context, 60)["person_id"].to_pylist()) == list(range(13, 61))


def match_partition(references, context):
    create_eligible_admissions(context.snapshot, context.settings)
    return match_labels(context.snapshot, references)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1020,1,\n1021,0,\n1022,0,22\n1023,1,23\n7,0,24", None),
        ("1020,1,\n7,0,", "line 3: in the CDM, several people have"),
        ("\n".join(f"1020,{person_id % 2},{person_id}" for person_id in range(20, 30)), "line 3: .* another person_id"),
        ("1020,1,\n1021,0,\n5,0,\n6,0,", "Over 20% of the rows"),
        ("5,1,\n6,0,", "No label in labels.csv matches a visit"),
    ],
    ids=["valid", "ambiguous", "other_person", "match_rate", "no_match"],
)
def test_merge_labels_several_partitions_decides_on_all_matches(context, tmp_path, rows, message):
    (tmp_path / "labels.csv").write_text(f"visit_occurrence_id,label,person_id\n{rows}")
    labels = read_labels(context.snapshot, SiteSettings(labels=tmp_path / "labels.csv"))
    evidence = list(context.partition(get_requirements(context)).map(partial(match_partition, labels.references)))
    with pytest.raises(UserError, match=message) if message else nullcontext():
        matched = merge_labels(context.snapshot, labels, evidence)
        assert (matched.person_ids.tolist(), matched.is_case.tolist()) == ([20, 21, 22, 23], [True, False, False, True])
