"""Spectral initialization of topics from the term co-occurrence matrix.

Under LDA that matrix is about H @ H.T, where the columns of H are the topics. Its leading eigenvectors give H up to a
rotation. Anchor terms, whose rows are not convex combinations of other rows, give a first estimate of the rotation.
"""

from functools import partial

import numpy as np
from numpy import uint64
from scipy import linalg, sparse
from threadpoolctl import threadpool_limits

from omop_topics.lda.counts import CsrArrays, Float32Array, get_csr_arrays
from omop_topics.lda.parallel import compile_kernel, run_blocks, split_row_blocks
from omop_topics.lda.simd import (
    LANE_COUNT,
    allocate_aligned,
    broadcast_scalar,
    get_padded_width,
    load_vector,
    store_vector,
)

MAX_RANK = 400
MAX_CANDIDATES = 5_000
OVERSAMPLING_DIMENSIONS = 10
SUBSPACE_ITERATIONS = 6
ROTATION_ITERATIONS = 10
NOISE_THRESHOLD = 1.5  # In SDs of the noise in H.
MAX_BLOCKS = 4
MIN_BLOCK_CELLS = 200_000
EIGENVALUE_FACTOR = 0.9  # Momentum slows convergence if its estimate of the last eigenvalue is too high.


def initialize_topics(
    matrix: sparse.csr_array, topic_count: int, rng: np.random.Generator, thread_count: int
) -> Float32Array:
    """Return initial counts, shape (terms, topics). A topic that the data cannot initialize is all zero."""
    matrix = matrix.astype(np.float32)
    # Weight each patient's pairs so that every token contributes 1, whatever the record length.
    row_weights = (1 / np.maximum(matrix.sum(axis=1) - 1, 1)).astype(np.float32)
    frequencies = matrix.sum(axis=0)
    candidates = np.sort(np.argsort(-frequencies, kind="stable")[:MAX_CANDIDATES])
    if len(candidates) < len(frequencies):
        matrix = matrix[:, candidates]
    rank = min(topic_count, MAX_RANK, len(candidates))
    # BLAS rounding depends on the thread count, and could change which anchors are selected.
    with threadpool_limits(1, "blas"):
        embedding = _compute_embedding(matrix, row_weights, rank, rng, thread_count)
        factors = _rotate_embedding(embedding, frequencies[candidates], thread_count)
    counts = np.zeros((len(frequencies), topic_count), np.float32)
    counts[candidates, :rank] = factors * np.sqrt(frequencies[candidates, None] + 1)
    counts *= frequencies.sum() / topic_count / (counts.sum(axis=0) + 1e-9)
    return counts


