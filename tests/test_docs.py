"""The manual's commands and examples, run as a reader would run them."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer.main
from scipy.spatial import KDTree
from support.browser import download_rows, open_page, render_interactive_charts
from support.studies import read_table, run_command, write_atlas_definition, write_site

import omop_topics
from omop_topics.cli import app
from omop_topics.common.files import write_file
from omop_topics.registry.specs import SPECS, load_site, load_study
from omop_topics.study.settings import BASE_MEMORY_MB, MEMORY_PER_TASK_MB, CohortSettings, SiteSettings, StudySettings
from omop_topics.vocabulary.concept_set import ConceptSet

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
DOCS = CHECKOUT / "docs"
PAGES = sorted([CHECKOUT / "README.md", *DOCS.rglob("*.md"), *CHECKOUT.glob("site_package/*.md")])
TUTORIAL, SITE_GUIDE = DOCS / "tutorial.md", CHECKOUT / "site_package" / "README.md"


def read_page(page):
    return page.read_text(encoding="utf-8")


def find_code_blocks(page, *languages):
    matches = re.findall(r"^```(\w*)\n(.*?)^```$", read_page(page), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in matches if language in languages]


def find_pages(*languages):
    pages = [page for page in PAGES if find_code_blocks(page, *languages) and page not in (TUTORIAL, SITE_GUIDE)]
    # The study lead's commands repeat the whole demo.
    marks = {"study-lead.md": pytest.mark.exhaustive} if "sh" in languages else {}
    return [pytest.param(page, id=page.name, marks=marks.get(page.name, ())) for page in pages]


def run_examples(page):
    """Run a page's sh and python blocks, and save each toml block that opens with its file's name."""
    for language, code in find_code_blocks(page, "sh", "python", "toml"):
        if language == "python":
            exec(code, {})
        elif language == "sh":
            for line in code.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                result = run_command(*arguments)
                assert (program, result.exit_code) == ("omop-topics", 0), f"{line}\n{result.output}"
        elif file_name := re.match(r"# (\S+\.toml)\n", code):
            write_file(Path(file_name[1]), code)


@pytest.fixture(scope="module")
def after_tutorial(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tutorial")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_examples(TUTORIAL)
    return directory


@pytest.fixture(scope="module")
def demo(after_tutorial):
    """The demo's directory, in which site.toml is its first hospital's."""
    directory = after_tutorial / "demo"
    shutil.copy(directory / "north.toml", directory / "site.toml")
    shutil.copy(directory / "exchange" / "request.round2.zip", directory)
    return directory


@pytest.fixture
def demo_page(demo):
    with open_page(demo / "report.html") as page:
        yield page


def test_tutorial_commands_and_rehearsal_agree(after_tutorial):
    step_by_step = read_table(after_tutorial / "results", "topic_similarity")
    rehearsed = read_table(after_tutorial / "rehearsal", "topic_similarity")
    # The two runs draw their own noise.
    assert [float(row["mean_cosine"]) for row in step_by_step] == pytest.approx(
        [float(row["mean_cosine"]) for row in rehearsed], abs=0.15
    )
    assert rehearsed
    assert (after_tutorial / "covariates" / "weights.parquet").exists()


def test_demo_report_offline_shows_every_analysis_and_figure(demo, demo_page):
    render_interactive_charts(demo_page)
    assert demo_page.locator("#summary article").count() == 1 + len(SPECS)
    assert demo_page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert demo_page.locator(".interactive svg").count() == len(list((demo / "figures").glob("*.svg")))


@pytest.mark.parametrize(
    ("figure", "chart_columns", "table", "table_columns"),
    [
        ("process_profile", ("lower", "upper"), "process_curves", [("lower", "upper")]),
        (
            "orders_horizons",
            ("lower", "upper"),
            "order_metrics",
            [(f"{name}_lower", f"{name}_upper") for name in ("auc", "precision", "recall")],
        ),
        (
            "case_algorithms",
            ("low", "high"),
            "case_metrics",
            [(f"{name}_ci_low", f"{name}_ci_high") for name in ("sensitivity", "specificity", "ppv", "npv")],
        ),
    ],
)
def test_demo_report_chart_intervals_equal_the_tables(demo, demo_page, figure, chart_columns, table, table_columns):
    def read_intervals(rows, column_pairs):
        return np.array([[float(row[low]), float(row[high])] for row in rows for low, high in column_pairs if row[low]])

    chart_intervals = read_intervals(download_rows(demo_page, f"#figure-{figure} .save-csv"), [chart_columns])
    distances, _ = KDTree(read_intervals(read_table(demo, table), table_columns)).query(chart_intervals, p=np.inf)
    assert len(distances) > 10 and distances.max() < 1e-5


@pytest.mark.parametrize("page", find_pages("sh", "python"))
def test_page_examples_succeed(page, demo, monkeypatch):
    monkeypatch.chdir(demo)
    run_examples(page)


def test_site_guide_commands_succeed(small_network, monkeypatch):
    monkeypatch.chdir(small_network.directory)
    write_site(Path(), "my-hospital", "cdm/north", work_dir="earlier").replace("site.toml")
    omop_topics.site_run("site.toml", "study.toml", "inbox")
    omop_topics.coordinator_run("study.toml", "inbox", ".")
    write_site(Path(), "my-hospital", "cdm/north").replace("site.toml")
    run_examples(SITE_GUIDE)
    assert Path("outbox/my-hospital.round2.review.html").exists()


@pytest.mark.parametrize("page", find_pages("toml"))
def test_page_settings_are_valid(page, tmp_path):
    write_file(tmp_path / "hypertension.json", '{"items": [{"concept": {"CONCEPT_ID": 316866}}]}')
    write_atlas_definition(tmp_path / "target.json")
    for _, code in find_code_blocks(page, "toml"):
        values = tomllib.loads(code)
        if "atlas" in values:
            for example in values.values():
                ConceptSet.model_validate(example, context={"folder": tmp_path})
        elif "site.toml" in code or (set(SiteSettings.model_fields) - set(StudySettings.model_fields)) & set(values):
            load_site(write_file(tmp_path / "site.toml", f'name = "a"\ncdm = "b"\n{code}'))
        else:
            load_study(write_file(tmp_path / "study.toml", f'name = "a"\n{code}'))


def test_settings_reference_has_every_setting():
    models = {DOCS / "reference" / "settings.md": [StudySettings, CohortSettings, SiteSettings]}
    for name, spec in SPECS.items():
        models[DOCS / "analyses" / f"{name}.md"] = {spec.settings_type, spec.site_settings_type} - {type(None)}
    for page, page_models in models.items():
        keys = {key for model in page_models for key in model.model_fields}
        assert not {key for key in keys if not re.search(rf'[`."]{key}[`\]"]', read_page(page))}, page.name


def test_settings_reference_gives_the_actual_defaults():
    study_part, site_part = read_page(DOCS / "reference" / "settings.md").split("## site.toml")
    checked_count = 0
    for text, model in ((study_part, StudySettings), (site_part.split("## Environment")[0], SiteSettings)):
        for key, default in re.findall(r"^\| `(\w+)` \| ([^|]*)\|", text, re.MULTILINE):
            assert key in model.model_fields
            if re.fullmatch(r"[\d.]+ ", default):
                assert float(default) == model.model_fields[key].default, key
                checked_count += 1
    assert checked_count >= 3
    assert f"| `memory_limit_mb` | {BASE_MEMORY_MB}, and {MEMORY_PER_TASK_MB} for each core" in site_part


def list_commands(group, words=()):
    for name, command in group.commands.items():
        yield from (
            list_commands(command, (*words, name)) if hasattr(command, "commands") else [((*words, name), command)]
        )


def test_command_reference_has_every_command_and_option():
    reference = read_page(DOCS / "reference" / "commands.md")
    for words, command in list_commands(typer.main.get_command(app)):
        assert f"| `{' '.join(words)} " in reference
        assert all(flag in reference for item in command.params for flag in item.opts if flag.startswith("--"))
        assert getattr(omop_topics, "_".join(words).replace("-", "_")).__doc__


def test_table_reference_matches_the_demo_tables(demo):
    manual = "".join(map(read_page, PAGES))
    assert not [path.stem for path in (demo / "tables").iterdir() if not re.search(rf"`{path.stem}(\.csv)?`", manual)]
    documented = re.findall(
        r"^\| \[`(\w+)`\]\S+ \| (.*) \|$", read_page(DOCS / "reference" / "tables.md"), re.MULTILINE
    )
    assert len(documented) == 9
    for table, columns in documented:
        assert set(re.findall(r"\w+", columns)) <= set(read_table(demo, table)[0])


def test_page_links_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", read_page(linked), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
