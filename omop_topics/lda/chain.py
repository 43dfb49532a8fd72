"""The state of a Gibbs sampler: each token's topic assignment, the topic-term counts, and both priors."""

import numpy as np
from numpy.typing import NDArray

from omop_topics.lda.costs import get_cost_table
from omop_topics.lda.counts import Float32Array, Float64Array, IndexArray
from omop_topics.lda.parallel import run_blocks
from omop_topics.lda.prior_estimation import estimate_term_prior, estimate_topic_prior
from omop_topics.lda.priors import DEFAULT_TERM_PRIOR, get_default_prior
from omop_topics.lda.simd import allocate_aligned, get_padded_width
from omop_topics.lda.sweep import SweepParameters, allocate_buffers, build_noise_table, compute_term_costs, sweep_blocks
from omop_topics.lda.tokens import Tokens

BURN_IN_SWEEPS = 2
TERM_GROUPING_TOKENS = 2_000_000
MIN_TOKENS_PER_THREAD = 20_000
PRIOR_SAMPLE_TOKENS = 50_000


class Chain:
    """Samples the first `active_block_count` blocks of patients. Topic-term counts change only between sweeps.

    Each block has its own random stream and counts are integers, so `thread_count` does not affect the result.
    A prior that is a number stays fixed; one that is None is learned.
    """

    counts: NDArray[np.int32]  # Of the active tokens, shape (terms, padded topics).

    def __init__(
        self,
        tokens: Tokens,
        initial_counts: Float32Array,
        topic_prior: float | None,
        term_prior: float | None,
        rng: np.random.Generator,
        thread_count: int,
    ) -> None:
        self.tokens, self.rng, self.thread_count = tokens, rng, thread_count
        self.fixed_topic_prior, self.fixed_term_prior = topic_prior, term_prior
        self.n_terms, n_topics = initial_counts.shape
        self.active_block_count = 0
        self.pseudocounts: Float32Array | None = None  # Added to `counts` in every sweep.
        self.assignments = np.zeros(len(tokens.terms), np.uint16)
        self.topic_prior: Float64Array = np.full(n_topics, topic_prior or get_default_prior(n_topics))
        self.term_prior: Float64Array = np.full(self.n_terms, term_prior or DEFAULT_TERM_PRIOR)
        # Terms of similar frequency share one prior value.
        term_frequencies = np.bincount(tokens.terms[:TERM_GROUPING_TOKENS], minlength=self.n_terms)
        self.term_groups = np.log2(term_frequencies + 1).astype(np.int64)
        self.noise = build_noise_table(tokens.lengths.shape[1], get_padded_width(n_topics), rng)
        self._initial_counts = initial_counts
        self._allocate_matrices()

    @property
    def n_topics(self) -> int:
        return len(self.topic_prior)

    def activate_blocks(self, block_count: int) -> None:
        """Extend sampling to the first `block_count` blocks. New tokens burn in under the earlier tokens' topics."""
        if block_count > self.active_block_count:
            pseudocounts = self.pseudocounts if self.active_block_count else self.pad_topics(self._initial_counts)
            parameters = self._build_sweep_parameters(pseudocounts, own_count=0.0)
            earlier_counts = self.counts.copy()
            for sweep in range(BURN_IN_SWEEPS):
                self.counts[:] = earlier_counts
                self._sample_blocks(self.active_block_count, block_count, parameters, is_unassigned=sweep == 0)
            self.active_block_count = block_count

    def run_sweep(self, momentum: float = 0.0) -> None:
        """Resample every active token, under `counts` extrapolated by `momentum` times its change in the last sweep."""
        parameters = self._build_sweep_parameters(self.pseudocounts, 1.0, momentum)
        self.counts.fill(0)
        self._sample_blocks(0, self.active_block_count, parameters)

    def update_topic_prior(self, min_ratio: float) -> float:
        """Update the prior, to at least `min_ratio` times its mean. Return a sample's (patient, topic) pair count."""
        block_count = min(self.active_block_count, int(self.tokens.block_offsets.searchsorted(PRIOR_SAMPLE_TOKENS)))
        estimate, pair_count = estimate_topic_prior(self.tokens, self.assignments, block_count, self.topic_prior)
        if self.fixed_topic_prior is None:
            self.topic_prior = np.maximum(estimate, min_ratio * estimate.mean())
        return pair_count

    def update_term_prior(self) -> None:
        if self.fixed_term_prior is None:
            self.term_prior = estimate_term_prior(self.counts, self.n_topics, self.term_prior, self.term_groups)

    def merge_topics(self, destinations: IndexArray) -> None:
        """Reassign every token of topic i to topic `destinations[i]`."""
        self.assignments = destinations.astype(np.uint16)[self.assignments]
        merged_counts = np.zeros((destinations.max() + 1, self.n_terms), np.int32)
        np.add.at(merged_counts, destinations, self.counts.T[: self.n_topics])
        if self.fixed_topic_prior:
            self.topic_prior = np.full(len(merged_counts), self.fixed_topic_prior)
        else:
            self.topic_prior = np.bincount(destinations, self.topic_prior).astype(np.float64)
        self._allocate_matrices()
        self.counts[:, : self.n_topics] = merged_counts.T

    def pad_topics(self, counts: Float32Array | Float64Array) -> Float32Array:
        """Return `counts`, shape (terms, topics), with the shape of `self.counts`."""
        padded = np.zeros(self.counts.shape, np.float32)
        padded[:, : self.n_topics] = counts
        return padded

    def _allocate_matrices(self) -> None:
        shape = self.n_terms, get_padded_width(self.n_topics)
        # NumPy requests huge pages for one large allocation, which saves TLB misses on random access by term.
        self._previous_counts, counts, costs, self._smoothed_counts = allocate_aligned(4, *shape)
        self.counts = counts.view(np.int32)
        self._term_costs, self._removal_costs = costs.view(np.uint16).reshape(2, -1)
        self._has_previous_counts = False

    def _build_sweep_parameters(
        self, pseudocounts: Float32Array | None, own_count: float, momentum: float = 0.0
    ) -> SweepParameters:
        prior = allocate_aligned(self.counts.shape[1])
        prior[: self.n_topics] = self.topic_prior
        parameters = SweepParameters(self._term_costs, self._removal_costs, prior, self.noise, get_cost_table())
        compute_term_costs(
            self.counts,
            self._previous_counts,
            float(momentum * self._has_previous_counts),
            self._smoothed_counts[:0] if pseudocounts is None else pseudocounts,
            self.term_prior,
            own_count,
            self._smoothed_counts,
            parameters,
        )
        self._has_previous_counts = own_count > 0
        return parameters

    def _sample_blocks(
        self, start_block: int, stop_block: int, parameters: SweepParameters, is_unassigned: bool = False
    ) -> None:
        """Resample the assignments in a block range, and add them to `counts`."""
        offsets, block_size = self.tokens.block_offsets[: stop_block + 1], self.tokens.lengths.shape[1]
        seeds = self.rng.integers(2**64, size=stop_block, dtype=np.uint64)
        # Each further thread has its own count matrix, so it needs enough tokens to amortize that cost.
        token_count = offsets[stop_block] - offsets[start_block]
        max_threads = token_count // max(MIN_TOKENS_PER_THREAD, 4 * self.n_terms)
        thread_count = max(1, min(self.thread_count, max_threads))
        token_boundaries = offsets[start_block] + token_count * np.arange(thread_count + 1) // thread_count
        boundaries = offsets.searchsorted(token_boundaries).tolist()

        def sample_range(index: int) -> NDArray[np.int32]:
            start, stop = boundaries[index : index + 2]
            counts = np.zeros(self.counts.shape, np.int32) if index else self.counts
            buffers = allocate_buffers(block_size, counts.shape[1])
            sweep_blocks(
                self.tokens,
                self.assignments,
                start,
                seeds[start:stop],
                parameters,
                is_unassigned,
                buffers,
                counts.ravel(),
            )
            return counts

        for counts in run_blocks(sample_range, range(thread_count), thread_count):
            if counts is not self.counts:
                self.counts += counts
