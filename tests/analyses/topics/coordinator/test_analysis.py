"""The coordinator's statistics from small released tables, compared with manually computed values."""

from dataclasses import replace
from math import log10, sqrt

import pytest
from support.topic_results import build_context, build_first_result, build_later_result

from omop_topics.analyses.topics.coordinator.analysis import compute_results
from omop_topics.analyses.topics.coordinator.network_model import read_request_models
from omop_topics.analyses.topics.report.section import build_section
from omop_topics.reporting.blocks import Caveat
from omop_topics.reporting.report import write_report

EAST = [{"a": 30, "b": 40}, {"c": 50}, {"d": 20, "e": 20}]
WEST = [{"c": 30, "x": 40}, {"d": 25}, {"a": 40, "b": 30}, {"y": 60}]
ROUND_1 = {"east": build_first_result(EAST), "west": build_first_result(WEST)}
ROUND_2 = {
    "east": build_later_result(
        {"east": [10, 100, 100], "west": [200, 150, 100, 20], "network": [50, 60, 70, 80]},
        overlap=[("west", 1, 0, 60)],
        perplexity={"east": 100, "west": 400, "network": 90},
    ),
    "west": build_later_result(
        {"east": [1, 10, 100], "west": [40, 30, 20, 10], "network": [50, 60, 70, None]},
        perplexity={"east": 400, "west": 100, "network": 160},
    ),
}


def select_rows(results, name, **filters):
    return [row for row in results.tables[name].to_pylist() if filters.items() <= row.items()]


def render_caveats(results):
    return " ".join(block.text for block in build_section(results).blocks if isinstance(block, Caveat))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return compute_results(build_context(tmp_path_factory.mktemp("study"), ROUND_1, ROUND_2))


def test_compute_results_unequal_models_are_matched_on_union_of_terms(results):
    cosines = {(1, 3): 2400 / 2500, (3, 2): 1 / sqrt(2), (2, 1): 30 / 50}
    matches = select_rows(results, "topic_matches")
    assert {(row["topic_a"], row["topic_b"]): row["cosine"] for row in matches} == pytest.approx(cosines)
    (pair,) = select_rows(results, "topic_similarity")
    assert pair["mean_cosine"] == pytest.approx(sum(cosines.values()) / 3)
    assert pair["total_cost"] == pytest.approx(3 - sum(cosines.values()))


def test_compute_results_stability_correlates_matched_topic_sizes(results):
    # Own (10, 100, 100) and matched (100, 200, 150) deviate by (-60, 30, 30) and (-50, 50, 0).
    (row,) = select_rows(results, "topic_stability", population="east", other_site="west")
    assert row["pearson"] == pytest.approx(4500 / sqrt(5400 * 5000))
    assert select_rows(results, "topic_multiple_stability", population="east")[0]["r"] == pytest.approx(row["pearson"])


def test_compute_results_transferability_fits_log_rates(results):
    # x = (-3, -2, -1) and y = (-2, -1, -1): slope 1/2, through the means (-2, -4/3).
    (row,) = select_rows(results, "topic_transferability", site_a="east", site_b="west", level="topics")
    assert (row["slope"], row["intercept"]) == pytest.approx((0.5, -1 / 3))
    distances = [1.46780 * log10(1.0046780), 2.15443 * log10(1.0535841), 1.46780 * log10(1.0467799)]
    mean = sum(distances) / 3
    assert row["mean_distance"] == pytest.approx(mean, rel=1e-4)
    assert row["sd_distance"] == pytest.approx(
        sqrt(sum((distance - mean) ** 2 for distance in distances) / 2), rel=1e-4
    )


def test_compute_results_jaccard_is_suppressed_with_its_overlap(results):
    assert select_rows(results, "topic_matches", topic_a=2)[0]["jaccard_at_a"] == pytest.approx(60 / (100 + 200 - 60))
    assert select_rows(results, "topic_matches", topic_a=1)[0]["status"] == "hidden"


def test_compute_results_suppressed_rate_is_excluded_and_counted(results):
    (row,) = select_rows(results, "topic_transferability", site_a="east", level="network_topics")
    assert (row["points"], row["left_out"]) == (3, 1)
    assert select_rows(results, "term_rates", site="east", term="x")[0]["status"] == "hidden"
    assert select_rows(results, "term_rates", site="network", term="a")[0]["rate"] == pytest.approx(70 / 2000)


def test_compute_results_ranking_does_not_favor_small_or_suppressed_topics(results):
    # Topic 1 has 10 people against 1, and the lowest Eq. 6 distance. Topic 3 has 100 at both sites.
    assert [row["topic"] for row in select_rows(results, "topic_ranking", site="east")] == [3, 2, 1]
    assert [row["rank"] for row in select_rows(results, "topic_ranking", site="network")] == [1, 2, 3, None]


def test_compute_results_p_value_separates_equal_from_different_rates(results):
    rows = {row["level"]: row for row in select_rows(results, "topic_transferability", site_a="west")}
    assert rows["topics"]["p_value"] < 1e-6
    assert rows["topics"]["rate_ratio"] > 3
    assert (rows["network_topics"]["p_value"], rows["network_topics"]["rate_ratio"]) == pytest.approx((1, 1))
    assert rows["network_topics"]["null_distance"] > rows["network_topics"]["mean_distance"]


