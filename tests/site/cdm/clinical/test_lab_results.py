from datetime import date, timedelta
from itertools import pairwise

import numpy as np
from support.tiny_cdm import open_tiny_snapshot

from omop_topics.site.cdm.clinical.lab_results import (
    compute_daily_means,
    get_lab_requirements,
)
from omop_topics.vocabulary.concept_set import ConceptSet

CREATININE = ConceptSet(include=[1, 2])


def list_means(means):
    return [
        (person_index, means.day[row], means.value[row])
        for person_index, (start, stop) in enumerate(pairwise(means.offsets))
        for row in range(start, stop)
    ]


def test_compute_daily_means_mixed_rows_uses_exact_values_of_modal_unit(tmp_path):
    measurement = """
        person_id | concept_id | day        | value   | unit_concept_id | unit_source_value | operator_concept_id | value_source_value
        1         | 1          | 1970-01-02 | 1       | 8840            |                   |         |
        1         | 1          | 1970-01-02 | 1       | 8840            |                   |         |
        1         | 2          | 1970-01-02 | 2       | 0               | MG/DL             | 4172703 |
        1         | 1          | 1970-01-03 | 3       |                 | mg/dL             |         | 3.0
        1         | 1          | 1970-01-03 | 90      | 8749            | mg/dL             |         |
        1         | 1          | 1970-01-04 | 0.1     | 8840            |                   | 4171756 |
        1         | 1          | 1970-01-05 | 0.1     | 8840            |                   |         | <0.1
        1         | 1          | 1970-01-06 |         | 8840            |                   |         |
        1         | 1          | 1970-01-07 | 9999999 | 8840            |                   |         |
        1         | 1          | 9999-12-31 | 5       | 8840            |                   |         |
        1         | 3          | 1970-01-08 | 5       | 8840            |                   |         |
        2         | 1          | 1970-01-02 | 80      | 8749            |                   |         |
        2         | 1          | 1970-01-03 | 1       | 0               |                   |         |
    """  # noqa: E501
    with open_tiny_snapshot(tmp_path, get_lab_requirements([CREATININE]), measurement=measurement) as snapshot:
        variables = [CREATININE, ConceptSet(include=404), ConceptSet(include=[1, 2], exclude=[1])]
        assert [list_means(means) for means in compute_daily_means(snapshot, variables)] == [
            [(0, 1, 1.5), (0, 2, 3), (1, 1, 80)],
            [],
            [(0, 1, 2)],
        ]


def test_compute_daily_means_long_shuffled_series_match_sql(tmp_path):
    rng = np.random.default_rng(0)
    measurement = [
        {"person_id": 1 + person, "concept_id": 1, "day": date(1969, 12, 1) + timedelta(day), "value": value}
        | {"unit_concept_id": (8749, 8840)[(unit > 0) ^ person]}
        for person, day, value, unit in rng.integers(0, [2, 60, 4, 5], (600, 4)).tolist()
    ]
    with open_tiny_snapshot(tmp_path, get_lab_requirements([CREATININE]), measurement=measurement) as snapshot:
        expected = snapshot.db.execute("""
            SELECT person_id - 1, day - DATE '1970-01-01', avg(DISTINCT value) FROM measurement
            WHERE unit_concept_id = if(person_id = 1, 8840, 8749) GROUP BY ALL ORDER BY ALL""").fetchall()
        assert list_means(compute_daily_means(snapshot, [CREATININE])[0]) == expected
