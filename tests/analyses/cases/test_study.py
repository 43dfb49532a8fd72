"""End-to-end studies on simulated sites."""

import csv
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import parquet
from support.studies import load_coordinator_context, read_table, run_command, write_site, write_study

import omop_topics
from omop_topics.analyses.cases.coordinator.analysis import compute_results
from omop_topics.analyses.cases.shared import tables
from omop_topics.analyses.cases.shared.bounds import METRICS
from omop_topics.analyses.cases.site import boosting, scored_cohort
from omop_topics.analyses.cases.site.study_data import load_study_data
from omop_topics.analyses.cases.site.validation import count_confusion_cells
from omop_topics.commands.site.context import open_analysis
from omop_topics.common.errors import UserError
from omop_topics.exchange.archive import read_archive
from omop_topics.simulate import simulate_site

SIMULATION_PARAMETERS = {"analyses": ("cases",), "note_concepts": 0, "conditions_per_person": 2, "visits_per_person": 3}


def simulate_cdm(directory, name, person_count, site_index=0):
    return simulate_site(
        directory / name, name, people=person_count, site_index=site_index, inpatient_share=0.6, **SIMULATION_PARAMETERS
    )


def write_labels(path, visit_ids, labels):
    rows = (f"{visit},{int(label)}" for visit, label in zip(visit_ids, labels, strict=True))
    path.write_text("\n".join(["visit_occurrence_id,label", *rows]))
    return path


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def get_single_row(rows, **keys):
    (row,) = (row for row in rows if keys.items() <= row.items())
    return row


def edit_table(cdm, name, transform):
    (path,) = cdm.rglob(f"{name}.parquet")
    parquet.write_table(transform(parquet.read_table(path)), path)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """North has labels from round 1, south from round 2, and east has none."""
    directory = tmp_path_factory.mktemp("study")
    sizes = {"north": 2400, "south": 700, "east": 400}
    cdms = {
        name: simulate_cdm(directory, name, person_count, index + 1)
        for index, (name, person_count) in enumerate(sizes.items())
    }
    labels = {"north": {"labels": cdms["north"].folder / "labels.csv"}, "south": {"labels": "late.csv"}, "east": {}}
    sites = {name: write_site(directory, name, cdm.folder, cases=labels[name]) for name, cdm in cdms.items()}
    round_input = study_path = write_study(directory, cases={})
    for _ in range(2):
        for site in sites.values():
            omop_topics.site_run(site, round_input, directory / "inbox")
        round_input = omop_topics.coordinator_run(study_path, directory / "inbox", directory / "out")
        shutil.copy(cdms["south"].folder / "labels.csv", directory / "late.csv")
    metrics = read_table(directory / "out", "case_metrics")
    return SimpleNamespace(
        directory=directory,
        path=study_path,
        sites=sites,
        cdms=cdms,
        output_directory=directory / "out",
        metrics=metrics,
    )


@pytest.fixture(scope="module")
def small_cdm(tmp_path_factory):
    return simulate_cdm(tmp_path_factory.mktemp("small"), "west", 600)


def test_case_features_planted_concept_and_documents_rank_first(study):
    planted = study.cdms["north"].cases
    features = [row for row in read_table(study.output_directory, "case_features") if row["site"] == "north"]
    assert get_single_row(features, method="concept_model", rank="1")["term"] == str(planted.concept_id)
    expected_features = {
        f"{note_type.concept_id}|{planted.concept_id}" for note_type in planted.note_types if note_type.high_yield
    }
    assert set([row["term"] for row in features if row["method"] == "document_concept_model"][:6]) <= expected_features
    search_rows = [
        row for row in read_table(study.output_directory, "case_definitions") if row["method"] == "derived_search"
    ]
    assert {row["feature"] for row in search_rows} == {"intercept", str(planted.concept_id)}


