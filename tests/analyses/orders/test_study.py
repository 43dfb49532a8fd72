"""End-to-end tests of the orders analysis, from CDM to report."""

import re
import zipfile
from dataclasses import replace

import pytest
from support.order_sites import FAST_SETTINGS, get_order_set_paths, simulate_cdm
from support.studies import load_coordinator_context, read_table, write_site, write_study

import omop_topics
from omop_topics.analyses.orders.coordinator import analysis
from omop_topics.analyses.orders.report.section import build_section
from omop_topics.analyses.orders.shared import tables
from omop_topics.exchange.archive import build_archive
from omop_topics.exchange.matrices import read_matrices
from omop_topics.reporting.blocks import Caveat, Figure, Row
from omop_topics.reporting.figures import encode_specification, open_svg_renderer


def run_rehearsal(directory, sites, **study):
    omop_topics.rehearse(write_study(directory, **study), sites, directory / "out")
    return directory / "out"


def get_statistic(rows, column="auc", **filters):
    (row,) = (row for row in rows if filters.items() <= row.items())
    return float(row[column])


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """Return a study's output directory. north has order sets, south has none, and most of ward is suppressed."""
    directory = tmp_path_factory.mktemp("study")
    north, south, ward = (
        simulate_cdm(directory / name, person_count, site_index=index)
        for index, (name, person_count) in enumerate({"north": 700, "south": 700, "ward": 45}.items())
    )
    sites = [
        write_site(directory, "north", north, orders=get_order_set_paths(north)),
        write_site(directory, "south", south),
        write_site(directory, "ward", ward),
    ]
    return run_rehearsal(directory, sites, orders={**FAST_SETTINGS, "k": [2, 12], "horizon_hours": [0.017, 4, 24]})


@pytest.fixture
def context(output_directory):
    return load_coordinator_context(output_directory.parent / "study.toml", output_directory / "exchange", "orders")


def test_rehearse_planted_topics_outperform_popularity_at_both_sites(output_directory):
    metrics = read_table(output_directory, "order_metrics")
    for site, other_site in (("north", "south"), ("south", "north")):
        filters = {"site": site, "horizon_hours": "24"}
        popularity = get_statistic(metrics, **filters, model_site=site, method="popularity")
        for model_site, method in ((site, "blend"), (site, "topics"), (other_site, "topics"), ("network", "topics")):
            assert get_statistic(metrics, **filters, model_site=model_site, method=method) > popularity + 0.03
    assert {row["site"] for row in metrics if row["method"] == "order_sets"} == {"north", "network"}
    assert get_statistic(metrics, "recall", site="north", method="order_sets", horizon_hours="4") > 0.65


def test_rehearse_near_constant_order_set_metrics_are_the_only_suppressed_rows(output_directory):
    first_minute = {"site": "north", "horizon_hours": "0.0167"}
    rows = [row for row in read_table(output_directory, "order_metrics") if first_minute.items() <= row.items()]
    assert len(rows) == 5 and {row["method"] for row in rows if row["status"] == "hidden"} == {"order_sets"}


def test_compute_differences_paired_methods_match_difference_of_means(output_directory):
    filters = {"site": "south", "horizon_hours": "24"}
    metrics, differences = (
        read_table(output_directory, "order_metrics"),
        read_table(output_directory, "order_differences"),
    )
    blend, popularity = (
        get_statistic(metrics, **filters, model_site="south", method=method) for method in ("blend", "popularity")
    )
    gain, lower, p_value = (
        get_statistic(
            [row for row in differences if row["measure"] == "auc"],
            column,
            **filters,
            method="blend",
            versus="popularity",
        )
        for column in ("difference", "lower", "p_value")
    )
    assert gain == pytest.approx(blend - popularity, abs=0.002) and 0 < lower < gain and p_value < 0.001


def test_rehearse_with_small_site_writes_figures_and_suppresses_its_metrics(output_directory):
    figure_names = {path.stem for path in (output_directory / "figures").glob("orders_*")}
    assert figure_names >= {"orders_horizons", "orders_k_curve", "orders_two_topics", "orders_transfer_auc"}
    ward = [row for row in read_table(output_directory, "order_metrics") if row["site"] == "ward"]
    assert ward and all(row["status"] == "hidden" and not row["auc"] for row in ward)


def test_rehearse_with_order_sets_releases_no_set_name(output_directory):
    names = {
        line.split(",")[0].strip('"')
        for line in (output_directory.parent / "north/order_sets.csv").read_text().splitlines()[1:]
    }
    with zipfile.ZipFile(output_directory / "exchange" / "north.round1.zip") as result:
        archives = "".join(result.read(name).decode() for name in result.namelist())
    assert read_table(output_directory, "order_set_ranks") and not any(name in archives for name in names)


def test_rehearse_near_constant_usage_measure_is_suppressed(output_directory):
    status = {row["measure"]: row["status"] for row in read_table(output_directory, "order_set_usage")}
    assert (status["sets_used"], status["orders"]) == ("hidden", "released")


def render_section(context):
    """Return the results, the section and its caveats' text, and assert that each figure renders."""
    results = analysis.compute_results(context)
    section = build_section(results)
    with open_svg_renderer() as renderer:
        for block in section.blocks:
            for child in block.blocks if isinstance(block, Row) else [block]:
                assert (
                    not isinstance(child, Figure)
                    or "<svg" in renderer.submit(encode_specification(child.chart)).result()
                )
    return results, section, " ".join(block.text for block in section.blocks if isinstance(block, Caveat))


