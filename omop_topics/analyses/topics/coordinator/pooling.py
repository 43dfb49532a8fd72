"""Network-wide results: topic families, and each model's perplexity pooled over sites."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from omop_topics.analyses.topics.coordinator.group_aggregates import MOSTLY_NOISE, GroupAggregates, Record
from omop_topics.analyses.topics.coordinator.null_similarity import compute_null_cosines
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.names import (
    TOP_TERM_COUNT,
    compute_relevance,
    find_top_term_indices,
    get_top_indices,
)
from omop_topics.common.settings_types import NETWORK
from omop_topics.coordinator.topic_families import (
    EQUIVALENT_COSINE,
    FamilyKind,
    RateBounds,
    classify_family,
    compute_rate_bounds,
    compute_term_scales,
    find_families,
    is_local_topic,
    scale_topics,
)
from omop_topics.exchange.tables import RELEASED
from omop_topics.lda.counts import Float64Array
from omop_topics.privacy.intervals import Z_95


class Family(NamedTuple):
    name: str
    kind: FamilyKind
    members: list[tuple[str, int]]
    """Each member's site, and its row in that site's model."""


def _compute_term_bounds(aggregates: GroupAggregates) -> RateBounds:
    """Return the bounds on the rates of the models' terms, with rows in the order of `group_sizes`."""
    level = aggregates.context.settings.terms
    terms, person_counts = aggregates.term_person_counts[level]
    noise_sds = aggregates.term_noise_sds[level] if aggregates.is_private else np.zeros_like(person_counts)
    # A term that no site released gets the appended column of NaN.
    padding = (0, 0), (0, 1)
    bounds = compute_rate_bounds(
        np.pad(person_counts, padding, constant_values=np.nan),
        np.pad(noise_sds, padding),
        np.array(list(aggregates.group_sizes.values())),
    )
    term_indices = {term: index for index, term in enumerate(terms)}
    columns = [term_indices.get(term, len(terms)) for term in aggregates.models.terms]
    return RateBounds(*(rates[:, columns] for rates in bounds))


def _is_local_family(aggregates: GroupAggregates, members: list[tuple[str, int]], bounds: RateBounds) -> bool:
    site, *other_sites = {site for site, _ in members}
    if other_sites or site not in aggregates.group_sizes:
        return False
    model = aggregates.models[site]
    counts = model.counts[[row for _, row in members]].sum(axis=0)
    relevance = compute_relevance(counts, np.maximum(model.totals / model.totals.sum(), 1e-12))
    columns = get_top_indices(relevance, TOP_TERM_COUNT)
    return is_local_topic(
        relevance[columns],
        np.minimum(aggregates.get_clear_counts(site, counts)[columns] / model.totals[columns], 1),
        RateBounds(*(rates[:, columns] for rates in bounds)),
        list(aggregates.group_sizes).index(site),
    )


def build_topic_families(aggregates: GroupAggregates) -> list[Family]:
    """Return the topic families, each uniquely named after an equivalent network topic or else its largest member."""
    models = aggregates.models
    topics = [(site, row) for site in models.sites for row in range(len(models[site].topics))]
    if not topics:
        return []
    counts = [models[site].counts for site in models.sites]
    norms = np.concatenate([np.sqrt(matrix.multiply(matrix).sum(axis=1)) / matrix.sum() for matrix in counts])
    site_indices = np.repeat(np.arange(len(counts)), [matrix.shape[0] for matrix in counts])
    site_cosines, network_cosines = np.hsplit(aggregates.all_cosines[: len(topics)], [len(topics)])
    bounds = _compute_term_bounds(aggregates)
    families: dict[str, Family] = {}
    term_scales = compute_term_scales(counts)
    null_cosines = compute_null_cosines(models, aggregates.cell_noise_sds, term_scales)
    top_terms = {
        (name, row): terms.tolist()
        for name, model in models.items()
        for row, terms in enumerate(find_top_term_indices(model))
    }
    leading_terms = np.array([top_terms[topic][0] for topic in topics])
    for members in find_families(scale_topics(counts, term_scales), site_indices, null_cosines, leading_terms):
        member_topics, member_norms = [topics[index] for index in members], norms[members]
        cosines = (
            member_norms
            @ network_cosines[members]
            / np.sqrt(member_norms @ site_cosines[np.ix_(members, members)] @ member_norms)
        )
        candidates = [member_topics[index] for index in np.argsort(-member_norms, kind="stable")]
        if cosines.max(initial=0) >= EQUIVALENT_COSINE:
            network_topic = NETWORK, int(cosines.argmax())
            # Frequent terms alone can reach that cosine, so the leading term must also be in a member's name.
            if any(top_terms[network_topic][0] in top_terms[topic][:2] for topic in member_topics):
                candidates.insert(0, network_topic)
        names = [aggregates.names[aggregates.group, model, models[model].topics[row]] for model, row in candidates]
        name = next((name for name in names if name not in families), f"{names[0]} (family {len(families) + 1})")
        is_local = _is_local_family(aggregates, member_topics, bounds)
        kind = classify_family([site for site, _ in member_topics], is_local=is_local)
        families[name] = Family(name, kind, member_topics)
    return list(families.values())