@pytest.mark.parametrize("site", ["north", "south"])
def test_case_metrics_fixed_rules_match_the_planted_rates(study, site):
    planted = study.cdms[site].cases
    rules = {"concept_search": (planted.found_by_search, planted.search), "icd": (planted.found_by_codes, planted.icd)}
    for method, (predictions, rates) in rules.items():
        row = get_single_row(study.metrics, site=site, method=method, scored_on="labelled", stratum="all")
        for cell, count in count_confusion_cells(predictions, planted.label).items():
            assert int(row[f"{cell}_low"]) <= count <= int(row[f"{cell}_high"])
        for name, rate in rates._asdict().items():
            person_count = sum(int(row[f"{cell}_low"]) for cell in METRICS[name])
            tolerance = 3 * np.sqrt(rate * (1 - rate) / person_count)
            assert float(row[f"{name}_low"]) - tolerance <= rate <= float(row[f"{name}_high"]) + tolerance


def test_case_metrics_suppressed_cell_has_only_bounds(study):
    row = get_single_row(study.metrics, site="north", method="icd", scored_on="test", stratum="all")
    assert (row["ppv"], row["specificity"], row["status"]) == ("", "", "hidden")
    assert 0.8 < float(row["ppv_low"]) < float(row["ppv_high"]) == 1
    assert float(row["sensitivity_low"]) < float(row["sensitivity"]) < float(row["sensitivity_high"])


def test_case_metrics_portable_definition_excludes_training_data(study):
    portable_rows = [row for row in study.metrics if row["method"] == "logistic_model"]
    assert {(row["site"], row["model_site"], row["scored_on"]) for row in portable_rows} == {
        ("north", "north", "test"),
        ("south", "north", "labelled"),
        ("network", "north", "unseen"),
    }
    assert float(get_single_row(portable_rows, site="south")["sensitivity_low"]) > 0.85
    assert "Labels at south were new in the last round" in (study.output_directory / "report.html").read_text(
        encoding="utf-8"
    )


def test_case_agreement_no_labels_shows_undercoding(study):
    agreement = read_table(study.output_directory, "case_agreement")
    row = get_single_row(agreement, site="east", method="concept_search", stratum="all")
    assert float(row["prevalence_by_notes_low"]) > 1.5 * float(row["prevalence_by_codes_high"])
    assert (
        get_single_row(agreement, site="east", model_site="north", method="derived_search")["neither_low"]
        == row["neither_low"]
    )


def test_output_tables_cohort_folds_and_documents_match_the_simulation(study):
    planted = study.cdms["north"].cases
    row = get_single_row(read_table(study.output_directory, "case_cohort"), site="north", stratum="all")
    assert int(row["cases_low"]) <= planted.label.sum() <= int(row["cases_high"])
    assert len(read_table(study.output_directory, "case_folds")) == 2 * 2 * 5
    documents = read_table(study.output_directory, "case_documents")
    for note_type in planted.note_types[:9]:
        fraction = get_single_row(documents, site="network", term=str(note_type.concept_id))["share"]
        assert float(fraction) == pytest.approx(note_type.availability, abs=0.04)


def test_site_run_unchanged_labels_are_not_released_twice(study):
    second = read_archive(study.directory / "inbox" / "north.round2.zip")
    assert [table.name for table in tables.RESULT_TABLES if second.get_rows(table)] == ["cases_confusion"]
    assert set(second.get_rows(tables.CONFUSION)["method"].to_pylist()) == set(tables.PORTABLE_METHODS)


def test_compute_results_sites_missing_from_round_2_uses_round_1(study):
    context = load_coordinator_context(study.path, study.directory / "inbox", "cases")
    context.results[2].pop("south")
    context.results[2].pop("north")
    assert set(compute_results(context).tables["case_metrics"]["site"].to_pylist()) == {"north", "network"}


