import pytest
from support.studies import read_table

import omop_topics
from omop_topics.common.errors import UserError


@pytest.fixture(scope="module")
def results(finished_study):
    return omop_topics.load_results(finished_study / "out")


def test_load_results_tables_match_the_files(results):
    for name, frame in results.tables.items():
        assert len(frame) == len(read_table(results.directory, name)), name
    terms = results.tables["topic_terms"]
    assert (terms["term"].iloc[0], terms["weight"].dtype) == (
        read_table(results.directory, "topic_terms")[0]["term"],
        float,
    )
    with pytest.raises(KeyError, match="Did you mean 'topic_terms'"):
        results.tables["topic_term"]


def test_load_results_charts_and_html_render(results):
    chart = results.charts["process_profile"]
    assert chart._repr_svg_().startswith("<svg")
    assert chart.to_altair().to_dict()["datasets"]
    assert "order_metrics" in results._repr_html_()


def test_to_altair_every_chart_is_valid_vega_lite(results):
    assert len(results.charts) > 10
    for chart in results.charts.values():
        # Altair raises an error unless the saved specification matches the Vega-Lite schema.
        assert chart.to_altair().datasets


def test_specification_covers_every_column_with_unique_keys(results):
    rows = read_table(results.directory, "resultsDataModelSpecification")
    for name, frame in results.tables.items():
        columns = [row for row in rows if row["table_name"] == name]
        assert [row["column_name"] for row in columns] == list(frame.columns)
        key = [row["column_name"] for row in columns if row["primary_key"] == "Yes"]
        assert not (key and frame.duplicated(key).any()), name
    keys = [row["column_name"] for row in rows if (row["table_name"], row["primary_key"]) == ("topic_terms", "Yes")]
    assert {"site", "topic", "term"} <= set(keys)


def test_load_results_without_report_raises(tmp_path):
    with pytest.raises(UserError, match=r"no report\.html"):
        omop_topics.load_results(tmp_path)
