"""Round 1 at a site: select k, fit the model, and measure its sensitivity to the sample and the seed.

The released model is fitted to all training rows of the group's sample. The other fits use fewer rows, and only their
statistics are released.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse

from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.analyses.topics.shared.tables import CANDIDATES, FIT, MODEL
from omop_topics.analyses.topics.site.group_sample import GroupSample
from omop_topics.exchange.tables import ExactValues
from omop_topics.lda.counts import Float64Array, IndexArray
from omop_topics.lda.matching import match_topics, mean_cosine
from omop_topics.lda.scoring import held_out_likelihood
from omop_topics.lda.training import FitResult
from omop_topics.site.execution.parallel_fit import FitJob, fit_models

SAMPLE_TOKEN_COUNT = 400_000
"""The approximate total count of a sample, unless that gives fewer than MIN_SAMPLE_SIZE people."""
MIN_SAMPLE_SIZE = 2000


class Score(NamedTuple):
    perplexity: float
    standard_error: float
    person_count: int


def score_model(test_counts: sparse.csr_array, topics: Float64Array, prior: Float64Array, seed: int) -> Score:
    """Return the perplexity on `test_counts` (people, terms), with a standard error clustered by person."""
    scores = held_out_likelihood(test_counts, topics, prior, seed=seed)
    residuals = scores.log_likelihood + np.log(scores.perplexity) * scores.tokens
    error = scores.perplexity * np.sqrt(np.square(residuals).sum()) / max(scores.tokens.sum(), 1)
    return Score(scores.perplexity, float(error), int(np.count_nonzero(scores.tokens)))


def choose_k(scores: Sequence[Score], mean_cosines: Sequence[float]) -> int:
    """Return the index of the lowest mean cosine among the candidates within one standard error of the best."""
    best = min(scores)
    limit = best.perplexity + best.standard_error
    return int(np.argmin(np.where([score.perplexity > limit for score in scores], np.inf, mean_cosines)))


def draw_bounded_sample(counts: sparse.csr_array, shuffled_rows: IndexArray) -> sparse.csr_array:
    """Return the rows of `counts` for the prefix of `shuffled_rows` that sums to about SAMPLE_TOKEN_COUNT."""
    totals = np.cumsum(counts.sum(axis=1)[shuffled_rows], dtype=np.float64)
    sample_size = max(int(np.searchsorted(totals, SAMPLE_TOKEN_COUNT, side="right")), MIN_SAMPLE_SIZE)
    return counts[np.sort(shuffled_rows[:sample_size])]


@dataclass(frozen=True, eq=False)
class LocalFit:
    aggregates: list[ExactValues]
    seed_matrices: list[Float64Array]
    """One matrix for each seed, all from the same sample. They stay at the site."""


def fit_group(group_sample: GroupSample, settings: Settings, seed: int) -> LocalFit:
    """Return the MODEL, CANDIDATES and FIT values of a group, and the matrix fitted with each seed."""
    group, corpus = group_sample.name, group_sample.frequent_corpus
    train_rows, test_rows = group_sample.train_rows, group_sample.test_rows
    train, test = corpus.counts[np.sort(train_rows)], corpus.counts[test_rows]
    halves = [draw_bounded_sample(corpus.counts, train_rows[half::2]) for half in range(2)]
    # If the first half reaches the limit of a sample, one fit serves as both a candidate and a half.
    reuses_half = halves[0].shape[0] < len(train_rows[::2])
    sample = halves[0] if reuses_half else draw_bounded_sample(corpus.counts, train_rows)

    def score_models(models: Sequence[FitResult]) -> list[Score]:
        return [score_model(test, model.components_, model.doc_topic_prior_, seed) for model in models]

    candidates = fit_models([FitJob(sample, k, seed) for k in settings.k], "Fitting topics")
    scores, cosines = score_models(candidates), [mean_cosine(model.components_) for model in candidates]
    chosen_index = choose_k(scores, cosines)
    k, candidate = settings.k[chosen_index], candidates[chosen_index]
    jobs = {("train", 0): FitJob(train, k, seed)} if sample.shape != train.shape else {}
    jobs |= {("seed", offset): FitJob(sample, k, seed + offset) for offset in range(1, settings.seeds)}
    jobs |= {("half", half): FitJob(halves[half], k, seed + half) for half in range(reuses_half, 2)}
    fits = dict(zip(jobs, fit_models(list(jobs.values()), "Fitting all training data, halves and seeds"), strict=True))
    model, first_half, second_half = (
        fits.get(("train", 0), candidate),
        fits.get(("half", 0), candidate),
        fits["half", 1],
    )
    seed_models = [candidate, *(fits["seed", offset] for offset in range(1, settings.seeds))]
    seed_cosines = [match_topics(a.components_, b.components_).mean_cosine for a, b in combinations(seed_models, 2)]
    bags = group_sample.extend_bags(train, corpus.terms)
    aggregates = [
        MODEL.create_values(bags=bags, topics=model.components_, terms=corpus.terms, group=group),
        CANDIDATES.create_values(
            people=scores[0].person_count,
            group=group,
            k=settings.k,
            perplexity=[score.perplexity for score in scores],
            perplexity_se=[score.standard_error for score in scores],
            mean_cosine=cosines,
        ),
        FIT.create_values(
            people=min(scores[0].person_count, len(train_rows) // 2),
            group=group,
            k=k,
            halves_cosine=match_topics(first_half.components_, second_half.components_).mean_cosine,
            seeds_cosine=np.mean(seed_cosines) if seed_cosines else np.nan,
            perplexity_sd=compute_sample_sd([score.perplexity for score in score_models(seed_models)]),
        ),
    ]
    return LocalFit(aggregates, [seed_model.components_ for seed_model in seed_models])


def compute_sample_sd(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else float("nan")