def test_site_cases_with_labels_agrees_with_the_release(study, tmp_path):
    result = run_command("site", "cases", study.sites["north"], study.path, "--out", tmp_path, "--cohort-id", 7)
    assert result.exit_code == 0, result.output
    reasons, cohort = read_csv_rows(tmp_path / "case_reasons.csv"), read_csv_rows(tmp_path / "case_cohort.csv")
    assert list(cohort[0]) == ["cohort_definition_id", "subject_id", "cohort_start_date", "cohort_end_date"]
    expected_rows = [("7", row["person_id"], row["admission_date"]) for row in reasons if row["is_case"] == "1"]
    assert [tuple(row.values())[:3] for row in cohort] == expected_rows
    confident_rows = [row for row in reasons if float(row["probability"]) > 0.9]
    assert confident_rows and all(row["reason"].startswith("Hypertensive disorder in") for row in confident_rows)
    predictions_and_labels = (
        np.array([(row["is_case"], row["label"]) for row in reasons if row["in_test_part"] == "1"]) == "1"
    )
    released = get_single_row(study.metrics, site="north", method="document_concept_model", stratum="all")
    for cell, count in count_confusion_cells(*predictions_and_labels.T).items():
        assert int(released[f"{cell}_low"]) <= count <= int(released[f"{cell}_high"])
    assert (tmp_path / "cases.html").read_text(encoding="utf-8").count("Each dot is one of") >= 2


def test_site_cases_after_a_run_reuses_its_models_until_an_input_changes(small_cdm, tmp_path, monkeypatch):
    def write_outputs():
        files = omop_topics.site_cases(site, study)
        return [path.read_bytes() for path in (files.reasons, files.cohort, files.page)]

    visit_ids, is_case = small_cdm.cases.visit_ids[:200], small_cdm.cases.label[:200]
    surgical = write_labels(tmp_path / "surgical.csv", visit_ids, is_case)
    local_settings = {"labels": write_labels(tmp_path / "labels.csv", visit_ids, is_case), "surgical_visits": surgical}
    site, study = write_site(tmp_path, "west", small_cdm.folder, cases=local_settings), write_study(tmp_path, cases={})
    expected = write_outputs()
    assert b"mention" in expected[0] and b"Each dot is one of" in expected[2]
    omop_topics.site_run(site, study, tmp_path)
    monkeypatch.setattr(scored_cohort, "build_study_data", Mock(side_effect=UserError("recomputed")))
    assert write_outputs() == expected
    for path, old, new in (
        (tmp_path / "labels.csv", ",1\n", ",0\n"),
        (surgical, f"\n{visit_ids[0]},", f"\n{visit_ids[1]},"),
        (site, "[cases]", '[note_coverage]\nnotes_without_rows = "missing"\n[cases]'),
    ):
        original = path.read_text()
        path.write_text(original.replace(old, new, 1))
        with pytest.raises(UserError, match="recomputed"):
            write_outputs()
        path.write_text(original)


def test_site_cases_no_labels_uses_the_concept_search(study, tmp_path):
    assert omop_topics.site_cases(study.sites["east"], study.path, tmp_path).method == "concept_search"
    with pytest.raises(UserError, match="needs chart-review labels"):
        omop_topics.site_cases(study.sites["east"], study.path, tmp_path, method="concept_model")


def test_site_sample_changed_cdm_uses_the_frozen_snapshot(small_cdm, tmp_path):
    cdm = shutil.copytree(small_cdm.folder, tmp_path / "cdm")
    site = write_site(tmp_path, "west", cdm, cases={"labels": "a/review_sample.csv"})
    study = write_study(tmp_path, cases={})
    assert run_command("site", "sample", site, study, "--out", tmp_path / "a", "--size", 40).exit_code == 0
    sample_rows = read_csv_rows(tmp_path / "a" / "review_sample.csv")
    assert 40 <= len({row["person_id"] for row in sample_rows}) == len(sample_rows) < 50
    edit_table(cdm, "visit_occurrence", lambda visits: visits.slice(0, 5))
    assert (
        read_csv_rows(omop_topics.site_sample(site, study, tmp_path / "b", size=90))[: len(sample_rows)] == sample_rows
    )
    visits = [row["visit_occurrence_id"] for row in sample_rows]
    write_labels(tmp_path / "a" / "review_sample.csv", visits, np.arange(len(sample_rows)) % 2)
    result = read_archive(omop_topics.site_run(site, study, tmp_path))
    assert set(result.get_rows(tables.CONFUSION)["method"].to_pylist()) == {"concept_search", "icd"}
    assert result.get_rows(tables.NOTICES)["code"].to_pylist() == ["few_labels"]


