"""Admissions, mentions and labels, on small inline tables."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.sensitivity import DIFFERENTIAL
from support.studies import write_site, write_study
from support.tiny_cdm import write_cdm

import omop_topics
from omop_topics.analyses.cases.shared.settings import Settings, SiteSettings
from omop_topics.analyses.cases.site.adults import load_adults
from omop_topics.analyses.cases.site.checks import check_data
from omop_topics.analyses.cases.site.contributions import create_contributor
from omop_topics.analyses.cases.site.input_hashes import hash_admission_inputs
from omop_topics.analyses.cases.site.labels import MatchedLabels, match_labels, merge_labels, read_labels
from omop_topics.analyses.cases.site.review import History
from omop_topics.analyses.cases.site.review_sample import draw_review_sample
from omop_topics.analyses.cases.site.study_data import load_study_data
from omop_topics.commands.site.context import open_analysis
from omop_topics.common.errors import UserError
from omop_topics.site.workspace.user_files import find_user_files

TABLES = {
    "person": """
        person_id | gender_concept_id | year_of_birth
        1         | 8532              | 1935
        2         | 8507              | 1970
        3         | 8532              | 1990
        4         | 8507              | 2010
        5         | 0                 | 1950
        6         | 8507              | 1950""",
    "visit_occurrence": """
        visit_id | person_id | concept_id | start_day  | end_day    | type_concept_id | provider_id
        10       | 1         | 9201       | 2020-01-01 | 2020-01-05 | 32817           | 1
        11       | 1         | 9201       | 2020-01-05 | 2020-01-09 | 32817           | 2
        20       | 2         | 9201       | 2020-01-01 | 2020-01-03 | 32817           | 2
        21       | 2         | 9201       | 2020-06-01 | 2020-06-03 | 32817           | 2
        22       | 2         | 9202       | 2020-09-01 | 2020-09-01 | 32817           | 2
        30       | 3         | 9201       | 2020-01-01 | 2020-01-03 | 32817           | 2
        40       | 4         | 9201       | 2020-01-01 | 2020-01-03 | 32817           | 2
        50       | 5         | 9201       | 2020-01-01 | 2020-01-03 | 32817           | 2
        60       | 6         | 9201       | 2020-01-01 | 2020-01-03 | 32220           | 2""",
    "provider": """
        provider_id | specialty_concept_id
        1           | 38004447
        2           | 38004456""",
    "condition_occurrence": """
        person_id | concept_id | day        | visit_id | source_value
        1         | 0          | 2020-01-09 | 11       | 4019
        2         | 0          | 2020-09-01 | 22       | I10
        3         | 0          | 2020-01-02 | 30       | O80
        5         | 0          | 2020-01-02 | 50       | I27.0""",
    "note": """
        note_id | person_id | day        | visit_id | class_concept_id | title
        1       | 1         | 2020-01-02 | 10       | 700              | Dr A's summary
        2       | 1         | 2020-01-08 |          | 0                | NURSING  intake
        3       | 2         | 2020-06-02 | 21       | 700              | Summary
        4       | 2         | 2020-09-01 | 22       | 700              | Summary
        5       | 5         | 2020-01-02 | 50       | 2000000009       | Summary""",
    "note_nlp": """
        note_id | concept_id | source_concept_id | term_exists | term_modifiers
        1       | 316866     |                   | Y           |
        1       | 316866     |                   | true        |
        2       | 316866     |                   |             | negated=no,subject=patient
        3       | 316866     |                   | N           |
        3       | 316866     |                   | Y           | negated=no,subject=family
        3       | 4322024    |                   | Y           |
        4       | 316866     |                   | Y           |
        5       | 999        |                   | Y           |
        5       | 0          | 2000000001        | Y           |""",
    "concept": """
        concept_id | name                  | vocabulary_id | code
        316866     | Hypertensive disorder | SNOMED        | 38341003
        700        | Summary               | LOINC         | 1
        2000000001 | Amlodipine            | UMLS          | C0051696
        2000000009 | Ward 9 form           | Local         | W9""",
    "concept_ancestor": """
        ancestor_id | descendant_id | levels
        316866      | 999           | 1""",
}
HEADER = "visit_occurrence_id,label\n"


def write_study_files(directory, labels=HEADER + "11,1\n21,0\n", study=None, tables=None, **local_settings):
    cdm = write_cdm(directory / "cdm", **(TABLES | (tables or {})))
    (directory / "labels.csv").write_text(labels)
    local_settings = local_settings if "labels_table" in local_settings else {"labels": "labels.csv", **local_settings}
    return write_site(directory, "west", cdm, cases=local_settings), write_study(
        directory, **{"cases": {}, **(study or {})}
    )


@contextmanager
def open_study_data(directory, **options):
    with open_analysis(*write_study_files(directory, **options), "cases") as context:
        yield context, load_study_data(context)


def get_feature_counts(data):
    (adults,) = data.mentions.partitions.map(lambda adults: adults)
    features = [*adults.mentions.select_common_features(False, 1), *adults.mentions.select_common_features(True, 1)]
    return dict(zip(features, data.mentions.build_count_matrix(features).toarray().T.tolist(), strict=True))


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    with open_study_data(tmp_path_factory.mktemp("baseline")) as (context, data):
        yield SimpleNamespace(context=context, data=data)


def match_label_text(baseline, tmp_path, text):
    (tmp_path / "labels.csv").write_text(text, encoding="utf-8")
    snapshot = baseline.context.snapshot
    labels = read_labels(snapshot, SiteSettings(labels=tmp_path / "labels.csv"))
    matched = merge_labels(snapshot, labels, [match_labels(snapshot, labels.references)])
    return dict(zip(matched.visit_ids.tolist(), matched.is_case.tolist(), strict=True))


def test_read_admissions_several_per_adult_prefers_the_labelled_one(baseline):
    admissions = baseline.data.admissions
    assert admissions.get_integer_column("visit_id").tolist() == [10, 21, 50]
    assert {name: np.flatnonzero(mask).tolist() for name, mask in admissions.strata.items()} == {
        "all": [0, 1, 2],
        "female": [0],
        "male": [1],
        "surgical": [0],
        "non_surgical": [1, 2],
        "age_18_44": [],
        "age_45_64": [1],
        "age_65_79": [2],
        "age_80_plus": [0],
    }


def test_load_study_data_mixed_mentions_counts_only_affirmed_ones_in_the_admission(baseline):
    assert baseline.data.rule_predictions["concept_search"].tolist() == [True, False, True]
    assert baseline.data.rule_predictions["icd"].tolist() == [True, False, False]
    assert get_feature_counts(baseline.data) == {
        "316866": [3, 0, 0],
        "4322024": [0, 1, 0],
        "999": [0, 0, 1],
        "700|316866": [2, 0, 0],
        "700|4322024": [0, 1, 0],
        "category:other|316866": [1, 0, 0],
        "category:other|999": [0, 0, 1],
    }


def test_load_study_data_custom_condition_uses_site_lists_and_labels_table(tmp_path):
    (tmp_path / "types.csv").write_text("Title;Category\nnursing intake;Nursing | intake\nSummary;\n")
    (tmp_path / "surgical.csv").write_text("visit_occurrence_id\n20\n")
    cases = {"concepts": [4322024, "UMLS:C0051696"], "codes": "ICD10CM:I27", "exclude_obstetric": False}
    with open_study_data(
        tmp_path,
        study={"cases": cases, "shared_vocabularies": ["UMLS"]},
        tables={"review": [{"visit_occurrence_id": 20, "label": "No"}, {"visit_occurrence_id": 50, "label": "1"}]},
        labels_table="review",
        document_types="types.csv",
        surgical_visits="surgical.csv",
    ) as (context, data):
        assert context.settings.condition == "the condition"
        assert data.admissions.get_integer_column("visit_id").tolist() == [10, 20, 30, 50]
        assert data.admissions.strata["surgical"].tolist() == [False, True, False, False]
        assert (
            data.rule_predictions["concept_search"].tolist()
            == data.rule_predictions["icd"].tolist()
            == [False, False, False, True]
        )
        assert (data.labelled.rows.tolist(), data.labelled.is_case.tolist()) == ([1, 3], [False, True])
        assert get_feature_counts(data)["UMLS:C0051696"] == [0, 0, 0, 1]
        assert (
            data.labelled.mentions.get_feature_name("category:nursing / intake|316866")
            == "Hypertensive disorder in Nursing | intake"
        )


def test_check_data_unmatched_title_warns(tmp_path):
    (tmp_path / "types.csv").write_text("title,category\nnursing intake,nursing\nnursing intaek,nursing\n")
    with open_study_data(tmp_path, document_types="types.csv") as (context, _):
        (title_finding,) = [finding for finding in check_data(context) if "types.csv" in finding.message]
    assert (title_finding.level, title_finding.message) == (
        "warning",
        "types.csv maps 2 titles, of which 1 occur in the notes checked.",
    )


@pytest.mark.parametrize("settings", [{"condition": "asthma"}, {"concepts": [317009]}, {"codes": "ICD10CM:J45"}])
def test_settings_partial_definition_raises(settings):
    with pytest.raises(ValueError, match="would still mean hypertension"):
        Settings(**settings)


@pytest.mark.parametrize(
    "text",
    [
        "Chart review\n\nLabel;Visit Occurrence ID;comment\nYes;10;\n;50;not yet\nnon-case;21;\n",
        "\ufeff" + HEADER + "10.0,1.0\n11,TRUE\n11,1.00E+00\n21, 0\n21,0\n,\n30,1\n777,0\n",
    ],
)
def test_read_labels_spreadsheet_formats_are_parsed(baseline, tmp_path, text):
    assert match_label_text(baseline, tmp_path, text) == {10: True, 21: False}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("10,1\n21,1", "is of one class"),
        ("10,1\n777,0", "that matches an admission is of one class"),
        ("777,1\n778,0", "No label in labels.csv matches a visit"),
        ("22,1\n30,0", "matches an admission of the study"),
        ("10,1\n21,0\n11,0", "line 4: line 2 gives the same admission the other label"),
        ("10,1\n21,maybe", "line 3: label is neither 1 nor 0"),
        ("10,1\n21,-1", "line 3: label is neither 1 nor 0"),
        ("10,1\n,0", "line 3: a label has no visit_occurrence_id"),
    ],
)
def test_match_labels_invalid_labels_names_the_cause_without_visit_ids(baseline, tmp_path, rows, message):
    with pytest.raises(UserError, match=message) as raised:
        match_label_text(baseline, tmp_path, HEADER + rows)
    assert not any(visit in str(raised.value) for visit in ("10", "21", "777"))


SAMPLE_HEADER = "visit_occurrence_id,label,person_id,admission_date,discharge_date\n"


@pytest.mark.parametrize(
    "dates", ["2020-06-01,2020-06-03", "6/1/2020,6/3/2020", "01.06.2020,03.06.2020", "6/1/20,6/3/20", "31-May-20,", ","]
)
def test_match_labels_consistent_person_and_dates_accepts(baseline, tmp_path, dates):
    text = f"{SAMPLE_HEADER}11,1,1,2020-01-01,2020-01-09\n21,0,2,{dates}\n"
    assert match_label_text(baseline, tmp_path, text) == {10: True, 21: False}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("21,0,5,,", "line 3: in the CDM, this visit belongs to another person_id"),
        ("22,0,5,,", "line 3: in the CDM, this visit belongs to another person_id"),
        ("20,0,2,2020-06-01,", "line 3: admission_date is outside"),
        ("21,0,,,2020-01-03", "line 3: discharge_date is outside"),
        ("21,0,2,,\n777,1,5,,", "Over 20% of the rows of labels.csv match no admission"),
        ("21,0,,,\n22,1,,,", "Over 20% of the rows of labels.csv match no admission"),
        ("21,0,2,,\n777,1,99,,", "Over 20% of the rows of labels.csv match no admission"),
    ],
)
def test_match_labels_renumbered_visits_raises(baseline, tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        match_label_text(baseline, tmp_path, f"{SAMPLE_HEADER}10,1,1,,\n{row}\n")


def test_load_study_data_labels_of_people_outside_the_cohort_are_ignored(tmp_path):
    labels = f"{SAMPLE_HEADER}10,1,1,,\n21,0,2,,\n30,0,3,,\n"
    with open_study_data(tmp_path, labels=labels, study={"cohort": {"min_age": 40}}) as (_, data):
        assert data.review.person_ids == [1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("visit_id,person_id\n20,1", "line 2: in the CDM, this visit belongs to another person_id"),
        ("visit_id,visit_start_date\n20,2020-06-01", "line 2: admission_date is outside"),
        ("visit_id\n777", "No row of surgical.csv matches an admission"),
        ("visit_id\n20\n777", "Over 20% of the rows of surgical.csv"),
    ],
)
def test_load_adults_renumbered_surgical_visits_raises(baseline, tmp_path, text, message):
    (tmp_path / "surgical.csv").write_text(text)
    local_settings = SiteSettings(surgical_visits=tmp_path / "surgical.csv")
    with pytest.raises(UserError, match=message):
        load_adults(replace(baseline.context, local_settings=local_settings), None)


@pytest.mark.parametrize(
    ("table", "old", "new", "changed_input"),
    [
        ("note_nlp", "3       | 4322024", "3       | 4322025", "cases features"),
        ("condition_occurrence", "2020-09-01 | 22", "2020-06-02 | 21", "cases codes"),
        ("person", "2         | 8507", "2         | 8532", "cases strata"),
    ],
)
def test_hash_admission_inputs_one_changed_person_changes_one_hash(baseline, tmp_path, table, old, new, changed_input):
    with open_study_data(tmp_path, tables={table: TABLES[table].replace(old, new)}) as (_, data):
        pairs = zip(hash_admission_inputs(baseline.data), hash_admission_inputs(data), strict=True)
        changed = {before.name: before.person_ids[before.hashes != after.hashes].tolist() for before, after in pairs}
    assert {name: person_ids for name, person_ids in changed.items() if person_ids} == {changed_input: [2]}


def test_load_study_data_unknown_specialty_is_in_neither_stratum(tmp_path):
    visits = TABLES["visit_occurrence"].replace("2020-06-03 | 32817           | 2", "2020-06-03 | 32817 | 9")
    with open_study_data(tmp_path, tables={"visit_occurrence": visits}) as (_, data):
        assert data.admissions.strata["surgical"].tolist() == [True, False, False]
        assert data.admissions.strata["non_surgical"].tolist() == [False, False, True]


def test_load_study_data_no_icd_source_codes_omits_the_icd_rule(tmp_path):
    conditions = [{"person_id": 1, "concept_id": 320128, "day": "2020-01-09", "visit_id": 11, "source_value": "local"}]
    with open_study_data(tmp_path, tables={"condition_occurrence": conditions}) as (_, data):
        assert list(data.rule_predictions) == ["concept_search"]


def test_read_labels_table_with_contradicting_columns_raises(tmp_path):
    rows = [{"visit_occurrence_id": 10, "label": 1}, {"visit_occurrence_id": 21, "label": 0}]
    for column, value, message in (
        ("person_id", 1, "another person_id"),
        ("visit_start_date", "2020-01-01", "outside"),
    ):
        tables = {"review": [{**row, column: value} for row in rows]}
        with (
            pytest.raises(UserError, match=message),
            open_study_data(tmp_path / column, tables=tables, labels_table="review"),
        ):
            pass


def test_create_eligible_admissions_unprocessed_notes_excludes_the_admission(tmp_path):
    """The pipeline ran in 2020 only. People 1-100 were admitted then, 101-200 in 2021, and 201-220 have no note."""
    days = {person_id: "2020-01-01" if person_id <= 100 else "2021-01-01" for person_id in range(1, 221)}
    visits = [
        {"visit_id": person_id, "person_id": person_id, "concept_id": 9201, "start_day": day, "end_day": day}
        for person_id, day in days.items()
    ]
    notes = [
        {"note_id": person_id, "person_id": person_id, "day": days[person_id], "visit_id": person_id}
        for person_id in range(1, 201)
    ]
    mentions = [{"note_id": person_id, "concept_id": 316866, "term_exists": "Y"} for person_id in range(1, 101, 2)]
    conditions = TABLES["condition_occurrence"]
    cdm = write_cdm(
        tmp_path / "cdm", visit_occurrence=visits, note=notes, note_nlp=mentions, condition_occurrence=conditions
    )
    site, study = write_site(tmp_path, "west", cdm), write_study(tmp_path, cases={"exclude_obstetric": False})
    with open_analysis(site, study, "cases") as context:
        data = load_study_data(context)
    assert data.admissions.get_integer_column("person_id").tolist() == list(range(1, 101))
    assert data.rule_predictions["concept_search"].sum() == 50 and data.has_missing_notes


def test_select_review_labels_moved_to_other_admissions_uses_the_new_ones():
    ids = np.arange(100)
    history = History(reviews=(History().select_review(MatchedLabels(ids, ids, ids % 2 == 0), 1, 11),))
    assert history.select_review(MatchedLabels(ids, ids + 500, ids % 2 == 0), 1, 11).visit_ids == (ids + 500).tolist()


def test_site_cases_edited_reasons_file_is_renamed(tmp_path):
    site, study = write_study_files(tmp_path)
    reasons = omop_topics.site_cases(site, study).reasons
    omop_topics.site_cases(site, study, method="icd")
    assert not list(reasons.parent.glob("*backup*"))
    reasons.write_text("visit_occurrence_id,label\n10,1")
    omop_topics.site_cases(site, study)
    (backup,) = reasons.parent.glob("*backup*")
    assert backup.read_text() == "visit_occurrence_id,label\n10,1"
    assert find_user_files(tmp_path / "work" / "west" / "patient-data") == [backup]


def test_site_sample_only_an_edited_sample_is_a_user_file(tmp_path):
    sample = omop_topics.site_sample(*write_study_files(tmp_path))
    patient_data = tmp_path / "work" / "west" / "patient-data"
    assert find_user_files(patient_data) == []
    sample.write_text(sample.read_text().replace(",,", ",1,", 1))
    assert find_user_files(patient_data) == [sample]


def test_select_review_few_changes_keeps_the_previous_labels_and_split(tmp_path):
    def create_labels(person_count, flipped_count=0):
        ids = np.arange(person_count)
        return MatchedLabels(ids, ids, (ids % 2 == 0) ^ (ids < flipped_count))

    first = History().select_review(create_labels(200), 1, 11)
    History().append_review(tmp_path, first)
    history = History.from_directory(tmp_path)
    assert (
        history.select_review(create_labels(204), 1, 11)
        == history.select_review(create_labels(200, flipped_count=3), 1, 11)
        == first
    )
    second = history.select_review(create_labels(400), 1, 11)
    assert second.in_test[:200] == first.in_test and 32 <= sum(second.in_test[200:]) <= 48
    history.append_review(tmp_path, second)
    assert History.from_directory(tmp_path).select_review(create_labels(202), 1, 11) == first


def test_site_sample_existing_labels_are_not_overwritten(tmp_path):
    site, study = write_study_files(tmp_path)
    sample = omop_topics.site_sample(site, study, tmp_path / "review", size=50)
    assert len(sample.read_text().splitlines()) == 4
    sample.write_text(labelled_text := sample.read_text().replace(",,", ",1,"))
    with pytest.raises(UserError, match="may hold labels"):
        omop_topics.site_sample(site, study, tmp_path / "review", size=50)
    assert sample.read_text() == labelled_text


def test_read_admissions_label_of_another_person_with_the_same_visit_id_has_no_effect(tmp_path):
    with open_analysis(*write_study_files(tmp_path), "cases") as context:

        def select_visit(visit_id, person_id):
            labels = MatchedLabels(np.array([person_id]), np.array([visit_id]), np.array([True]))
            (admissions,) = load_adults(context, labels).partitions.map(lambda adults: adults.admissions)
            return admissions.get_integer_column("visit_id")[1]

        assert (select_visit(20, 2), select_visit(21, 2)) == (20, 21)
        assert select_visit(20, 1) == select_visit(21, 1)


def test_draw_review_sample_differential_privacy_has_no_extra_charts(tmp_path, simulated_network):
    site = write_site(tmp_path, "north", simulated_network / "cdm" / "north")
    with open_analysis(site, write_study(tmp_path, privacy=DIFFERENTIAL, cases={}), "cases") as context:
        assert [len(draw_review_sample(context, size)) for size in (1, 2)] == [1, 2]


def test_hash_live_inputs_edited_labels_table_changes_the_digest(tmp_path):
    def compute_digest(label):
        tables = {"review": [{"visit_occurrence_id": 21, "label": label}]}
        files = write_study_files(tmp_path, study={"privacy": DIFFERENTIAL}, tables=tables, labels_table="review")
        with open_analysis(*files, "cases") as context:
            return create_contributor(context).hash_live_inputs()

    assert compute_digest("1") == compute_digest("yes") != compute_digest("0")
