"""The Numba kernels of `compute_daily_means`."""

import numpy as np
from numpy.typing import NDArray

from omop_topics.lda.parallel import compile_kernel


@compile_kernel
def sort_by_series(
    is_usable: NDArray[np.bool_],
    person_indices: NDArray[np.int32],
    concept_codes: NDArray[np.int32],
    set_starts: NDArray[np.int64],
    first_series: NDArray[np.int64],
    offsets: NDArray[np.int32],
) -> NDArray[np.uint32]:
    """Return the usable rows of each series in turn (a counting sort), and set `offsets` to each series' end.

    `set_starts` delimits each concept code's elements of `first_series`. A row is in each of those series, plus its
    person index. `offsets` has a zero for each series and one more.
    """
    for row in range(len(is_usable)):
        if is_usable[row]:
            for index in range(set_starts[concept_codes[row]], set_starts[concept_codes[row] + 1]):
                offsets[first_series[index] + person_indices[row] + 1] += 1
    for series in range(1, len(offsets)):
        offsets[series] += offsets[series - 1]
    order = np.empty(offsets[-1], np.uint32)
    for row in range(len(is_usable)):
        if is_usable[row]:
            for index in range(set_starts[concept_codes[row]], set_starts[concept_codes[row] + 1]):
                series = first_series[index] + person_indices[row]
                order[offsets[series]] = row
                offsets[series] += 1
    return order


@compile_kernel
def average_by_day(
    unit_codes: NDArray[np.int32],
    units: NDArray[np.int32],
    day: NDArray[np.int32],
    time: NDArray[np.int64],
    value: NDArray[np.float64],
    offsets: NDArray[np.int32],
    order: NDArray[np.uint32],
    mean_days: NDArray[np.int32],
    means: NDArray[np.float64],
) -> None:
    """Write each series' daily means in its modal unit to `mean_days` and `means`, and their boundaries to `offsets`.

    `offsets` and `order` come from `sort_by_series`. `units` has the unit index of each of `unit_codes`.
    """
    start = output_start = 0
    for index in range(len(offsets) - 1):
        stop, offsets[index] = offsets[index], output_start
        # Shellsort, which is an insertion sort for the typical series of a few rows.
        gap = stop - start
        while gap > 1:
            gap = gap // 3 if gap > 24 else 1
            for unsorted_position in range(start + gap, stop):
                position, row = unsorted_position, order[unsorted_position]
                key = (np.int64(units[np.uint32(unit_codes[row])]) << 32) + day[row]
                while position >= start + gap:
                    other = order[position - gap]
                    other_key = (np.int64(units[np.uint32(unit_codes[other])]) << 32) + day[other]
                    if other_key < key or (other_key == key and (time[other], value[other]) <= (time[row], value[row])):
                        break
                    order[position] = other
                    position -= gap
                order[position] = row

        modal_day_count = day_count = value_count = 0
        total = 0.0
        for position in range(start, stop):
            row, next_row = order[position], order[min(position + 1, stop - 1)]
            is_unit_end = (
                position == stop - 1 or units[np.uint32(unit_codes[next_row])] != units[np.uint32(unit_codes[row])]
            )
            is_day_end = is_unit_end or day[next_row] != day[row]
            if is_day_end or time[next_row] != time[row] or value[next_row] != value[row]:
                total += value[row]
                value_count += 1
            if is_day_end:
                output_index = output_start + modal_day_count + day_count
                mean_days[output_index], means[output_index] = day[row], total / value_count
                day_count += 1
                total, value_count = 0.0, 0
            if is_unit_end:
                # On a tie the higher index wins, so a known unit takes precedence over no unit (index 0).
                if day_count >= modal_day_count:
                    for output_index in range(output_start, output_start + day_count * (modal_day_count > 0)):
                        mean_days[output_index] = mean_days[output_index + modal_day_count]
                        means[output_index] = means[output_index + modal_day_count]
                    modal_day_count = day_count
                day_count = 0
        start, output_start = stop, output_start + modal_day_count
    offsets[-1] = output_start