def test_site_run_third_round_scores_late_definitions_and_ignores_few_new_labels(study, small_cdm, tmp_path):
    study_path = round_input = write_study(tmp_path, cases={"third_round": True})
    south = study.cdms["south"]
    sites = [
        write_site(tmp_path, "south", south.folder, cases={"labels": south.folder / "labels.csv"}),
        write_site(tmp_path, "west", small_cdm.folder, cases={"labels": "labels.csv"}),
    ]
    for label_count in (0, 300, 303):
        write_labels(
            tmp_path / "labels.csv", small_cdm.cases.visit_ids[:label_count], small_cdm.cases.label[:label_count]
        )
        for site in sites:
            omop_topics.site_run(site, round_input, tmp_path / "inbox")
        if label_count < 303:
            round_input = omop_topics.coordinator_run(study_path, tmp_path / "inbox", tmp_path / "out")
    assert (
        read_archive(tmp_path / "inbox" / "west.round2.zip").get_rows(tables.TUNING)["validation_auc"].null_count == 2
    )
    last_result = read_archive(tmp_path / "inbox" / "west.round3.zip")
    assert last_result.get_rows(tables.NOTICES)["code"].to_pylist() == ["labels_kept"] and not last_result.get_rows(
        tables.FOLDS
    )
    rows = (
        compute_results(load_coordinator_context(study_path, tmp_path / "inbox", "cases"))
        .tables["case_metrics"]
        .to_pylist()
    )
    assert get_single_row(rows, site="south", model_site="west", method="logistic_model")["sensitivity_low"] > 0.85
    assert (
        get_single_row(rows, site="west", model_site="network", method="derived_search", stratum="all")["scored_on"]
        == "test"
    )


def test_site_run_enriched_labels_stop_unless_allowed(small_cdm, tmp_path):
    is_coded = small_cdm.cases.found_by_codes
    selected = np.r_[np.flatnonzero(is_coded)[:100], np.flatnonzero(~is_coded)[:20]]
    labels = write_labels(tmp_path / "labels.csv", small_cdm.cases.visit_ids[selected], small_cdm.cases.label[selected])
    site, study = (
        write_site(tmp_path, "west", small_cdm.folder, cases={"labels": labels}),
        write_study(tmp_path, cases={}),
    )
    with pytest.raises(UserError, match="not a random sample"):
        omop_topics.site_run(site, study, tmp_path)
    site = write_site(tmp_path, "west", small_cdm.folder, cases={"labels": labels, "allow_nonrandom_labels": True})
    result = read_archive(omop_topics.site_run(site, study, tmp_path))
    assert "nonrandom_labels" in result.get_rows(tables.NOTICES)["code"].to_pylist()


