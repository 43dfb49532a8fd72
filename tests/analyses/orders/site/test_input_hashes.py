import pytest
from support.order_sites import open_tiny_context

from omop_topics.analyses.orders.site.admissions import read_admissions


def build_event(person_id, concept_id, time="09:10:00", **columns):
    timestamp_columns = {"day": "2020-03-01", "time": f"2020-03-01 {time}", "type_concept_id": 32817}
    return {"person_id": person_id, "visit_id": person_id, "concept_id": concept_id, **timestamp_columns, **columns}


def build_visit(person_id, visit_id, day):
    times = {"start_day": day, "start_time": f"{day} 08:0{person_id}:00", "end_day": day, "end_time": f"{day} 20:00:00"}
    return {"visit_id": visit_id, "person_id": person_id, "concept_id": 9201, **times}


def compute_hashes(directory, **extra_rows):
    tables = {
        "visit_occurrence": [build_visit(person_id, person_id, "2020-03-01") for person_id in (1, 2, 3)],
        "drug_exposure": [build_event(person_id, 150) for person_id in (1, 2, 3)],
        "measurement": [build_event(person_id, 250, value=5) for person_id in (1, 2, 3)],
        "condition_occurrence": [build_event(person_id, 450) for person_id in (1, 2, 3)],
    }
    tables = {name: rows + extra_rows.get(name, []) for name, rows in tables.items()}
    with open_tiny_context(directory, **tables) as context:
        return {
            (data.name, int(person_id)): value
            for data in read_admissions(context).hashes
            for person_id, value in zip(data.person_ids, data.hashes, strict=True)
        }


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return compute_hashes(tmp_path_factory.mktemp("baseline"))


@pytest.mark.parametrize(
    ("table", "row", "expected_kinds"),
    [
        ("drug_exposure", build_event(2, 100), ["drug"]),
        ("drug_exposure", build_event(2, 150), []),  # A duplicate
        ("condition_occurrence", build_event(2, 400), ["diagnosis"]),
        ("measurement", build_event(2, 250, value=9), ["result"]),
        ("measurement", build_event(2, 3027018, value=80), []),  # A routine order
        ("visit_occurrence", build_visit(2, 9, "2020-06-01"), ["discharge", "patient"]),
    ],
)
def test_hash_admissions_added_row_changes_only_its_person(tmp_path, baseline, table, row, expected_kinds):
    hashes = compute_hashes(tmp_path, **{table: [row]})
    assert {key for key in hashes if hashes[key] != baseline[key]} == {(f"orders.{kind}", 2) for kind in expected_kinds}
