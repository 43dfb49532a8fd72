"""Search, sorting, downloads, links and printing, in a real browser."""

import asyncio
from threading import Thread

import pyarrow as pa
import pytest
from support.browser import download_rows, download_text, open_page, render_interactive_charts

from omop_topics.reporting import blocks
from omop_topics.reporting.report import write_report
from omop_topics.reporting.theme import build_chart_data, build_layer, encode_field

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    points = [
        {"site": site, "lag": lag, "r": lag * scale} for site, scale in (("north", 1), ("south", -1)) for lag in (1, 2)
    ]
    site = {"name": "site", "value": "north", "bind": {"input": "select", "options": ["north", "south"]}}
    layer = build_layer("point", {"x": encode_field("lag:Q"), "y": encode_field("r:Q")}, where="datum.site == site")
    chart = {"data": build_chart_data(points), "params": [site], "width": 1500, **layer}
    rows = [[f"term {index}", index / 7, None] for index in range(1000)] + [["=Ménière's disease", 0.25, "1,196"]]
    content = [
        blocks.Heading("Rates"),
        blocks.TableBlock(["Term", "Rate", "People"], rows),
        blocks.Text("Run `site <b>report`."),
        blocks.TableBlock(
            ["Site", "PPV"],
            [
                ["a", blocks.FormattedNumber("87% (78 to 100)", 0.871, (0.78, 1))],
                ["b", None],
                ["c", blocks.FormattedNumber("at 9%", 0.09)],
            ],
        ),
        blocks.Heading("Topics"),
        blocks.PanelSelector(
            "Model",
            {
                "first": [
                    blocks.Card(
                        "Heart failure",
                        [("Edema", 1, "5%")],
                        search_terms=[("Edema", "782", 0.05), ("Gout </script>", "274.1", 0.001)],
                    )
                ],
                "third": [blocks.Card("Kidney", [], search_terms=[("Gout </script>", "274.1", 0.0125)])],
                "second": [blocks.CollapsibleBlock("More", [blocks.Card("Inner ear", [("Meniere disease", 1, "2%")])])],
            },
        ),
        blocks.Figure("curve", chart, "A wide chart."),
    ]
    section = blocks.Section("Results", content, tables={"names": pa.table({"a": ["é"]})})
    return write_report(tmp_path_factory.mktemp("report"), "Study", "", [section])


@pytest.fixture(scope="module")
def shared_page(report):
    with open_page(report) as page:
        yield page


@pytest.fixture
def page(shared_page, report):
    shared_page.goto("about:blank")
    shared_page.goto(report.as_uri())
    return shared_page


def test_search_finds_rows_and_hidden_topics_by_keyboard(page):
    page.fill("#search", "MENIERE")
    page.get_by_text("2 topics or tables match.").wait_for()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.get_by_text("Meniere disease", exact=True).is_visible()
    page.focus("#search")
    page.click("#search-results button")
    assert page.locator("#table tbody tr").count() == 1
    assert download_rows(page, "#table .save-csv") == [
        {"Term": "'=Ménière's disease", "Rate": "0.25", "People": "1,196"}
    ]


@pytest.mark.parametrize("query", ["gout", "274.1"])
def test_search_undisplayed_term_lists_topics_by_weight(page, query):
    page.fill("#search", query)
    page.get_by_text("Kidney: Gout </script> (term 1, 1.25%)").wait_for()
    results = page.locator("#search-results button", has_text="Gout")
    assert "Heart failure: Gout </script> (term 2, 0.1%)" in results.last.inner_text()
    results.first.click()
    assert page.get_by_role("heading", name="Kidney").is_visible()


def test_sort_orders_all_rows_by_value_and_csv_is_exact(page):
    for _ in range(2):
        page.get_by_role("button", name="Rate").click()
    assert page.locator("tbody tr").first.locator("td").all_inner_texts()[:2] == ["term 999", "143"]
    rows = download_rows(page, "#table .save-csv")
    assert (len(rows), float(rows[0]["Rate"])) == (1001, 999 / 7)


