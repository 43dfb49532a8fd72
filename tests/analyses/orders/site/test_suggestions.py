import csv
import subprocess
import sys

import duckdb
import numpy as np
import pytest
from support.order_sites import FAST_SETTINGS, simulate_cdm
from support.studies import run_command, write_site, write_study

import omop_topics
from omop_topics.analyses.orders.site import storage
from omop_topics.analyses.orders.site.item_search import ItemIndex
from omop_topics.common.errors import UserError
from omop_topics.site.workspace.stored_arrays import FORMAT_VERSION


@pytest.fixture(scope="module")
def settings_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("suggest")
    return write_site(directory, "site", simulate_cdm(directory / "cdm", 600)), write_study(
        directory, orders=FAST_SETTINGS
    )


@pytest.fixture(scope="module")
def model(settings_paths):
    return omop_topics.site_order_model(*settings_paths)


@pytest.fixture
def model_directory(settings_paths, model):
    return next(settings_paths[0].parent.rglob(storage.MODEL_FILE)).parent


def test_suggest_known_items_returns_related_orders_and_topics(model):
    suggestions = model.suggest(["B-type natriuretic peptide", "furosemide (intravenous)", "no such thing"], top=5)
    names = [order.name for order in suggestions.orders]
    assert "Echocardiogram" in names and "furosemide (intravenous)" not in names
    diabetes = [order.name for order in model.suggest(["insulin regular"], top=5).orders]
    assert "insulin glargine (subcutaneous)" in set(diabetes) - set(names)
    assert suggestions.unknown == ["no such thing"]
    assert {order.topic for order in suggestions.orders} <= {topic.topic for topic in suggestions.topics}
    assert sum(order.score for order in model.suggest("digoxin", top=10**6).orders) == pytest.approx(1)


def test_suggest_term_name_or_concept_id_gives_same_result(model):
    term = next(term for term, name in model.items.items() if name == "Creatinine")
    assert model.suggest([term]) == model.suggest([" CREATININE "]) == model.suggest([3016723])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"items": ["digoxen"]}, "Did you mean 'digoxin'"),
        ({"items": ["furosemide"]}, "matches several items"),
        ({"items": [], "hours": float("nan")}, "hours must be from 0 to 48"),
        ({"items": [], "top": 0}, "top must be at least 1"),
        ({"visit": 10**30}, "does not identify exactly one admission"),
        ({}, "Give either"),
    ],
)
def test_site_suggest_invalid_arguments_raises_user_error(settings_paths, model, arguments, message):
    with pytest.raises(UserError, match=message):
        omop_topics.site_suggest(*settings_paths, **arguments)


def test_site_suggest_visit_matches_its_prior_items(settings_paths, model, model_directory):
    visits = settings_paths[0].parent / "cdm" / "visit_occurrence.parquet"
    [(visit,)] = duckdb.sql(f"SELECT min(visit_occurrence_id) FROM '{visits}' WHERE visit_concept_id = 9201").fetchall()
    timelines, admission = storage.load_admission(model_directory, visit)
    _, item, time = timelines.get_events(admission)
    assert time.max() > 6 * 3600
    expected = model.suggest(timelines.terms[item[time < 6 * 3600]], hours=6)
    assert omop_topics.site_suggest(*settings_paths, visit=visit, hours=6) == expected
    output = run_command("site", "suggest", *settings_paths, "--visit", visit, "--hours", 6).output
    assert expected.orders[0].name in output and "research" in output


def test_site_suggest_stored_model_imports_no_database_or_compiler(settings_paths, model):
    code = "import sys, omop_topics; omop_topics.site_suggest(*sys.argv[1:], items=['digoxin']); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code, *settings_paths], capture_output=True, text=True, check=True)
    assert not {"duckdb", "numba", "pandas", "sqlglot"} & set(output.stdout.split())


def test_order_sets_command_writes_readable_csv_of_orders_only(settings_paths, model, tmp_path):
    assert run_command("site", "order-sets", *settings_paths, "--out", tmp_path, "--size", 4).exit_code == 0
    rows = list(csv.DictReader((tmp_path / "draft_order_sets.csv").read_text().splitlines()))
    assert {row["order_set"] for row in rows} == {f"Topic {topic_number}" for topic_number in range(1, 7)}
    assert max(int(row["rank"]) for row in rows) == 4
    assert {row["term"].partition(":")[0] for row in rows} <= {"drug", "test", "procedure"}
    assert all(row["concept_id"] in row["term"] for row in rows)


def test_load_model_newer_or_corrupt_file_raises_user_error(model_directory, tmp_path):
    with np.load(model_directory / storage.MODEL_FILE) as stored:
        np.savez(tmp_path / storage.MODEL_FILE, **{**stored, "format_version": FORMAT_VERSION + 1})
    with pytest.raises(UserError, match="newer omop-topics"):
        storage.load_model(tmp_path)
    (tmp_path / storage.MODEL_FILE).write_bytes((model_directory / storage.MODEL_FILE).read_bytes()[:5000])
    with pytest.raises(UserError, match="is damaged"):
        storage.load_model(tmp_path)


def test_suggest_part_of_one_name_uses_that_item(model):
    suggestions = model.suggest(["NATRIURETIC pep"])
    assert suggestions.orders == model.suggest(["B-type natriuretic peptide"]).orders
    assert suggestions.hints == ["Using B-type natriuretic peptide for 'NATRIURETIC pep'."]


def test_suggest_ambiguous_or_misspelled_item_is_unused_and_has_hint(model):
    suggestions = model.suggest(["digoxin", "insul", "natriuretik"])
    assert (suggestions.orders, suggestions.unknown) == (model.suggest(["digoxin"]).orders, ["insul", "natriuretik"])
    assert "insulin glargine" in suggestions.hints[0] and "Did you mean 'natriuretic'" in suggestions.hints[1]


@pytest.mark.parametrize(("text", "expected"), [("ast", [1]), ("trast", [0]), ("12", []), ("", []), ("c.*", [])])
def test_find_partial_matches_short_text_or_id_does_not_match_inside_words(text, expected):
    index = ItemIndex({"test:1": "CT with contrast", "test:2": "Serum AST", "test:3": "ECG 12 lead"})
    assert index.find_partial_matches(text) == expected