def _compute_embedding(
    matrix: sparse.csr_array, row_weights: Float32Array, rank: int, rng: np.random.Generator, thread_count: int
) -> Float32Array:
    """Return the scaled co-occurrence matrix's leading eigenvectors times their eigenvalues' square roots.

    Randomized subspace iteration with momentum (Xu et al., 2018) finds them without materializing that matrix.
    """
    scale = 1 / np.sqrt(matrix.sum(axis=0)[:, None] + 1)
    diagonal = (matrix.power(2).T @ row_weights)[:, None]
    csr = get_csr_arrays(matrix)
    blocks = split_row_blocks(matrix.indptr, max(50_000, matrix.nnz // MAX_BLOCKS + 1))

    def multiply_cooccurrence(vectors: Float32Array) -> Float32Array:
        column_count = vectors.shape[1]
        scaled = allocate_aligned(len(vectors), get_padded_width(column_count))
        scaled[:, :column_count] = scale * vectors

        def multiply_block(block: tuple[int, int]) -> Float32Array:
            product = allocate_aligned(*scaled.shape)
            _add_products(csr, *block, row_weights, scaled, product)
            return product

        result: Float32Array = scale * (sum(run_blocks(multiply_block, blocks, thread_count)) - diagonal * scaled)
        return result[:, :column_count]

    dimension = min(get_padded_width(rank + OVERSAMPLING_DIMENSIONS), matrix.shape[1])
    basis = rng.standard_normal((matrix.shape[1], dimension), dtype=np.float32) / np.float32(matrix.shape[1] ** 0.5)
    product = sketch = multiply_cooccurrence(basis)
    for _ in range(SUBSPACE_ITERATIONS):
        # Orthonormalize by Cholesky QR. The ridge keeps a rank-deficient sketch finite.
        gram = (sketch.T @ sketch).astype(np.float64)
        cholesky = linalg.cholesky(gram + (1e-6 * gram.diagonal().max() + 1e-12) * np.eye(dimension))
        inverse = linalg.lapack.dtrtri(cholesky)[0].astype(np.float32)
        previous_basis, basis = basis @ inverse, sketch @ inverse
        product = multiply_cooccurrence(basis)
        min_eigenvalue = np.linalg.norm(product[:, -LANE_COUNT // 2 :], axis=0).mean() * EIGENVALUE_FACTOR
        sketch = product - min_eigenvalue**2 / 4 * previous_basis
    eigenvalues, eigenvectors = linalg.eigh(basis.T @ product, driver="evd")
    eigenvalues = np.maximum(eigenvalues[-rank:], 1e-6)
    # The first eigenvector is the term frequencies. Most of its eigenvalue comes from pairs of different topics.
    eigenvalues[-1] = eigenvalues[-min(2, rank)]
    vectors = product @ eigenvectors[:, -rank:]
    return np.asarray(vectors * (np.sqrt(eigenvalues) / (np.linalg.norm(vectors, axis=0) + 1e-9)))


def _rotate_embedding(embedding: Float32Array, frequencies: Float32Array, thread_count: int) -> Float32Array:
    """Return the sparse non-negative matrix that is nearest to a rotation of `embedding`, shape (terms, rank).

    Thresholding alternates with an orthogonal Procrustes step (Huang, Sidiropoulos and Swami, 2014).
    """
    # A rare term's row is mostly noise, so without shrinkage it would be selected as an anchor.
    weights = frequencies / (frequencies + frequencies.mean() + 1e-9) / np.sqrt(frequencies + 1)
    pivots = linalg.qr((embedding * weights[:, None]).T, mode="r", pivoting=True)[1]
    directions = embedding[pivots[: embedding.shape[1]]].T
    directions = directions / (np.linalg.norm(directions, axis=0) + 1e-9)
    # Interleaved rows give every block about the same noise.
    block_count = int(np.clip(embedding.size // MIN_BLOCK_CELLS, 1, MAX_BLOCKS))
    factors = np.empty_like(embedding)

    def threshold_block(rotation: Float32Array, block: int) -> Float32Array:
        rows = embedding[block::block_count]
        values = rows @ rotation
        # Topics are non-negative, so the negative values measure the noise.
        negative = np.minimum(values[::4], 0)
        noise_sd = np.sqrt(np.vdot(negative, negative) / max(np.count_nonzero(negative), 1))
        values -= np.float32(NOISE_THRESHOLD * noise_sd)
        return np.asarray(rows.T @ np.maximum(values, 0, out=factors[block::block_count]))

    for _ in range(ROTATION_ITERATIONS):
        eigenvalues, eigenvectors = linalg.eigh(directions.T @ directions, driver="evd")
        inverse_roots = 1 / np.sqrt(np.maximum(eigenvalues, 1e-6 * eigenvalues[-1] + 1e-20))
        rotation = directions @ (eigenvectors * inverse_roots) @ eigenvectors.T
        directions = np.sum(run_blocks(partial(threshold_block, rotation), range(block_count), thread_count), axis=0)
    return factors


@compile_kernel
def _add_products(
    csr: CsrArrays,
    start_row: int,
    stop_row: int,
    row_weights: Float32Array,
    vectors: Float32Array,
    product: Float32Array,
) -> None:
    """Add X.T @ (row_weights * (X @ vectors)) for a row range of X to `product`."""
    width = uint64(vectors.shape[1])
    for column in range(uint64(0), width, uint64(LANE_COUNT)):
        for row in range(start_row, stop_row):
            start, stop = uint64(csr.indptr[row]), uint64(csr.indptr[row + 1])
            row_sum = broadcast_scalar(np.float32(0))
            for entry in range(start, stop):
                offset = uint64(csr.terms[entry]) * width + column
                row_sum = row_sum + broadcast_scalar(csr.counts[entry]) * load_vector(vectors, offset)
            row_sum = row_sum * broadcast_scalar(row_weights[row])
            for entry in range(start, stop):
                offset = uint64(csr.terms[entry]) * width + column
                store_vector(
                    product, offset, load_vector(product, offset) + broadcast_scalar(csr.counts[entry]) * row_sum
                )