def test_formatted_numbers_sort_and_download_as_numbers_with_limits(page):
    page.get_by_role("button", name="PPV").click()
    assert page.locator("#table--2 td:last-child").all_inner_texts() == ["at 9%", "87% (78 to 100)", "\N{EN DASH}"]
    rows = download_rows(page, "#table--2 .save-csv")
    assert rows[1] == {"Site": "a", "PPV": "0.871", "PPV, lower limit": "0.78", "PPV, upper limit": "1"}
    assert list(rows[0].values()) == ["c", "0.09", "", ""]


def test_text_between_backticks_is_escaped_code(page):
    assert page.inner_text("p code") == "site <b>report"


def test_wide_chart_on_a_phone_needs_no_scrolling(page):
    page.set_viewport_size({"width": 390, "height": 900})
    page.reload()
    render_interactive_charts(page)
    excess_width = page.locator(".interactive").evaluate("chart => chart.scrollWidth - chart.clientWidth")
    page.set_viewport_size({"width": 1280, "height": 900})
    assert excess_width == 0


def test_chart_downloads_follow_the_selection(page):
    render_interactive_charts(page)
    north_svg = download_text(page, ".save-svg")
    page.select_option(".interactive select", "south")
    rows = download_rows(page, "#figure-curve .save-csv")
    assert [(row["site"], row["r"]) for row in rows] == [("south", "-1"), ("south", "-2")]
    south_svg = download_text(page, ".save-svg")
    assert south_svg.startswith("<svg") and south_svg != north_svg


def test_complete_table_download_equals_its_file(page, report):
    assert download_text(page, "[data-gzip]") == (report.parent / "tables" / "names.csv").read_text("utf-8-sig")


def test_subsection_link_keeps_the_selection(page):
    render_interactive_charts(page)
    page.select_option("#model", "second")
    page.select_option(".interactive select", "south")
    page.click("#topics .anchor")
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    render_interactive_charts(page)
    assert "#topics?" in address
    assert [page.input_value(selector) for selector in ("#model", ".interactive select")] == ["second", "south"]
    assert not page.get_by_text("Edema").is_visible()


def test_chart_tooltip_shows_values(page):
    render_interactive_charts(page)
    page.locator(".mark-symbol path").first.hover(force=True)
    assert "lag" in page.inner_text("#vg-tooltip-element")


def test_print_wide_chart_fits_the_sheet(page):
    render_interactive_charts(page)
    page.emulate_media(media="print")
    box = page.locator(".interactive svg").bounding_box()
    page.emulate_media(media="screen")
    assert box["x"] + box["width"] <= page.viewport_size["width"]


def test_print_chart_far_below_the_viewport_is_loaded(page, tmp_path):
    chart = {"data": build_chart_data([{"x": 1}]), **build_layer("point", {"x": encode_field("x:Q")})}
    content = [*[blocks.Text("A paragraph.")] * 400, blocks.Figure("last", chart, "The last chart.")]
    page.goto(write_report(tmp_path, "Study", "", [blocks.Section("Long", content)]).as_uri())
    read_width = "document.querySelector('.interactive img').naturalWidth"
    assert page.evaluate(read_width) == 0
    page.pdf()
    assert page.evaluate(read_width) > 0


def test_write_report_inside_running_event_loop_renders_figures(tmp_path):
    chart = {"data": build_chart_data([{"x": 1}]), **build_layer("point", {"x": encode_field("x:Q")})}

    async def run_notebook_cell():
        write_report(tmp_path, "Study", "", [blocks.Section("One", [blocks.Figure("only", chart, "A chart.")])])

    thread = Thread(target=asyncio.run, args=[run_notebook_cell()], daemon=True)
    thread.start()
    thread.join(60)
    assert (tmp_path / "figures" / "only.svg").read_text().startswith("<svg")
