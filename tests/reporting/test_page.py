import pyarrow as pa
import pytest
from support.browser import open_page, render_interactive_charts
from support.studies import read_table

from omop_topics.reporting import blocks
from omop_topics.reporting.cells import format_cell
from omop_topics.reporting.data_model import SPECIFICATION_FILE
from omop_topics.reporting.report import write_report
from omop_topics.reporting.theme import build_chart_data, build_layer, encode_field

MARKUP = '=</script><img src=x onerror="window.hit=1"><!--<script>{{7*7}}\' + alert(1) + "'


def build_bar_chart(names):
    bars = build_layer("bar", {"x": encode_field("size:Q"), "y": encode_field("name:N")})
    return {"data": build_chart_data({"name": name, "size": 1.0} for name in names), **bars}


def test_write_report_markup_in_any_block_is_escaped(tmp_path):
    table_block = blocks.TableBlock([MARKUP], [[MARKUP]], MARKUP)
    content = [
        blocks.Heading(MARKUP),
        blocks.Row([blocks.Card(MARKUP, [(MARKUP, 1.0, MARKUP)], MARKUP), blocks.Caveat(MARKUP)]),
        blocks.PanelSelector("Topic", {MARKUP: [table_block], "second": [blocks.Text("the second panel")]}),
        blocks.Figure("static", build_bar_chart([MARKUP]), MARKUP),
        blocks.Figure("interactive", {"hconcat": [build_bar_chart([MARKUP]), build_bar_chart(["plain"])]}, MARKUP),
    ]
    table = pa.table({"name": [MARKUP, "b"], "value": [-1.5, float("nan")]})
    report = write_report(tmp_path, MARKUP, MARKUP, [blocks.Section(MARKUP, content, [MARKUP], {"names": table})])
    with open_page(report) as page:
        render_interactive_charts(page)
        assert page.title() == page.inner_text("#section-1 h3") == page.inner_text("td") == MARKUP
        assert page.evaluate("window.hit") is None
        assert "=</script>" in page.locator("#figure-interactive svg").text_content()
        assert page.locator("#figure-static svg").bounding_box()["width"] > 100
        assert not page.get_by_text("the second panel").is_visible()
        page.select_option(".chooser select", "second")
        assert page.get_by_text("the second panel").is_visible()
    assert "<img" not in (tmp_path / "figures" / "static.svg").read_text().replace("&lt;img", "")
    assert read_table(tmp_path, "names") == [{"name": f"'{MARKUP}", "value": "-1.5"}, {"name": "b", "value": ""}]


def test_write_report_rerun_removes_stale_tables_and_keeps_user_files(tmp_path):
    table = pa.table({"a": [1]})
    write_report(tmp_path, "", "", [blocks.Section("", [], tables={"old": table})])
    (tmp_path / "tables" / "custom.csv").write_text("user data")
    write_report(tmp_path, "", "", [blocks.Section("", [], tables={"new": table})])
    assert sorted(path.name for path in (tmp_path / "tables").iterdir()) == [
        "custom.csv",
        "new.csv",
        SPECIFICATION_FILE,
    ]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (12345, "12,345"),
        (0.5, "0.500"),
        (0.001, "0.001"),
        (99.97, "100"),
        (1234.6, "1,235"),
        (None, "\N{EN DASH}"),
        (0.0, "0"),
    ],
)
def test_format_cell_numbers_show_three_significant_digits(value, expected):
    assert format_cell(value) == expected
