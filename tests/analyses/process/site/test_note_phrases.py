import pytest

from omop_topics.analyses.process.shared.variables import Variable, load_note_variables
from omop_topics.analyses.process.site.note_phrases import PhraseSearch
from omop_topics.site.cdm.database import connect_database
from omop_topics.study.settings import AnnotatorSettings

VARIABLES = load_note_variables() | {
    "heart_failure": Variable(stems=["heart failure"]),
    "thrive": Variable(stems=["failure to thrive"]),
    "sick": Variable(stems=["übel", "nau"], words=["n/v"]),
    "crohn": Variable(stems=["crohn's", "c. diff"]),
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ANEMIC, vomited twice", {"anemia", "vomiting"}),
        ("uti,tb", {"uti", "tb"}),
        ("utilised 1 tbsp; critical; hyperemesis; leukanemia", set()),
        ("A-fib with v\ntach", {"afib", "vtach"}),
        ("a fibre diet for a fibroid; IV tachyphylaxis", set()),
        ("Nauseous", {"nausea", "sick"}),
        ("No nausea. Denies vomiting. Her mother was anemic.", set()),
        ("heart failure to thrive", {"heart_failure", "thrive"}),
        ("Übelkeit", {"sick"}),
        ("verübelt, n/vx, cx diff", set()),
        ("Crohn's, N/V.", {"crohn", "sick"}),
        ("Crohn\u2019s", {"crohn"}),
    ],
)
def test_store_matches_text_matches_expected_variables(tmp_path, text, expected):
    with connect_database(work_dir=tmp_path) as db:
        db.execute(
            "CREATE TABLE note AS SELECT 1 AS note_id, 0 AS person_index, DATE '2020-01-01' AS day, ? AS text", [text]
        )
        PhraseSearch.from_settings(AnnotatorSettings()).store_matches(db, "FROM note", VARIABLES)
        assert {
            list(VARIABLES)[row[0]] for row in db.execute("SELECT set_index FROM phrase_match").fetchall()
        } == expected


@pytest.mark.parametrize("template", ["left side{}x{}", "é" * 55 + "{}x{}"], ids=["phrase", "long word"])
def test_store_matches_many_long_terms_finds_the_match(tmp_path, template):
    variables = {f"v{i}": Variable(words=[template.format(i, j) for j in range(100)]) for i in range(30)}
    with connect_database(work_dir=tmp_path) as db:
        text = template.format(9, 99)
        db.execute(
            "CREATE TABLE note AS SELECT 1 AS note_id, 0 AS person_index, DATE '2020-01-01' AS day, ? AS text", [text]
        )
        PhraseSearch.from_settings(AnnotatorSettings()).store_matches(db, "FROM note", variables)
        assert db.execute("SELECT DISTINCT set_index FROM phrase_match").fetchall() == [(9,)]
