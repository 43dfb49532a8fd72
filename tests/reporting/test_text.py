from xml.etree import ElementTree

import pyarrow as pa
import pytest
from support.studies import read_table

from omop_topics.reporting import blocks
from omop_topics.reporting.figures import encode_specification, open_svg_renderer
from omop_topics.reporting.report import write_report
from omop_topics.reporting.theme import build_chart_data, build_layer, build_site_color, encode_field

NAMES = {
    "controls": ["a\x00b", "a\x1ab", "a\x1bb", "a\x7fb", "a\x9bb"],
    "line breaks": ["a b", "a\nb", "a\r\nb", "a\u2028b", "a\x0cb"],
    "noncharacters": ["a\ufffeb", "a\uffffb", "a\ufdd0b", "a\U0010ffffb"],
    "bidi": ["\u202eabc", "a\u2067b", "\u200f", "\u05d0\u05d1 (1)"],
    "long": ["x" * 1999 + "a", "x" * 1999 + "b"],
    "markup": ["<b>&amp;]]>", "&#26;", "</text>", "{{7*7}}", "$&"],
    "expressions": ['a\\"+x+"', "a\\", "datum['v']", "a.b[0]"],
    "reserved": ["constructor", "toString", "__proto__", "if", "valueOf"],
    "scripts": ["", " ", "\U0001f9ea", "e\u0301\u0301", "\u8111\u5352\u4e2d"],
}


@pytest.fixture(scope="module")
def renderer():
    with open_svg_renderer() as renderer:
        yield renderer


@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
def test_render_svg_any_names_draws_one_bar_for_each(renderer, names):
    rows = build_chart_data({"site": name, "v": 1.0} for name in names)
    encoding = {"y": encode_field("site:N", sort=names), "color": build_site_color(names)}
    panels = [
        {"title": name, **build_layer("bar", {**encoding, "x": encode_field("v:Q", title=name)})} for name in names
    ]
    svg = ElementTree.fromstring(renderer.submit(encode_specification({"data": rows, "vconcat": panels})).result())
    paths = [element.get("d") for element in svg.iter() if element.get("aria-roledescription") == "bar"]
    assert len(paths) == len(names) ** 2 and len(set(paths)) >= len(names)
    assert "NaN" not in "".join(paths) and float(svg.get("width")) < 2000


def test_write_report_unprintable_text_is_replaced_in_page_and_tables(tmp_path):
    name, expected = "a\x1a\u202e\uffff\nb", "a\ufffd\ufffd\ufffd b"
    content = [
        blocks.TableBlock([name], [[name]], name),
        blocks.PanelSelector(name, {name: [blocks.Card(name, [(name, 1, name)])]}),
    ]
    tables = {"names": pa.table({"name": [name, None, "\t=1+1"], "row": [1, 2, 3]})}
    report = write_report(tmp_path, name, "file\udce9.zip", [blocks.Section(name, content, [name], tables)])
    page = report.read_text(encoding="utf-8")
    assert f"<td>{expected}</td>" in page and not set(page) & set("\x1a\u202e\uffff")
    assert [row["name"] for row in read_table(tmp_path, "names")] == [expected, "", "' =1+1"]