def test_site_run_shuffled_labels_gives_random_performance(study, tmp_path):
    north = study.cdms["north"]
    shuffled = np.random.default_rng(0).permutation(north.cases.label)
    labels = write_labels(tmp_path / "labels.csv", north.cases.visit_ids, shuffled)
    site = write_site(tmp_path, "north", north.folder, cases={"labels": labels})
    result = read_archive(omop_topics.site_run(site, study.path, tmp_path))
    assert result.get_rows(tables.TUNING)["validation_auc"].to_pylist() == pytest.approx([0.5, 0.5], abs=0.06)
    for method in tables.ALGORITHMS:
        row = get_single_row(
            result.get_rows(tables.CONFUSION).to_pylist(), method=method, scored_on="test", stratum="all"
        )
        tp, fp, fn, tn = ((row[f"{cell}_low"] or 1) + 4.5 for cell in ("tp", "fp", "fn", "tn"))
        assert tp / (tp + fn) + tn / (tn + fp) == pytest.approx(1, abs=0.15)


def test_site_run_changed_test_split_gives_the_same_models(small_cdm, tmp_path):
    def run_site(name, cdm):
        site = write_site(tmp_path / name, "west", cdm, cases={"labels": small_cdm.folder / "labels.csv"})
        return site, read_archive(omop_topics.site_run(site, study, tmp_path / name))

    study = write_study(tmp_path, cases={})
    site, before = run_site("before", small_cdm.folder)
    with open_analysis(site, study, "cases") as context:
        review = load_study_data(context).review
    # All mentions of the test split's cases become one new concept, which would rank first if it leaked into training.
    cdm = shutil.copytree(small_cdm.folder, tmp_path / "cdm")
    person_ids = np.array(review.person_ids)[np.array(review.in_test) & np.array(review.is_case)]
    notes = parquet.read_table(next(cdm.rglob("note.parquet"))).filter(pc.field("person_id").isin(person_ids))

    def replace_concepts(mentions):
        concepts = mentions["note_nlp_concept_id"]
        replaced = pc.if_else(pc.is_in(mentions["note_id"], notes["note_id"]), pa.scalar(42, concepts.type), concepts)
        return mentions.set_column(mentions.column_names.index("note_nlp_concept_id"), "note_nlp_concept_id", replaced)

    edit_table(cdm, "note_nlp", replace_concepts)
    _, after = run_site("after", cdm)
    assert before.get_rows(tables.CONFUSION) != after.get_rows(tables.CONFUSION)
    for table in (tables.FEATURES, tables.IMPORTANCE, tables.COEFFICIENTS, tables.TUNING, tables.FOLDS):
        assert len(before.get_rows(table)) and before.get_rows(table) == after.get_rows(table)


def test_site_check_labels_from_codes_warns_and_estimates_sample_sizes(small_cdm, tmp_path):
    labels = write_labels(tmp_path / "labels.csv", small_cdm.cases.visit_ids, small_cdm.cases.found_by_codes)
    site = write_site(tmp_path, "west", small_cdm.folder, cases={"labels": labels})
    findings = omop_topics.site_check(site, write_study(tmp_path, cases={}))["cases"]
    assert ["circular" in finding.fix for finding in findings if finding.level != "ok"] == [True]
    sizes = next(finding.message for finding in findings if "within 10 points" in finding.message)
    assert 340 <= int(sizes.split("all: ")[1].split(";")[0]) <= 420 and "age 80+: " in sizes


def test_site_run_class_of_twenty_suppresses_ages(small_cdm, tmp_path):
    labels = write_labels(tmp_path / "labels.csv", small_cdm.cases.visit_ids[:41], np.arange(41) < 20)
    site = write_site(tmp_path, "west", small_cdm.folder, cases={"labels": labels})
    ages = read_archive(omop_topics.site_run(site, write_study(tmp_path, cases={}), tmp_path)).get_rows(tables.AGES)
    assert {row["label"]: row["status"] for row in ages.to_pylist()} == {"case": "hidden", "non_case": "released"}


def test_site_run_empty_note_nlp_and_no_text_names_the_table(small_cdm, tmp_path):
    cdm = shutil.copytree(small_cdm.folder, tmp_path / "cdm")
    edit_table(cdm, "note", lambda notes: notes.drop_columns("note_text"))
    edit_table(cdm, "note_nlp", lambda mentions: mentions.slice(0, 0))
    result = run_command(
        "site", "run", write_site(tmp_path, "west", cdm), write_study(tmp_path, cases={}), "--out", tmp_path
    )
    assert result.exit_code == 1 and "NOTE_NLP is empty" in result.output