def test_compute_results_format_1_has_no_test_of_topic_rates(tmp_path):
    context = build_context(tmp_path, ROUND_1, ROUND_2)
    east = context.results[1]["east"]
    context.results[1]["east"] = replace(east, manifest=east.manifest.model_copy(update={"format_version": 1}))
    rows = {row["level"]: row for row in select_rows(compute_results(context), "topic_transferability", site_a="west")}
    assert rows["topics"]["p_value"] is None
    assert rows["topics"]["mean_distance"] > 0
    assert rows["standard"]["tested_points"] == 4


def test_compute_results_perplexity_is_pooled_as_geometric_mean(results):
    pooled = {row["model_site"]: row["perplexity"] for row in select_rows(results, "topic_perplexity", site="network")}
    assert pooled == pytest.approx({"east": 200, "west": 200, "network": 120})
    assert "better than the best single site's (perplexity 120.0 against 200.0)" in " ".join(
        build_section(results).summary
    )


def read_network_topics(context, round_number):
    model = read_request_models(context, "all", round_number).models["network"]
    return [
        {term: count for term, count in zip(model.terms, row, strict=True) if count} for row in model.counts.toarray()
    ]


def test_build_request_matched_topics_are_summed_and_local_topic_is_separate(tmp_path):
    expected = [{"a": 70, "b": 70}, {"c": 80, "x": 40}, {"d": 45, "e": 20}, {"y": 60}]
    assert read_network_topics(build_context(tmp_path, ROUND_1, ROUND_2), 2) == expected
    renamed = {"z": ROUND_1["east"], "a": ROUND_1["west"]}
    assert read_network_topics(build_context(tmp_path, renamed, {}), 2) == expected


def test_build_request_refinement_with_dropped_site_retains_its_counts(tmp_path):
    refined = {"east": build_later_result(refined=[{"a": 11}, {"c": 12}, {"e": 13}])}
    topics = read_network_topics(build_context(tmp_path, ROUND_1, refined, {}), 3)
    assert topics == [{"a": 51, "b": 30}, {"c": 42, "x": 40}, {"d": 25, "e": 13}, {"y": 60}]


def test_build_request_fully_suppressed_refined_topic_retains_its_index(tmp_path):
    refined = dict.fromkeys(ROUND_1, build_later_result(refined=[{"a": 11}, {}, {"e": 13}, {"y": 14, "c": 11}]))
    assert read_network_topics(build_context(tmp_path, ROUND_1, refined, {}), 3)[1] == {"c": 80}


def test_compute_results_fully_suppressed_topic_is_omitted_without_renumbering(tmp_path):
    results = compute_results(build_context(tmp_path, {**ROUND_1, "east": build_first_result([{}, *EAST])}, {}))
    assert {row["topic"] for row in select_rows(results, "topic_terms", site="east")} == {2, 3, 4}
    assert select_rows(results, "topic_matches")[0]["topic_a"] == 2


@pytest.mark.parametrize(
    ("first", "second", "late", "expected_text"),
    [
        (
            {"east": ROUND_1["east"]},
            {"east": build_later_result({"east": [20, 30, 40]})},
            None,
            "Only east released topics",
        ),
        (ROUND_1, {"east": ROUND_2["east"]}, None, "No topic rates were received from: west"),
        (
            ROUND_1,
            {**ROUND_2, "south": ROUND_2["west"]},
            {"south": build_first_result(WEST)},
            "result was received from: south",
        ),
        ({**ROUND_1, "east": build_first_result([{}])}, {}, None, "was suppressed at: east"),
        ({"east": build_first_result([{}]), "west": build_first_result([{}])}, {}, None, "No site had enough people"),
        ({"east": build_first_result([{}])}, {}, ROUND_1, "mean cosine of 0.76"),
        (ROUND_1, dict.fromkeys(ROUND_1, build_later_result({"east": [None] * 3})), None, "cannot be compared"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_build_section_incomplete_results_reports_missing_data(tmp_path, first, second, late, expected_text):
    results = compute_results(build_context(tmp_path, first, second, late=late))
    assert expected_text in render_caveats(results) + " ".join(build_section(results).summary)
    write_report(tmp_path, "Study", "", [replace(build_section(results), tables=results.tables)])
    assert (tmp_path / "tables" / "topic_similarity.csv").read_text().startswith('"group","site_a","site_b"')


def test_compute_results_custom_names_change_tables_but_not_request(tmp_path):
    before = build_context(tmp_path, ROUND_1, ROUND_2).requests[2].tables
    (tmp_path / "topic_names.csv").write_text("topic,name\n1,Heart\n9,Nothing\n")
    context = build_context(tmp_path, ROUND_1, ROUND_2)
    results = compute_results(context)
    assert context.requests[2].tables == before
    assert select_rows(results, "topic_ranking", site="network", topic=1)[0]["name"] == "Heart"
    assert select_rows(results, "topic_families", site="east", topic=1)[0]["family_name"] == "Heart"
    assert "the first on line 3" in render_caveats(results)


@pytest.mark.parametrize(("perplexity", "expects_caveat"), [(80, False), (150, True)])
def test_build_section_worse_refinement_adds_caveat(tmp_path, perplexity, expects_caveat):
    last = dict.fromkeys(ROUND_1, build_later_result(perplexity={"network": perplexity}))
    assert (
        "use request.round2.zip" in render_caveats(compute_results(build_context(tmp_path, ROUND_1, ROUND_2, last)))
    ) == expects_caveat
