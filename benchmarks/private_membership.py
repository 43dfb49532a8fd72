"""Membership inference against a whole study under differential privacy: four analyses and both rounds.

The study runs on a simulated pool of inpatients, and the gate sums only a random cohort of them. Every person's bounded
vector for every query is recorded. Each draw then samples a new cohort and new noise for those queries. The adversary
has the person's record and the pool's distribution, and applies a Gaussian likelihood-ratio test to all answers.
The cohort histograms, with 2% of the budget, are omitted.
"""

import sys
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import duckdb
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator
from scipy.special import ndtr, ndtri

import omop_topics
from benchmarks.measure import print_table
from omop_topics.common.progress import suppress_messages
from omop_topics.exchange.matrices import reindex_columns
from omop_topics.privacy.queries import KeyQuery, PairQuery
from omop_topics.simulate import simulate_site
from omop_topics.site.disclosure import contribution_bounds
from omop_topics.site.disclosure.contribution_bounds import UNIT_NORM, Contributions
from omop_topics.site.disclosure.curator import LedgerCurator, sum_partition

COHORT_SIZES, PEER_SIZE = (500, 2_000, 10_000), 10_000
DRAW_COUNT, FACTOR_COUNT, TOPIC_COUNT, FALSE_POSITIVE_RATE = 40, 60, 11, 0.01


@dataclass(frozen=True)
class FixedContributor:
    batches: list[Contributions]

    def compute_contributions(self, query):
        return self.batches


def select_members(batch, member_ids):
    rows = np.flatnonzero(np.isin(batch.person_ids, member_ids))
    person_ids = np.asarray(batch.person_ids)
    blocks = np.broadcast_to(batch.blocks, len(person_ids))
    return replace(batch, person_ids=person_ids[rows], vectors=batch.vectors[rows], blocks=blocks[rows])


