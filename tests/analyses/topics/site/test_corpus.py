from functools import reduce
from operator import or_

import numpy as np
import pytest
from scipy import sparse
from support.tiny_cdm import THRESHOLDS_STUDY, open_tiny_snapshot

from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.analyses.topics.site.corpus import (
    Corpus,
    build_corpus,
    build_term_rule,
    compute_domain_weights,
    compute_test_size,
    find_events,
    find_model_events,
    read_group_indices,
    read_phecodes,
)
from omop_topics.analyses.topics.site.site_counts import count_site
from omop_topics.site.analysis import SiteContext

CDM = {
    "person": """
        person_id | gender_concept_id | year_of_birth
        1         | 8532              | 1990
        2         | 8507              | 1940
        3         | 0                 | 1940
    """,
    "visit_occurrence": [
        {"visit_id": n, "person_id": n, "concept_id": 9202, "start_day": "2020-01-01", "end_day": "2020-01-01"}
        for n in (1, 2, 3)
    ],
    "condition_occurrence": """
        person_id | concept_id | day        | type_concept_id
        1         | 101        | 2020-01-01 | 32821
        1         | 102        | 2020-01-01 | 32821
        1         | 102        | 2020-01-02 | 32817
        2         | 200        | 2020-01-01 | 32821
    """,
    "drug_exposure": "person_id | concept_id | day\n2 | 301 | 2020-01-01",
    "note": "note_id | person_id | day\n1 | 3 | 2020-01-01",
    "note_nlp": "note_id | concept_id | term_exists\n1 | 200 | Y\n1 | 101 | N",
    "concept": "concept_id | name | concept_class_id\n300 | Aspirin | Ingredient",
    "concept_ancestor": "ancestor_id | descendant_id | levels\n100 | 101 | 1\n100 | 102 | 1\n300 | 301 | 1",
}


def count_person_terms(tmp_path, study=None, **values):
    """Return {term: count} by (group, person ID)."""
    settings = Settings(**values)
    requirements = reduce(or_, (build_term_rule(settings, domain).requirements for domain in settings.domains))
    with open_tiny_snapshot(tmp_path, requirements, study=study, **CDM) as snapshot:
        corpus = build_corpus(snapshot, find_model_events(snapshot, settings))
        group_indices = read_group_indices(snapshot, settings.groups)
    return {
        (settings.groups[index].name, int(person)): {
            term: count for term, count in zip(corpus.terms, row, strict=True) if count
        }
        for index, person, row in zip(group_indices, corpus.person_ids, corpus.counts.toarray(), strict=True)
        if index >= 0
    }


def test_build_corpus_multiple_domains_separates_note_terms_from_diagnoses(tmp_path):
    assert count_person_terms(tmp_path, THRESHOLDS_STUDY, domains=["conditions", "drugs", "notes"]) == {
        ("all", 1): {"101": 1, "102": 2},
        ("all", 2): {"200": 1, "300": 1},
        ("all", 3): {"note:200": 1},
    }


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"exclude_record_types": [32817]}, {"101": 1, "102": 1}),
        ({"record_types": [32817]}, {"102": 1}),
        ({"include": [100], "exclude": [101]}, {"102": 2}),
        ({"conditions": {"roll_up": [100]}}, {"100": 2}),
    ],
)
def test_build_corpus_filters_and_roll_up_select_terms(tmp_path, values, expected):
    assert count_person_terms(tmp_path, **values)["all", 1] == expected


def test_read_group_indices_sex_and_age_groups_are_disjoint(tmp_path):
    assert list(count_person_terms(tmp_path, by_sex=True, age_groups=[18, 65])) == [
        ("female age 18-64", 1),
        ("male age 65+", 2),
    ]


@pytest.mark.parametrize(
    ("per_person", "weighted"), [([8, 200, 0], [8, 8, 0]), ([0.1, 7, 200], [0.1, 5, 5]), ([0, 90], [0, 90])]
)
def test_compute_domain_weights_scales_to_smallest_domain_with_minimum(per_person, weighted):
    assert compute_domain_weights(np.array(per_person, float)) * per_person == pytest.approx(weighted)


def test_split_rows_depends_only_on_ids_and_seed():
    ids = np.arange(-500, 500) * 2**52

    def get_test_ids(order, seed):
        corpus = Corpus(ids[order], sparse.csr_array(np.ones((1000, 1))), ["1"], {})
        return set(corpus.person_ids[corpus.split_rows(seed, compute_test_size(1000, 20))[1]])

    assert len(get_test_ids(slice(None), 1)) == 100
    assert get_test_ids(slice(None), 1) == get_test_ids(slice(None, None, -1), 1) != get_test_ids(slice(None), 2)


def test_count_site_one_person_changed_changes_only_their_hash(tmp_path):
    settings = Settings(domains=["conditions", "measurements"], compare_codes=False)
    requirements = (
        build_term_rule(settings, "conditions").requirements | build_term_rule(settings, "measurements").requirements
    )

    def compute_hashes(name, concept_id, value):
        tables = CDM | {
            "condition_occurrence": CDM["condition_occurrence"].replace("200 ", f"{concept_id} "),
            "measurement": f"person_id | concept_id | day | value\n2 | 7 | 2020-01-01 | {value}",
        }
        with open_tiny_snapshot(tmp_path / name, requirements, **tables) as snapshot:
            context = SiteContext(snapshot.study, settings, snapshot.site, None, 1, snapshot, tmp_path, None)
            return np.array([item.hashes for item in count_site(context).groups[0].population.data])

    is_changed = compute_hashes("before", 200, 1.5) != compute_hashes("after", 100, 2.5)
    assert is_changed.sum(axis=0).tolist() == [0, 2, 0]


def test_find_events_without_concept_table_reads_codes_in_phecode_map(tmp_path):
    (tmp_path / "map.csv").write_text("vocabulary_id,code,phecode\nICD10CM,I10,401.1\n")
    settings = Settings(terms="source", phecode_map=tmp_path / "map.csv")
    rule = build_term_rule(settings, "conditions")
    conditions = "person_id | day | source_value\n1 | 2020-01-01 | I10\n1 | 2020-01-01 | J45"
    with open_tiny_snapshot(tmp_path, rule.requirements, condition_occurrence=conditions) as snapshot:
        assert find_events(snapshot, rule, read_phecodes(settings)).terms == ("ICD10CM:I10",)
