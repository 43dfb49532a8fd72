"""Synthetic released tables of the topics analysis. Each bin contains exactly one value."""

import pyarrow as pa

from omop_topics.analyses.topics.coordinator import analysis
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.coordinator.analysis import CoordinatorContext
from omop_topics.exchange.archive import Archive
from omop_topics.exchange.manifest import Manifest
from omop_topics.exchange.policy import DisclosurePolicy
from omop_topics.study.settings import StudySettings


def _build_rows(table, records):
    return pa.Table.from_pylist([{"group": "all", "status": "released", **row} for row in records], table.schema)


def _build_archive(rows_by_table):
    manifest = Manifest.model_construct(rule=DisclosurePolicy(min_cell_count=11))
    return Archive("", manifest, "", {table.name: (table, rows) for table, rows in rows_by_table.items()})


def _build_person_bin(count):
    return {"people_low": count, "people_high": count}


def _build_model_rows(topics):
    """Return MODEL rows for `topics`, a list with one {term: count} per topic."""
    totals = {term: sum(topic.get(term, 0) for topic in topics) for topic in topics for term in topic}
    cells = [(topic_index, *cell) for topic_index, topic in enumerate([totals, *topics], -1) for cell in topic.items()]
    return _build_rows(
        tables.MODEL,
        [
            {"topic": topic_number, "term": term, "count_low": count, "count_high": count}
            for topic_number, term, count in cells
        ],
    )


def build_first_result(topics, person_count=1000):
    term_counts = {term: sum(topic.get(term, 0) for topic in topics) for topic in topics for term in topic}
    term_records = [
        {"level": "standard", "term": term, "name": f"Name {term}", **_build_person_bin(count)}
        for term, count in term_counts.items()
    ]
    return _build_archive(
        {
            tables.GROUP_SIZE: _build_rows(tables.GROUP_SIZE, [_build_person_bin(person_count)]),
            tables.MODEL: _build_model_rows(topics),
            tables.TERM_PEOPLE: _build_rows(tables.TERM_PEOPLE, term_records),
            tables.FIT: _build_rows(tables.FIT, [{"k": len(topics), "halves_cosine": 0.9}]),
        }
    )


def build_later_result(assigned=None, overlap=(), perplexity=None, refined=(), person_count=1000):
    """Return a result of round 2 or later.

    `assigned` and `perplexity` are keyed by model. `overlap` is a list of (model, own topic, topic, person count).
    """
    counts = [
        {"model": model, "topic": topic, **_build_person_bin(count)}
        for model, sizes in (assigned or {}).items()
        for topic, count in enumerate(sizes)
    ]
    overlap_records = [
        {"model": model, "own_topic": own_topic, "topic": topic, **_build_person_bin(overlap_count)}
        for model, own_topic, topic, overlap_count in overlap
    ]
    scores = [
        {"model": model, "perplexity": value, "perplexity_se": 1.0, "terms_per_person": 5.0}
        for model, value in (perplexity or {}).items()
    ]
    return _build_archive(
        {
            tables.SAMPLE_SIZE: _build_rows(tables.SAMPLE_SIZE, [_build_person_bin(person_count)]),
            tables.ASSIGNED: _build_rows(tables.ASSIGNED, counts),
            tables.OVERLAP: _build_rows(tables.OVERLAP, overlap_records),
            tables.PERPLEXITY: _build_rows(tables.PERPLEXITY, scores),
            tables.MODEL: _build_model_rows(refined),
        }
    )


def build_context(directory, *rounds, late=None):
    """Return the context after `rounds`, each a {site: result}. `late` joins round 1 after the first request."""
    settings, results, requests = Settings(refinements=max(len(rounds) - 2, 0), compare_codes=False), {}, {}
    study = StudySettings(name="synthetic", privacy={"mechanism": "thresholds"})
    context = CoordinatorContext(study, settings, directory, results, requests)
    for round_number, site_results in enumerate(rounds, 1):
        if round_number > 1:
            requests[round_number] = _build_archive(analysis.build_request(context))
        results[round_number] = dict(sorted(site_results.items()))
    results[1] = dict(sorted({**results[1], **(late or {})}.items()))
    return context
