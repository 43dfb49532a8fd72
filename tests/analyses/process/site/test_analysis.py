"""From CDM rows to released curves, against the oracle on the same patients."""

from dataclasses import replace
from datetime import date, timedelta

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from support.partitions import use_small_partitions
from support.studies import load_coordinator_context, read_table, write_site, write_study
from support.tiny_cdm import write_cdm

from benchmarks.process_oracle import Patient, compute_oracle_curve, generate_patients
from omop_topics import rehearse, site_check, site_run
from omop_topics.analyses.process.coordinator.analysis import compute_results
from omop_topics.analyses.process.report.section import build_section
from omop_topics.analyses.process.shared.tables import CURVES, MEAN_ERRORS, MISSING_DATA, NOTE_SOURCES
from omop_topics.analyses.process.site import partition_sums
from omop_topics.analyses.process.site.ledger_hashes import hash_event_days, hash_variable_series
from omop_topics.analyses.process.site.series import EventSeries, VariableSeries
from omop_topics.commands.site.context import open_analysis
from omop_topics.common.errors import UserError
from omop_topics.exchange.archive import read_archive
from omop_topics.exchange.common_tables import SKIPPED
from omop_topics.registry.specs import load_study
from omop_topics.site.disclosure.ledger import Ledger

CREATININE, NAUSEA, WARFARIN, MG_PER_DL, UMOL_PER_L, LESS_THAN = 3016723, 31967, 1310149, 8840, 8749, 4171756
MAX_LAG, STAY = 8, 2
# Ten days apart, so that no two stays merge.
PATIENTS = [
    patient._replace(events=np.unique(patient.events // 10 * 10))
    for patient in generate_patients(np.random.default_rng(0), 30, effect=2, span=100)
]
MENTIONS = [patient._replace(values=(patient.values > np.median(patient.values)) * 1.0) for patient in PATIENTS]


def to_date(day):
    return date(2020, 1, 1) + timedelta(int(day))


def build_rows(patients, **columns):
    """Return a row per patient and day. Each of `columns` is a constant, or a function of that day's value."""
    return [
        {"person_id": person, "day": to_date(day)}
        | {key: column(value) if callable(column) else column for key, column in columns.items()}
        for person, patient in enumerate(patients, start=1)
        for day, value in zip(patient.days, patient.values, strict=True)
    ]


def build_visits(concept=9201, first=0, last=STAY):
    return [
        {"person_id": person, "concept_id": concept, "start_day": to_date(day + first), "end_day": to_date(day + last)}
        for person, patient in enumerate(PATIENTS, start=1)
        for day in patient.events
    ]


def add_ids(table, column):
    return [{column: index, **row} for index, row in enumerate(table, start=1)]


LABS = build_rows(PATIENTS, concept_id=CREATININE, value=float, unit_concept_id=MG_PER_DL)
NOTES = add_ids(
    build_rows(MENTIONS, class_concept_id=1, text=lambda is_mentioned: "Nauseous." if is_mentioned else "Slept."),
    "note_id",
)


def write_inputs(directory, study=None, site=None, stays=None, **tables):
    cdm = write_cdm(directory / "cdm", visit_occurrence=add_ids(stays or build_visits(), "visit_id"), **tables)
    process = {"labs": ["creatinine"], "notes": ["nausea"], "max_lag": MAX_LAG, **(study or {})}
    return write_site(directory, "west", cdm, **(site or {})), write_study(directory, process=process)


def run_site(directory, **arguments):
    return read_archive(site_run(*write_inputs(directory, **arguments), directory / "out"))


def assert_curve(result, variable, event, patients):
    curve = [
        row["r"] for row in result.get_rows(CURVES).to_pylist() if (row["variable"], row["event"]) == (variable, event)
    ]
    np.testing.assert_allclose(curve, compute_oracle_curve(patients, MAX_LAG), rtol=0, atol=0.00051)


def test_site_run_nested_stays_mixed_units_censored_and_empty_values_match_oracle(tmp_path):
    at_events = [Patient(patient.events[:2], np.ones(len(patient.events[:2])), None) for patient in PATIENTS]
    lab = {"concept_id": CREATININE, "unit_concept_id": MG_PER_DL}
    irregular_rows = [
        *build_rows(at_events, concept_id=CREATININE, value=8800, unit_concept_id=UMOL_PER_L),
        *build_rows(at_events, **lab, value=0.1, operator_concept_id=LESS_THAN),
        *build_rows(at_events, **lab, value=0.1, value_source_value="<0.1"),
        *build_rows(at_events, **lab, value=""),
    ]
    result = run_site(
        tmp_path,
        stays=build_visits(last=1) + build_visits(first=1) + build_visits(first=1, last=1),
        measurement=irregular_rows + LABS,
    )
    assert_curve(result, "creatinine", "admission", PATIENTS)
    assert_curve(
        result, "creatinine", "discharge", [patient._replace(events=patient.events + STAY) for patient in PATIENTS]
    )
    assert {row["name"] for row in result.get_rows(MISSING_DATA).to_pylist()} == {
        "emergency",
        "outpatient",
        "ambulatory_surgery",
        "nausea",
    }


def test_site_run_local_visit_and_lab_concepts_match_oracle(tmp_path):
    site = {"visit_concepts": {"emergency": [77]}, "process": {"concepts": {"Creatinine": [2_000_000_123]}}}
    result = run_site(
        tmp_path,
        site=site,
        stays=build_visits(77, last=0),
        measurement=build_rows(PATIENTS, concept_id=2_000_000_123, value=float),
    )
    assert_curve(result, "creatinine", "emergency", PATIENTS)


@pytest.mark.parametrize(("note_source", "source"), [("auto", "note_nlp"), ("text", "text")])
def test_site_run_note_source_selects_affirmed_note_nlp_or_text(tmp_path, note_source, source):
    # NOTE_NLP affirms the concept exactly where the text lacks it, so the curve identifies the source.
    nlp = [
        {"note_id": note["note_id"], "concept_id": NAUSEA, "term_exists": "YN"["Naus" in note["text"]]}
        for note in NOTES
    ]
    result = run_site(tmp_path, site={"process": {"note_source": note_source}}, note=NOTES, note_nlp=nlp)
    expected = MENTIONS if source == "text" else [patient._replace(values=1 - patient.values) for patient in MENTIONS]
    assert_curve(result, "nausea", "admission", expected)
    assert result.get_rows(NOTE_SOURCES)["code"].to_pylist() == [source]


@pytest.mark.parametrize(
    ("nlp", "variables", "is_copied"),
    [
        ([{"note_id": 1, "concept_id": 5}], {}, False),
        ([], {}, True),
        ([{"note_id": 1, "concept_id": 5}], {"sleep": {"stems": ["slept"]}}, True),
    ],
)
def test_site_run_note_text_is_copied_only_if_searched(tmp_path, nlp, variables, is_copied):
    result = run_site(tmp_path, study={"variables": variables}, measurement=LABS, note=NOTES, note_nlp=nlp)
    (snapshot,) = tmp_path.rglob("snapshot.duckdb")
    with duckdb.connect(snapshot, read_only=True) as db:
        ((schema,),) = db.execute("SELECT schema FROM dataset WHERE name = 'note'").fetchall()
    assert ("text" in pa.ipc.read_schema(pa.py_buffer(schema)).names) == is_copied
    sources = result.get_rows(NOTE_SOURCES)
    searched = {row["variable"] for row in (sources.to_pylist() if sources else []) if row["code"] == "text"}
    assert searched == (set(variables) if nlp else {"nausea"})
    site_run(tmp_path / "west.toml", tmp_path / "study.toml", tmp_path / "again")
    assert list(tmp_path.rglob("snapshot.duckdb")) == [snapshot]


def test_compute_results_format_1_study_ignores_later_note_concepts(tmp_path):
    notes = [note | {"text": note["text"].replace("Nauseous", "Nauseous and coughing")} for note in NOTES]
    site, _ = write_inputs(tmp_path, note=notes)
    study = write_study(tmp_path, process={"labs": [], "max_lag": MAX_LAG})
    result = read_archive(site_run(site, study, tmp_path / "out"))
    assert set(result.get_rows(CURVES)["variable"].to_pylist()) == {"nausea", "cough"}
    assert load_study(study).to_format_1().matches_fingerprint(result.manifest.fingerprint)
    context = load_coordinator_context(study, tmp_path / "out", "process")
    results = compute_results(replace(context, settings=context.settings.to_format_1()))
    assert set(results.tables["process_curves"]["variable"].to_pylist()) == {"nausea"}


def test_site_run_without_note_nlp_searches_selected_note_classes(tmp_path):
    next_days = [patient._replace(days=patient.days + 1) for patient in MENTIONS]
    other_notes = build_rows(next_days, class_concept_id=2, text="nausea") + build_rows(
        next_days, class_concept_id=1, text=""
    )
    same_days = build_rows(MENTIONS, class_concept_id=1, text="A second note.")
    notes = NOTES + [{"note_id": -index, **note} for index, note in enumerate(other_notes + same_days, start=1)]
    assert_curve(run_site(tmp_path, study={"note_classes": [1]}, note=notes), "nausea", "admission", MENTIONS)


def test_site_run_drug_variable_matches_oracle(tmp_path):
    study = {"variables": {"warfarin": {"domain": "drug", "concepts": [WARFARIN]}}}
    result = run_site(
        tmp_path,
        study=study,
        drug_exposure=build_rows(MENTIONS, concept_id=lambda is_exposed: WARFARIN if is_exposed else 5),
    )
    assert_curve(result, "warfarin", "admission", MENTIONS)


def test_site_check_missing_events_and_variables_are_reported(tmp_path):
    site, study = write_inputs(
        tmp_path, {"labs": ["creatinine", "pt"]}, {"process": {"concepts": {"creatinin": [5]}}}, measurement=LABS
    )
    output = "\n".join(
        f"{finding.level}: {finding.message} {finding.fix}" for finding in site_check(site, study)["process"]
    )
    assert "ok: Events: admission, discharge." in output
    assert "ok: Labs: creatinine." in output
    assert "set [visit_concepts] emergency" in output
    assert "varying values, of: pt." in output
    assert "warning: There is no NOTE table" in output
    assert "Did you mean 'creatinine'" in output


@pytest.mark.parametrize(
    ("tables", "fix"),
    [
        ({"measurement": LABS[:40]}, r"\[process.concepts\]"),
        ({"measurement": LABS, "stays": build_visits(77)}, r"\[visit_concepts\]"),
    ],
)
def test_site_run_no_usable_data_error_names_setting(tmp_path, tables, fix):
    with pytest.raises(UserError, match=fix):
        run_site(tmp_path, **tables)


def test_rehearse_all_curves_suppressed_writes_report(tmp_path):
    daily = build_rows([Patient(np.arange(2000), np.arange(2000) % 7, None)], concept_id=CREATININE, value=float)
    site, study = write_inputs(tmp_path, measurement=LABS + daily)
    rehearse(study, [site], tmp_path / "out")
    curves = read_table(tmp_path / "out", "process_curves")
    assert {(row["variable"], row["correlation"], row["status"]) for row in curves} == {("creatinine", "", "hidden")}
    assert "No site released a curve" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def test_site_check_condition_without_domain_suggests_domain(tmp_path):
    concept = [{"concept_id": 201826, "domain_id": "Condition"}]
    site, study = write_inputs(
        tmp_path, {"variables": {"diabetes": {"include": [201826]}}}, measurement=LABS, concept=concept
    )
    assert any('domain = "condition"' in finding.fix for finding in site_check(site, study)["process"])


def test_build_section_all_sites_skipped_reports_no_curve(tmp_path):
    site, study = write_inputs(tmp_path, measurement=LABS)
    site_run(site, study, tmp_path / "out")
    context = load_coordinator_context(study, tmp_path / "out", "process")
    skipped = pa.table({"analysis": ["process"], "code": ["no_usable_rows"]})
    result = replace(context.results[1]["west"], tables={SKIPPED.name: (SKIPPED, skipped)})
    results = compute_results(replace(context, results={1: {"west": result}}))
    summary = build_section(results).summary
    assert summary == ["No site released a curve.", "Some curves are missing or suppressed at west."]
    assert len(results.tables["process_curves"]) == 0


def test_site_run_lab_defined_by_code_matches_oracle(tmp_path):
    concept = [{"concept_id": CREATININE, "vocabulary_id": "LOINC", "code": "2160-0"}]
    study = {"labs": [], "variables": {"coded": ["LOINC:2160-0"]}}
    assert_curve(run_site(tmp_path, study=study, measurement=LABS, concept=concept), "coded", "admission", PATIENTS)


@pytest.mark.parametrize(
    ("table", "domain", "columns"),
    [
        ("measurement", "measurement", {"source_concept_id": 77, "value": float}),
        ("drug_exposure", "drug", {"source_concept_id": lambda value: 77 if value else 5}),
    ],
)
def test_site_run_source_concept_in_set_matches(tmp_path, table, domain, columns):
    study = {"variables": {"own": {"domain": domain, "concepts": [77]}}}
    result = run_site(tmp_path, study=study, **{table: build_rows(MENTIONS, concept_id=0, **columns)})
    assert_curve(result, "own", "admission", MENTIONS)


@pytest.mark.parametrize("concept_id", [440940, 4019195])
def test_site_run_mrsa_infection_or_organism_as_source_concept_matches(tmp_path, concept_id):
    nlp = [
        {"note_id": note["note_id"], "concept_id": 0, "source_concept_id": concept_id}
        for note in NOTES
        if "Naus" in note["text"]
    ]
    assert_curve(run_site(tmp_path, study={"notes": ["mrsa"]}, note=NOTES, note_nlp=nlp), "mrsa", "admission", MENTIONS)


@pytest.mark.parametrize(("note_class", "setting"), [(2, "auto"), (1, "missing")])
def test_site_run_unprocessed_notes_do_not_change_curve(tmp_path, note_class, setting):
    nlp = [
        {"note_id": note["note_id"], "concept_id": NAUSEA if "Naus" in note["text"] else 5, "term_exists": "Y"}
        for note in NOTES
    ]
    skipped = build_rows([patient._replace(days=patient.days + 1) for patient in MENTIONS], class_concept_id=note_class)
    notes = NOTES + [{"note_id": -index, **note} for index, note in enumerate(skipped, start=1)]
    result = run_site(tmp_path, site={"process": {"notes_without_rows": setting}}, note=notes, note_nlp=nlp)
    assert_curve(result, "nausea", "admission", MENTIONS)


@pytest.mark.parametrize(("note_source", "is_copied"), [("note_nlp", False), ("auto", False), ("text", True)])
def test_site_check_text_copy_is_reported_only_if_searched(tmp_path, note_source, is_copied):
    site = {"process": {"note_source": note_source}}
    paths = write_inputs(tmp_path, site=site, measurement=LABS, note=NOTES, note_nlp=[{"note_id": 1, "concept_id": 5}])
    assert any("is copied" in finding.message for finding in site_check(*paths)["process"]) == is_copied


@pytest.mark.parametrize(("person_count", "status"), [(20, "hidden"), (21, "released")])
def test_site_run_mean_errors_need_21_people_and_curve_is_pooled(tmp_path, person_count, status):
    site, study = write_inputs(tmp_path, measurement=[row for row in LABS if row["person_id"] <= person_count])
    result = read_archive(site_run(site, study, tmp_path / "out"))
    assert set(result.get_rows(MEAN_ERRORS)["status"].to_pylist()) == {status}
    curves = (
        compute_results(load_coordinator_context(study, tmp_path / "out", "process"))
        .tables["process_curves"]
        .to_pylist()
    )
    assert {row["site"] for row in curves} == {"network", "west"}
    assert all(row["lower"] < row["correlation"] < row["upper"] for row in curves)


def test_site_run_small_partitions_and_passes_give_the_same_release_and_ledger(tmp_path, monkeypatch):
    nlp = [{"note_id": note["note_id"], "concept_id": NAUSEA if "Naus" in note["text"] else 5} for note in NOTES]
    variables = {"sleep": {"stems": ["slept"]}, "warfarin": {"domain": "drug", "concepts": [WARFARIN]}}
    drugs = build_rows(MENTIONS, concept_id=lambda is_exposed: WARFARIN if is_exposed else 5)
    # Person 1 has no admission, and the only emergency visit.
    stays = [visit | {"concept_id": 9203} if visit["person_id"] == 1 else visit for visit in build_visits()]

    def run_in(directory):
        directory.mkdir()
        tables = {"measurement": LABS, "note": NOTES, "note_nlp": nlp, "drug_exposure": drugs}
        site, study = write_inputs(directory, {"variables": variables}, stays=stays, **tables)
        with open_analysis(site, study, "process") as context:
            assert (len(context.partition()) > 1) == (directory.name == "many")
        return read_archive(site_run(site, study, directory / "out")), recorded_populations.pop()

    def record_release(ledger, result, content, snapshot, populations):
        recorded_populations.append(
            {
                population.label: (
                    sorted(np.asarray(population.person_ids)),
                    {
                        data.name: dict(zip(np.asarray(data.person_ids), data.hashes, strict=True))
                        for data in population.data
                    },
                )
                for population in populations
            }
        )

    recorded_populations = []
    monkeypatch.setattr(Ledger, "record_release", record_release)
    expected, expected_populations = run_in(tmp_path / "one")
    # Three variables per pass.
    monkeypatch.setattr(partition_sums, "MAX_GROUP_SUM_BYTES", 1_100_000)
    with use_small_partitions(10):
        result, populations = run_in(tmp_path / "many")
    assert len(set(result.get_rows(CURVES)["variable"].to_pylist())) == 4
    assert result.tables.keys() == expected.tables.keys()
    for name, (_, rows) in expected.tables.items():
        np.testing.assert_equal(result.tables[name][1].to_pylist(), rows.to_pylist())
    assert populations == expected_populations
    assert populations["people with creatinine"][0] == list(range(2, 31))


def test_hash_variable_series_one_changed_value_changes_only_that_person():
    # The first person's constant series is excluded, so row offsets differ from person indices.
    people, day = (np.arange(3), np.full(3, 3)), np.tile([1, 2, 3], 3)
    before, after = (
        hash_variable_series(
            VariableSeries.from_observations(*people, day, np.array([1, 1, 1, 1, 2, 3, 1, 2, last])),
            np.array([7, 8, 9]),
        )
        for last in (3.0, 4.0)
    )
    assert before.person_ids[before.hashes != after.hashes].tolist() == [9]


def test_hash_event_days_one_moved_event_changes_only_that_person():
    before, after = (
        hash_event_days(
            "admission", EventSeries.from_events(np.array([0, 0, 2]), np.array([5, day, 5]), 3), np.array([7, 8, 9])
        )
        for day in (6, 30)
    )
    assert before.person_ids[before.hashes != after.hashes].tolist() == [7]