def test_build_section_site_missing_from_round_2_is_named(context):
    round_2_results = {"south": context.results[2]["south"]}
    results, _, caveats = render_section(replace(context, results={**context.results, 2: round_2_results}))
    assert "no result of round 2 from north and ward" in caveats
    assert set(results.tables["order_transfer"]["model_site"].to_pylist()) >= {"north", "south", "network"}


def test_build_section_single_suppressed_site_reports_suppression(context):
    single_site_context = replace(
        context, results={number: {"ward": archives["ward"]} for number, archives in context.results.items()}
    )
    _, section, caveats = render_section(single_site_context)
    assert "Too few people" in section.summary[0] and "accuracy is suppressed" in caveats
    assert set(analysis.build_request(single_site_context)) == set(tables.REQUEST_TABLES)


def test_compute_results_site_missing_from_round_1_is_in_transfer_table(context):
    round_1_results = {"south": context.results[1]["south"]}
    results, _, _ = render_section(replace(context, results={**context.results, 1: round_1_results}))
    assert "north" in results.tables["order_transfer"]["site"].to_pylist()


def test_compute_results_late_site_reports_the_scored_network_model(context):
    early_context = replace(context, results={1: {"south": context.results[1]["south"]}})
    manifest = context.requests[2].manifest
    request, _ = build_archive("request.round2.zip", manifest, analysis.build_request(early_context))
    results, _, caveats = render_section(replace(context, requests={2: request}))
    rows = results.tables["order_topics"].to_pylist()
    model = read_matrices(tables.MODELS, request.get_rows(tables.MODELS))["network",]
    expected = {(topic + 1, model.terms[column]) for topic, column in zip(*model.counts.nonzero(), strict=True)}
    assert {(row["topic"], row["term"]) for row in rows if row["site"] == "network"} == expected
    assert "north" in {row["site"] for row in rows}
    assert "The topics of north" in caveats


def test_compute_results_request_without_models_reports_no_network_model(context):
    results, _, _ = render_section(replace(context, requests={}))
    assert "network" not in results.tables["order_topics"]["site"].to_pylist()


def test_rehearse_dates_without_times_reports_no_hourly_statistics(tmp_path):
    site = write_site(tmp_path, "dated", simulate_cdm(tmp_path / "cdm", 500, dates_only=True))
    output_directory = run_rehearsal(tmp_path, [site], orders={**FAST_SETTINGS, "horizon_hours": [1, 24, 48]})
    for table in ("order_metrics", "order_differences", "order_k_curve", "order_transfer"):
        rows = read_table(output_directory, table)
        assert {row["horizon_hours"] for row in rows} <= {"24", "48"} and {row["clock"] for row in rows} == {
            "whole days"
        }
    assert (
        get_statistic(read_table(output_directory, "order_metrics"), site="dated", method="blend", horizon_hours="24")
        > 0.6
    )
    report = (output_directory / "report.html").read_text()
    assert "evaluated by whole days" in report and "2 days" in report and not re.search(r"[> ]\d+ h[<.]", report)
    findings = omop_topics.site_check(site, tmp_path / "study.toml")["orders"]
    assert any(finding.level == "warning" and "by whole days" in finding.message for finding in findings)
    with pytest.raises(omop_topics.UserError, match="no times of day"):
        omop_topics.site_suggest(site, tmp_path / "study.toml", items=[], hours=4)


def test_rehearse_eicu_sites_scores_every_model_at_every_site(tmp_path, shared_data):
    names = ("midwest", "south", "west")
    sites = [write_site(tmp_path, name, shared_data / "eicu_demo" / name) for name in names]
    output_directory = run_rehearsal(
        tmp_path, sites, shared_vocabularies=["eICU HICL", "eICU Treatment", "eICU Diagnosis"], orders=FAST_SETTINGS
    )
    pairs = {(row["site"], row["model_site"]) for row in read_table(output_directory, "order_transfer") if row["auc"]}
    assert pairs == {(site, model) for site in names for model in (*names, "network")}
    filters = {"site": "network", "horizon_hours": "24", "method": "blend", "versus": "popularity"}
    assert (
        get_statistic(
            [row for row in read_table(output_directory, "order_differences") if row["measure"] == "auc"],
            "lower",
            **filters,
        )
        > 0
    )


def test_rehearse_mimic_demo_blend_auc_exceeds_threshold(tmp_path, shared_data):
    inpatient = {"inpatient": [9201, 262, 8870, 581385, 8883]}
    site = write_site(tmp_path, "mimic", shared_data / "mimic_iv_demo", visit_concepts=inpatient)
    metrics = read_table(run_rehearsal(tmp_path, [site], orders={"k": 4}), "order_metrics")
    filters = {"site": "mimic", "method": "blend", "horizon_hours": "24"}
    assert get_statistic(metrics, **filters) > 0.7
    assert get_statistic(metrics, "people", **filters) > 90


def test_site_check_too_few_admissions_reports_problem(tmp_path, shared_data):
    site, study = write_site(tmp_path, "tiny", shared_data / "synthea27nj"), write_study(tmp_path, orders={})
    (finding,) = omop_topics.site_check(site, study)["orders"]
    assert finding.level == "problem"
    assert "Fewer than 21 people have an admission" in finding.message