def _add_interval(record: Record) -> Record:
    factor = np.exp(Z_95 * record["perplexity_se"] / record["perplexity"])
    limits = {"perplexity_ci_low": record["perplexity"] / factor, "perplexity_ci_high": record["perplexity"] * factor}
    return {**record, **limits}


def convert_noisy_score(row: Record) -> Record:
    """Return a NOISY_PERPLEXITY row with a `status` and a standard error that includes noise and sampling error."""
    sampling_error = row["perplexity"] * np.sqrt(row["squared_error"]) / row["weight"]
    error = float(np.hypot(row["perplexity_noise_sd"], sampling_error))
    return _add_interval({**row, "perplexity_se": error, "status": RELEASED if np.isfinite(error) else MOSTLY_NOISE})


def pool_perplexities(aggregates: GroupAggregates) -> list[Record]:
    """Return each model's held-out perplexity at each site, and pooled over the sites that scored every model."""
    scores: dict[tuple[str, int], dict[str, Record]] = defaultdict(dict)
    for round_number in range(2, aggregates.context.next_round):
        for row in aggregates.get_records(tables.PERPLEXITY, round_number):
            scores[row["model"], round_number][row["site"]] = convert_noisy_score(row) if aggregates.is_private else row
    records = []
    pooled_sites = [
        site
        for site in aggregates.group_sizes
        if all(site in by_site and by_site[site]["perplexity"] >= 1 for by_site in scores.values())
    ]
    for (model, round_number), by_site in sorted(scores.items()):
        keys = {"model_site": model, "refinements": round_number - 2}
        records += [{**row, **keys, "sites": 1} for row in by_site.values()]
        if pooled_sites:
            statistics = _pool_scores(aggregates, [by_site[site] for site in pooled_sites])
            records.append({"site": NETWORK, **keys, **statistics, "sites": len(pooled_sites), "status": RELEASED})
    return records


def _pool_scores(aggregates: GroupAggregates, rows: list[Record]) -> Record:
    """Return the weighted geometric mean of one model's perplexities in `rows`, with its errors."""

    def get_column(name: str) -> Float64Array:
        return np.array([row[name] for row in rows])

    if aggregates.is_private:
        weights = get_column("weight")
    else:
        # terms_per_person is released with one decimal, so 0.0 represents a value below 0.05.
        weights = np.maximum(get_column("terms_per_person"), 0.05) * [
            aggregates.group_sizes[row["site"]] for row in rows
        ]
    weights /= weights.sum()
    perplexities = get_column("perplexity")
    overall = float(np.exp((weights * np.log(perplexities)).sum()))
    errors: Record = {
        name: overall * float(np.sqrt(np.square(weights * get_column(name) / perplexities).sum()))
        for name in ("perplexity_se", "perplexity_noise_sd")
        if name in rows[0]
    }
    return _add_interval({"perplexity": overall, **errors})
