"""The training schedule: the patients and sweep count of each stage, and the averaging of samples."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse

from omop_topics.lda.anchors import initialize_topics
from omop_topics.lda.chain import Chain
from omop_topics.lda.counts import (
    Float32Array,
    Float64Array,
    IndexArray,
    Matrix,
    sample_rows,
    validate_counts,
    validate_topics,
)
from omop_topics.lda.overclustering import cluster_topics, get_initial_topic_count
from omop_topics.lda.parallel import get_thread_count
from omop_topics.lda.simd import MAX_TOPICS, get_padded_width
from omop_topics.lda.tokens import Tokens, build_tokens

MAX_INITIALIZATION_ENTRIES = 1_000_000
INITIALIZATION_ENTRIES_PER_TOPIC = 8_000
FIRST_STAGE_TOKENS = (170_000, 480_000)  # An eighth of the corpus, within this range, so that rare topics form.
FULL_FIT_SWEEPS = 10  # A smaller `max_sweeps` requests a fast fit, and is too few to separate surplus topics.
MOMENTUM = 0.6  # Above 1, the sampler is unstable.
# A large topic prior lets tokens move between topics freely, so that small topics can form.
WARM_UP_SWEEPS, WARM_UP_PRIOR_FACTOR = 6, 3
DRAWS_PER_STAGE = 5_000_000  # A stage with fewer tokens runs more sweeps, within the following ranges.
FIRST_STAGE_SWEEPS, SURPLUS_STAGE_SWEEPS, LATER_STAGE_SWEEPS = (18, 18), (9, 12), (4, 12)
MAX_STAGE_SWEEPS = 100
MAX_FIRST_SAMPLE_SWEEPS = 30  # More would dissolve topics that are too rare for the first sample.
MIN_SURPLUS_PRIOR_RATIO = 0.5  # Keeps surplus topics large enough to become true topics that are still missing.
# If the data has fewer topics than the model, the others take many sweeps to empty. Small corpora can afford them.
POST_MERGE_DRAWS, POST_MERGE_SWEEPS = 10_000_000, (3, 90)
CONVERGENCE_INTERVAL = 6  # In sweeps.
CONVERGENCE_TOLERANCE = 0.012  # The relative decrease in topics per patient between intervals.
PRIOR_INTERVAL = 2  # In sweeps. The term prior is updated half as often.
FINAL_PRIOR_UPDATES = 8
REFINEMENT_DRAWS_PER_STAGE, REFINEMENT_STAGE_SWEEPS = 8_000_000, (6, 20)
# The weight of the initial topics relative to the patients' tokens, per refinement stage. The first stage nearly
# fixes the topics while the priors converge. The others stop a topic that is absent from the data from drifting.
PSEUDOCOUNT_WEIGHTS = (10, 0.01, 0.01, 0.01)


class FitResult(NamedTuple):
    """The fitted attributes of `TopicModel`."""

    components_: Float64Array  # Shape (topics, terms), including the term prior.
    doc_topic_prior_: Float64Array
    topic_word_prior_: Float64Array
    n_iter_: int

    @property
    def n_components(self) -> int:
        return len(self.components_)


def fit_model(
    X: Matrix,
    topic_count: int,
    *,
    doc_topic_prior: float | None = None,
    topic_word_prior: float | None = None,
    max_iter: int | None = None,
    random_state: int | np.random.RandomState | None = 0,
    n_jobs: int | None = -1,
    start: Matrix | None = None,
    progress: Callable[[float], object] | None = None,
) -> FitResult:
    """Return the result of `TopicModel.fit`, which documents the parameters, without importing scikit-learn."""
    if not 1 <= topic_count <= MAX_TOPICS:
        raise ValueError(f"topic_count must be from 1 to {MAX_TOPICS}; got {topic_count}.")
    matrix = validate_counts(X)
    trainer = Trainer(
        topic_count,
        doc_topic_prior,
        topic_word_prior,
        max_iter,
        np.random.default_rng(random_state),
        get_thread_count(n_jobs),
        progress or (lambda fraction: None),
    )
    if start is None:
        return trainer.fit_topics(matrix)
    initial_counts = validate_topics(start)
    if initial_counts.shape != (topic_count, matrix.shape[1]):
        raise ValueError(f"start must have {topic_count} topics and {matrix.shape[1]} terms.")
    return trainer.refine_topics(matrix, initial_counts.toarray())


@dataclass
class Trainer:
    topic_count: int
    topic_prior: float | None
    term_prior: float | None
    max_sweeps: int | None  # Per stage.
    rng: np.random.Generator
    thread_count: int
    report_progress: Callable[[float], object]
    sweep_count: int = 0
    pair_counts: list[float] = field(default_factory=list)  # The results of `Chain.update_topic_prior`.

    def fit_topics(self, matrix: sparse.csr_array) -> FitResult:
        """Fit on a sample of `matrix` that doubles until it includes every row, then average further sweeps."""
        budget_fraction = self._limit_sweeps(FULL_FIT_SWEEPS) / FULL_FIT_SWEEPS
        initial_topic_count = get_initial_topic_count(self.topic_count) if budget_fraction == 1 else self.topic_count
        entry_count = min(
            MAX_INITIALIZATION_ENTRIES,
            max(INITIALIZATION_ENTRIES_PER_TOPIC * max(initial_topic_count, 32), matrix.nnz // 4),
        )
        sample = sample_rows(matrix, int(entry_count * budget_fraction))
        initial_counts = initialize_topics(sample, initial_topic_count, self.rng, self.thread_count)
        chain, sampling_fraction = self._create_chain(matrix, initial_counts)
        first_token_count = int(np.clip(len(chain.tokens.terms) // 8, *FIRST_STAGE_TOKENS))
        stages = _plan_stages(chain.tokens, max(first_token_count, matrix.shape[1] * self.topic_count))
        token_counts = np.maximum(chain.tokens.block_offsets[stages], 1)
        merge_stage = 2 if len(stages) > 3 else min(1, len(stages) - 1)
        sweep_ranges = [FIRST_STAGE_SWEEPS, *[SURPLUS_STAGE_SWEEPS] * merge_stage, *[LATER_STAGE_SWEEPS] * len(stages)]
        min_sweeps = [
            self._limit_sweeps(np.clip(DRAWS_PER_STAGE // token_count, *sweep_range))
            for token_count, sweep_range in zip(token_counts, sweep_ranges, strict=False)
        ]
        averaged_sweeps = self._limit_sweeps(_get_averaged_sweep_count(token_counts[-1], chain.counts.size))
        draw_counts = [0, *(min_sweeps * token_counts), averaged_sweeps * token_counts[-1]]
        progress = np.cumsum(draw_counts) / sum(draw_counts)
        if budget_fraction == 1:
            self._warm_up_chain(chain, stages[0])
        for stage, block_count in enumerate(stages):
            chain.activate_blocks(block_count)
            max_sweeps = self.max_sweeps or MAX_STAGE_SWEEPS
            if stage == 0 and len(stages) > 1:
                max_sweeps = min(max_sweeps, MAX_FIRST_SAMPLE_SWEEPS)
            counts = self._run_stage(chain, min_sweeps[stage], max_sweeps, progress[stage], progress[stage + 1])
            if stage == merge_stage and chain.n_topics > self.topic_count:
                chain.merge_topics(cluster_topics(counts.T, self.topic_count))
        affordable_sweeps = POST_MERGE_DRAWS / token_counts[-1] / max(1, self.topic_count / 32)
        if budget_fraction == 1 and (merge_stage == len(stages) - 1 or affordable_sweeps > POST_MERGE_SWEEPS[0]):
            sweep_count = self._limit_sweeps(np.clip(affordable_sweeps, *POST_MERGE_SWEEPS))
            self._average_sweeps(chain, sweep_count, progress[-2], progress[-2])
        prior_interval = max(PRIOR_INTERVAL, averaged_sweeps // FINAL_PRIOR_UPDATES)
        counts = self._average_sweeps(chain, averaged_sweeps, progress[-2], 1, prior_interval)
        size_order = np.argsort(-counts.sum(axis=0), kind="stable")
        return self._build_result(chain, counts / sampling_fraction, size_order)

    def refine_topics(self, matrix: sparse.csr_array, initial_counts: Float64Array) -> FitResult:
        """Adapt `initial_counts`, shape (topics, terms), to `matrix` in a few sweeps, preserving the topic order."""
        chain, sampling_fraction = self._create_chain(matrix, initial_counts.T.astype(np.float32))
        token_count = len(chain.assignments)
        scaled_counts = chain.pad_topics(initial_counts.T * (token_count / (initial_counts.sum() or 1)))
        chain.activate_blocks(len(chain.tokens.lengths))
        draws_per_sweep = max(1, token_count) * max(1, self.topic_count / 64)
        sweep_count = self._limit_sweeps(
            np.clip(REFINEMENT_DRAWS_PER_STAGE / draws_per_sweep, *REFINEMENT_STAGE_SWEEPS)
        )
        stage_count = len(PSEUDOCOUNT_WEIGHTS)
        for stage, weight in enumerate(PSEUDOCOUNT_WEIGHTS):
            chain.pseudocounts = scaled_counts * np.float32(weight)
            counts = self._average_sweeps(chain, sweep_count, stage / stage_count, (stage + 1) / stage_count)
        return self._build_result(chain, counts / sampling_fraction, np.arange(self.topic_count))

    def _limit_sweeps(self, sweep_count: float) -> int:
        return int(min(sweep_count, self.max_sweeps or sweep_count))

    def _create_chain(self, matrix: sparse.csr_array, initial_counts: Float32Array) -> tuple[Chain, float]:
        """Return the chain and the fraction of the tokens of `matrix` that it samples."""
        # A block's patient-topic costs should fit in the L1 cache.
        block_size = int(np.clip(16_384 // get_padded_width(initial_counts.shape[1]), 8, 128))
        tokens, sampling_fraction = build_tokens(matrix, block_size, self.rng)
        chain = Chain(tokens, initial_counts, self.topic_prior, self.term_prior, self.rng, self.thread_count)
        return chain, sampling_fraction

    def _warm_up_chain(self, chain: Chain, block_count: int) -> None:
        topic_prior = chain.topic_prior
        chain.topic_prior = topic_prior * WARM_UP_PRIOR_FACTOR
        chain.activate_blocks(block_count)
        for _ in range(WARM_UP_SWEEPS):
            chain.run_sweep(MOMENTUM)
            self.report_progress(0.0)
        self.sweep_count += WARM_UP_SWEEPS
        if self.topic_prior is not None:
            chain.topic_prior = topic_prior

    def _run_stage(
        self, chain: Chain, min_sweeps: int, max_sweeps: int, start_progress: float, end_progress: float
    ) -> Float32Array:
        """Sweep until patients' topics stop getting sparser. Return the last mean counts, shape (terms, topics)."""
        completed_sweeps = 0
        sweep_count = min_sweeps % CONVERGENCE_INTERVAL or CONVERGENCE_INTERVAL
        while sweep_count > 0:
            fractions = np.minimum(1, np.array([completed_sweeps, completed_sweeps + sweep_count]) / min_sweeps)
            progress_range = start_progress + (end_progress - start_progress) * fractions
            counts = self._average_sweeps(chain, sweep_count, *progress_range)
            completed_sweeps += sweep_count
            if completed_sweeps >= min_sweeps and (completed_sweeps < CONVERGENCE_INTERVAL or self._has_converged()):
                break
            sweep_count = min(CONVERGENCE_INTERVAL, max_sweeps - completed_sweeps)
        return counts

    def _has_converged(self) -> bool:
        length = CONVERGENCE_INTERVAL // PRIOR_INTERVAL
        earlier, later = sum(self.pair_counts[-2 * length : -length]), sum(self.pair_counts[-length:])
        return later >= (1 - CONVERGENCE_TOLERANCE) * earlier

    def _average_sweeps(
        self,
        chain: Chain,
        sweep_count: int,
        start_progress: float,
        end_progress: float,
        prior_interval: int = PRIOR_INTERVAL,
    ) -> Float32Array:
        """Run `sweep_count` sweeps, and return their mean counts, shape (terms, topics)."""
        total = np.zeros_like(chain.counts)  # At most 15 sweeps of `MAX_TOKENS` tokens, which int32 holds.
        for sweep in range(1, sweep_count + 1):
            chain.run_sweep(MOMENTUM)
            total += chain.counts
            self.sweep_count += 1
            if self.sweep_count % prior_interval == 0:
                min_ratio = MIN_SURPLUS_PRIOR_RATIO if chain.n_topics > self.topic_count else 0
                self.pair_counts.append(chain.update_topic_prior(min_ratio))
            if self.sweep_count % (2 * prior_interval) == 0:
                chain.update_term_prior()
            self.report_progress(float(start_progress + (end_progress - start_progress) * sweep / sweep_count))
        return total[:, : chain.n_topics].astype(np.float32) / np.float32(sweep_count)

    def _build_result(self, chain: Chain, counts: Float32Array, topic_order: IndexArray) -> FitResult:
        smoothed_counts = counts.T[topic_order] + chain.term_prior
        return FitResult(smoothed_counts, chain.topic_prior[topic_order], chain.term_prior, self.sweep_count)


def _plan_stages(tokens: Tokens, min_token_count: int) -> list[int]:
    """Return each stage's block count, which doubles from at least `min_token_count` tokens up to all blocks."""
    doubling_count = int(np.log2(max(1, len(tokens.terms) / min_token_count)))
    return [max(1, len(tokens.lengths) >> shift) for shift in range(doubling_count, -1, -1)]


def _get_averaged_sweep_count(token_count: int, cell_count: int) -> float:
    """Return how many sweeps to average. Few tokens, in total or per topic-term cell, make one sweep's counts noisy."""
    by_total, by_cell = 45 * (100_000 / token_count) ** 0.45, min(15, 20 * (cell_count / token_count) ** 0.5)
    return float(np.clip(max(by_total, by_cell), 4, 45))
