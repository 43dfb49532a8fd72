"""The compiled loops that bound each person's vector and sum the vectors."""

import numba
import numpy as np
from numpy.typing import NDArray


# Without fastmath, which could reorder the arithmetic that the bound relies on.
@numba.njit(cache=True, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def truncate_rows(
    row_starts: NDArray[np.int64],
    values: NDArray[np.float64],
    l2_bound: float,
    normalize: bool,
    norm: float,
    integers: NDArray[np.int64],
) -> None:
    """Write each CSR row of finite `values` to `integers`, truncated, in units that give `l2_bound` the L2 `norm`.

    A longer row, and every non-zero row if `normalize`, is scaled to `norm`.
    """
    magnitude_bits = np.zeros(1, np.int64)
    for row in range(len(row_starts) - 1):
        start, stop = np.uint64(row_starts[row]), np.uint64(row_starts[row + 1])
        # Magnitudes have the order of their bit patterns, whose maximum can be vectorized.
        bits, largest_bits = values.view(np.int64), 0
        for index in range(start, stop):
            largest_bits = max(largest_bits, bits[index] & (2**63 - 1))
        magnitude_bits[0] = largest_bits
        # Dividing by the largest magnitude keeps the squares from overflowing or underflowing.
        largest, squared_norm = magnitude_bits.view(np.float64)[0] if largest_bits else 1.0, 0.0
        for index in range(start, stop):
            squared_norm += (values[index] / largest) ** 2
        factor = 1 / np.sqrt(max(squared_norm, 1.0))
        if not normalize:
            factor = min(factor, min(largest, l2_bound) / l2_bound)
        for index in range(start, stop):
            integers[index] = np.int32(values[index] / largest * (factor * norm))


@numba.njit(cache=True, nogil=True, boundscheck=True)  # type: ignore[untyped-decorator]
def add_by_column(columns: NDArray[np.integer], integers: NDArray[np.int64], sums: NDArray[np.int64]) -> None:
    """Add each of `integers` to `sums` at its element of `columns`."""
    for index in range(len(columns)):
        sums[np.uint64(columns[index])] += integers[index]