def test_rehearse_no_diagnoses_or_specialties_reports_only_notes(small_cdm, tmp_path):
    cdm = shutil.copytree(small_cdm.folder, tmp_path / "cdm")
    for table in ("condition_occurrence", "provider"):
        edit_table(cdm, table, lambda rows: rows.slice(0, 0))
    output_directory = omop_topics.rehearse(
        write_study(tmp_path, cases={}), [write_site(tmp_path, "west", cdm)], tmp_path / "out"
    ).parent
    agreement = read_table(output_directory, "case_agreement")
    row = get_single_row(agreement, stratum="all")
    assert (row["prevalence_by_codes"], row["status"]) == ("", "no_codes")
    assert float(row["prevalence_by_notes"]) == pytest.approx(0.48, abs=0.08)
    assert (
        "surgical" not in {row["stratum"] for row in agreement} and read_table(output_directory, "case_metrics") == []
    )


def test_rehearse_skipped_site_and_suppressed_site_writes_the_report(small_cdm, tmp_path):
    cdm = shutil.copytree(small_cdm.folder, tmp_path / "cdm")
    edit_table(cdm, "note", lambda notes: notes.drop_columns("note_text"))
    edit_table(cdm, "note_nlp", lambda mentions: mentions.slice(0, 0))
    labels = write_labels(tmp_path / "labels.csv", small_cdm.cases.visit_ids[:30], small_cdm.cases.label[:30])
    sites = [
        write_site(tmp_path, "bare", cdm),
        write_site(tmp_path, "strict", small_cdm.folder, min_cell_count=301, cases={"labels": labels}),
    ]
    study = write_study(tmp_path, cases={}, topics={"k": 2, "seeds": 1})
    report = omop_topics.rehearse(study, sites, tmp_path / "out")
    rows = read_table(report.parent, "case_metrics")
    assert {(row["site"], row["ppv"], row["ppv_low"], row["ppv_high"]) for row in rows} == {
        (site, "", "0", "1") for site in ("strict", "network")
    }
    assert {row["share"] for row in read_table(report.parent, "case_documents")} == {""}
    assert "a sensitivity that is suppressed" in report.read_text(encoding="utf-8")


def test_site_run_shuffled_rows_gives_identical_bytes(small_cdm, tmp_path):
    cdm, study = shutil.copytree(small_cdm.folder, tmp_path / "cdm"), write_study(tmp_path, cases={})
    for table in ("note", "note_nlp", "visit_occurrence", "person"):
        edit_table(cdm, table, lambda rows: rows.take(np.random.default_rng(0).permutation(len(rows))))
    write_labels(cdm / "labels.csv", small_cdm.cases.visit_ids[::-1], small_cdm.cases.label[::-1])
    results = []
    for name, directory in (("original", small_cdm.folder), ("shuffled", cdm)):
        site = write_site(tmp_path / name, "west", directory, cases={"labels": directory / "labels.csv"})
        results.append(omop_topics.site_run(site, study, tmp_path / name).read_bytes())
    assert results[0] == results[1]


def test_site_cases_no_stable_feature_reloads_the_constant_model(small_cdm, tmp_path, monkeypatch):
    monkeypatch.setattr(boosting, "select_stable_columns", lambda folds, top_count: np.empty(0, np.int64))
    site = write_site(tmp_path, "west", small_cdm.folder, cases={"labels": small_cdm.folder / "labels.csv"})
    study = write_study(tmp_path, cases={})
    fitted, reloaded = (
        omop_topics.site_cases(site, study, method="concept_model").reasons.read_text() for _ in range(2)
    )
    assert fitted == reloaded and "No feature was stable" in reloaded
