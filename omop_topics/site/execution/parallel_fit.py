"""Fitting several topic models concurrently, which uses the cores better than fitting small ones in sequence."""

from collections.abc import Sequence
from typing import NamedTuple

from scipy import sparse
from threadpoolctl import threadpool_limits

from omop_topics.common.progress import track_progress
from omop_topics.lda.parallel import get_thread_count, run_blocks
lazy from omop_topics.lda.training import FitResult, fit_model


class FitJob(NamedTuple):
    counts: sparse.csr_array
    topic_count: int
    seed: int
    max_iter: int | None = None


def fit_models(jobs: Sequence[FitJob], description: str) -> list[FitResult]:
    """Return the fitted model of each job, in order. `description` labels the progress bar."""
    thread_count = max(1, get_thread_count() // len(jobs))
    # The longest jobs start first, which minimizes idle cores at the end.
    order = sorted(range(len(jobs)), key=lambda index: -jobs[index].topic_count)
    # Each fit sets a process-wide BLAS thread limit. The first fit to finish must not restore the original value.
    with track_progress(description, len(jobs)) as advance, threadpool_limits(1, "blas"):

        def run_job(index: int) -> FitResult:
            counts, topic_count, seed, max_iter = jobs[index]
            completed_fraction = 0.0

            def report_progress(fraction: float) -> None:
                nonlocal completed_fraction
                advance(fraction - completed_fraction)
                completed_fraction = fraction

            return fit_model(
                counts,
                topic_count,
                max_iter=max_iter,
                random_state=seed % 2**32,
                n_jobs=thread_count,
                progress=report_progress,
            )

        models = dict(zip(order, run_blocks(run_job, order), strict=True))
    return [models[index] for index in range(len(jobs))]