def compute_pair_vectors(vectors):
    """Return the strict upper triangle of each row's outer product at L2 norm 1, in the gate's column order."""
    size, columns, values = vectors.shape[1], [np.empty(0, int)], [np.empty(0)]
    for start, stop in zip(vectors.indptr[:-1], vectors.indptr[1:], strict=True):
        first, second = np.add(np.triu_indices(stop - start, 1), start)
        low, high = vectors.indices[first].astype(int), vectors.indices[second]
        products = vectors.data[first] * vectors.data[second]
        columns.append(low * (2 * size - low - 3) // 2 + high - 1)
        values.append(products / np.linalg.norm(products))
    shape = vectors.shape[0], size * (size - 1) // 2
    return sparse.csr_array((np.concat(values), np.concat(columns), np.cumsum([*map(len, values)])), shape)


def compute_bounded_vectors(query, batches, seed, keys, pool_ids):
    """Return each pool person's vector as the gate bounds it, in units of the L2 bound."""
    if isinstance(query, KeyQuery):
        column_count = len(keys)
    else:
        column_count = query.size * (query.size - 1) // 2 if isinstance(query, PairQuery) else query.size
    parts, person_ids = [sparse.csr_array((0, column_count))], [np.empty(0, int)]
    for batch, vectors in contribution_bounds._select_rows(query, batches, seed):
        if isinstance(query, KeyQuery):
            contribution_bounds._keep_largest(vectors, batch.keys, query.max_key_count)
        if isinstance(query, PairQuery):
            parts.append(compute_pair_vectors(vectors))
        else:
            vectors.data = (
                contribution_bounds.bound_rows(vectors, query.l2_bound, normalize=query.normalize) / UNIT_NORM
            )
            parts.append(reindex_columns(vectors, batch.keys, keys) if isinstance(query, KeyQuery) else vectors)
        person_ids.append(batch.person_ids)
    rows = np.flatnonzero(np.isin(person_ids := np.concat(person_ids), pool_ids))
    coordinates = np.searchsorted(pool_ids, person_ids[rows]), rows
    selection = sparse.csr_array((np.ones(len(rows), np.float32), coordinates), (len(pool_ids), len(person_ids)))
    return selection @ sparse.vstack(parts, "csr").astype(np.float32)


def build_pair_projection(vectors, size):
    """Return the map from a pair matrix to its product with the leading eigenvectors, which a topic model retains."""
    first, second = np.triu_indices(size, 1)
    matrix = np.zeros((size, size))
    matrix[first, second] = matrix[second, first] = vectors.sum(axis=0)
    basis = np.linalg.eigh(matrix)[1][:, -TOPIC_COUNT:]
    rank = basis.shape[1]
    columns = np.hstack([index[:, None] * rank + np.arange(rank) for index in (first, second)])
    values = np.hstack([basis[second], basis[first]]).astype(np.float32)
    return sparse.csr_array(
        (values.ravel(), columns.ravel(), 2 * rank * np.arange(len(first) + 1)), (len(first), size * rank)
    )


@dataclass
class StudyRecording:
    """For each query, the pool's vectors in units of the noise SD, and the linear map to what is released."""

    pool_ids: np.ndarray
    member_ids: np.ndarray
    vectors: list = field(default_factory=list)
    projections: list = field(default_factory=list)

    def measure_query(self, curator, query):
        partitions, seed = curator._contributor.get_partitions(query), curator._seed
        batches = [*chain.from_iterable(partitions.map(lambda partition: [*partition.compute_contributions(query)]))]
        members = FixedContributor([select_members(batch, self.member_ids) for batch in batches])
        exact_sums = sum_partition(query, seed, members)
        answer = curator._answer_query(query, lambda: exact_sums)
        vectors = compute_bounded_vectors(query, batches, seed, answer.keys, self.pool_ids)
        expected = [exact_sums[key] for key in answer.keys] if isinstance(query, KeyQuery) else exact_sums
        actual = np.isin(self.pool_ids, self.member_ids).astype(float) @ vectors
        np.testing.assert_allclose(actual, np.divide(expected, UNIT_NORM), atol=0.02, err_msg=query.name)
        self.vectors.append(vectors * np.float32(getattr(query, "l2_bound", 1) / answer.noise_sd))
        self.projections.append(
            build_pair_projection(vectors, query.size)
            if isinstance(query, PairQuery)
            else sparse.eye_array(vectors.shape[1], dtype=np.float32, format="csr")
        )
        return answer


def create_site(directory, name, person_count, site_index):
    """Return a simulated site and its settings. Every eligible adult is labelled, which is the worst case."""
    site = simulate_site(directory / name, name, people=person_count, site_index=site_index, labels=person_count)
    path = directory / f"{name}.toml"
    path.write_text(f'name = "{name}"\ncdm = "{name}"\nledger_dir = "ledger"\n[cases]\nlabels = "{name}/labels.csv"\n')
    return site, path


def record_study(directory, study, peer_result, cohort_size, rng):
    site, site_path = create_site(directory, "target", 3 * cohort_size + 2_000, 0)
    visits = duckdb.read_parquet(str(site.folder / "visit_occurrence.parquet"))
    pool_ids = np.unique(visits.filter("visit_concept_id IN (9201, 262)").fetchnumpy()["person_id"])
    recording = StudyRecording(pool_ids, rng.choice(pool_ids, cohort_size, replace=False))
    inbox = directory / "inbox"
    inbox.mkdir()
    peer_result.copy_into(inbox)
    with patch.object(LedgerCurator, "measure", lambda curator, query: recording.measure_query(curator, query)):
        omop_topics.site_run(site_path, study, inbox)
        omop_topics.site_run(site_path, omop_topics.coordinator_run(study, inbox, directory / "requests"), inbox)
    return recording


def compute_scores(vectors, is_member, noise, rng):
    """Return the log-likelihood ratios, of shape (people, draws). `noise` has shape (values, draws) and variance 1.

    The covariance of the answers is approximated by FACTOR_COUNT principal components and a diagonal.
    """
    pool_size, rate = vectors.shape[0], float(is_member.mean())
    mean = vectors.sum(axis=0) / np.float32(pool_size)
    centered = aslinearoperator(vectors) - (
        aslinearoperator(np.ones((pool_size, 1), np.float32)) @ aslinearoperator(mean[None])
    )
    sketch = centered @ (centered.T @ rng.standard_normal((pool_size, FACTOR_COUNT), np.float32))
    factors = (centered.T @ np.linalg.qr(sketch)[0]) * (rate * (1 - rate)) ** 0.5
    squares = vectors.power(2)
    variances = rate * (1 - rate) * (squares.sum(axis=0) - pool_size * mean**2)
    precisions = 1 / (1 + np.maximum(variances - (factors**2).sum(axis=1), 0))
    # By the Woodbury identity, the inverse covariance is diag(precisions) - correction @ correction.T.
    weighted = precisions[:, None] * factors
    cholesky = np.linalg.cholesky(np.eye(FACTOR_COUNT) + factors.T.astype(float) @ weighted)
    correction = (weighted @ np.linalg.inv(cholesky).T).astype(np.float32)
    loadings, residuals = centered @ correction, centered.T @ is_member.astype(np.float32) + noise
    distances = squares @ precisions - 2 * vectors @ (precisions * mean) + precisions @ mean**2
    distances -= (loadings**2).sum(axis=1)
    products = centered @ (precisions[:, None] * residuals) - loadings @ (correction.T @ residuals)
    return products + (rate - 0.5) * distances[:, None]


def format_true_positive_rate(scores, is_member):
    """Return the mean and the SD over draws, at one threshold for all draws."""
    is_flagged = scores > np.quantile(scores[~is_member], 1 - FALSE_POSITIVE_RATE)
    rates = (is_flagged & is_member).sum(axis=0) / is_member.sum(axis=0)
    return f"{rates.mean():.1%} (SD {rates.std():.1%})"


def measure_membership(recording, rng):
    pool_size, cohort_size = len(recording.pool_ids), len(recording.member_ids)
    is_member = np.column_stack([rng.permutation(pool_size) < cohort_size for _ in range(DRAW_COUNT)])
    vectors, projection = sparse.hstack(recording.vectors, "csr"), sparse.block_diag(recording.projections, "csr")
    noise = rng.standard_normal((vectors.shape[1], DRAW_COUNT), np.float32)
    rates = [
        format_true_positive_rate(compute_scores(observed, is_member, observed_noise, rng), is_member)
        for observed, observed_noise in ((vectors @ projection, projection.T @ noise), (vectors, noise))
    ]
    person_mus = np.sqrt(vectors.power(2).sum(axis=1))
    informed_rate = ndtr(person_mus + ndtri(FALSE_POSITIVE_RATE)).mean()
    return cohort_size, pool_size, len(recording.vectors), *rates, f"{informed_rate:.1%}", float(person_mus.max())


def run_benchmark(cohort_sizes):
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as temporary_directory, suppress_messages():
        directory = Path(temporary_directory)
        peer, peer_path = create_site(directory, "peer", PEER_SIZE, 1)
        study = directory / "study.toml"
        study.write_text(
            f'name = "Membership"\n[cohort]\nvisits = "inpatient"\n[topics]\nk = {TOPIC_COUNT}\n[process]\n[cases]\n'
            f"[orders]\nk = 8\nroutine_orders = {list(peer.routine_orders)}\n"
        )
        peer_result = omop_topics.site_run(peer_path, study, directory)
        rows = [
            measure_membership(record_study(directory / str(size), study, peer_result, size, rng), rng)
            for size in cohort_sizes
        ]
    adversaries = ["Pair matrices at the model's rank", "All noisy sums", "All noisy sums and all other records"]
    print_table(
        "Members found at 1% false positives, whole study at mu = 1 (simulated)",
        ["People", "Pool", "Queries", *adversaries, "Largest person's mu"],
        rows,
    )


if __name__ == "__main__":
    run_benchmark(COHORT_SIZES[:1] if "--quick" in sys.argv else COHORT_SIZES)
