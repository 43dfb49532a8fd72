"""The sums of a lagged correlation over groups of people, for all lags at once.

The interpolated variable is piecewise linear, with a knot at each observation, and its square is piecewise quadratic.
For each observation near an event, the kernel adds the changes in their derivatives at that lag. One integration per
group then gives every lag. The days before and after an event are the same sums, shifted by one lag.
"""

import numpy as np
from numpy.typing import NDArray

from omop_topics.analyses.process.shared.moments import Float64Array, Moments
from omop_topics.analyses.process.site.series import (
    DayArray,
    EventTable,
    IndexArray,
    VariableSeries,
)
from omop_topics.lda.parallel import compile_kernel

PAIRS, X, XX, Y, XY = range(5)
SLOPE, SQUARE_SLOPE, SLOPE_SQUARED, OVERLAP, OVERLAP_X, OVERLAP_XX, VALUE, SQUARE = range(8)


@compile_kernel
def _accumulate_groups(
    group_starts: IndexArray,
    person_indices: IndexArray,
    starts: IndexArray,
    stops: IndexArray,
    day: DayArray,
    value: Float64Array,
    event_starts: IndexArray,
    event_day: DayArray,
    is_duplicate: NDArray[np.uint8],
    slopes: Float64Array,
    deltas: Float64Array,
    sums: Float64Array,
) -> None:
    """Fill `sums` (group, event, moment, lag).

    `slopes` is a buffer that is longer than any series. `deltas` is a zeroed buffer of shape
    (event, is_duplicate, lag, quantity), with one more lag on each side.
    """
    event_count, lag_count = sums.shape[1], sums.shape[3]
    window_length, has_duplicates = lag_count + 2, np.zeros(event_count, np.bool_)
    for group in range(len(group_starts) - 1):
        sums[group, :, :, 0], has_duplicates[:] = 0, False
        for member in range(group_starts[group], group_starts[group + 1]):
            person, start = person_indices[member], np.uint64(starts[member])
            length, one = np.uint64(stops[member] - starts[member]), np.uint64(1)
            # slopes[i] is the slope before observation i. Indices are unsigned, which avoids a check for wraparound.
            slopes[0] = slopes[length] = 0
            for index in range(one, length):
                row = start + index
                slopes[index] = (value[row] - value[row - one]) / (day[row] - day[row - one])
            for event in range(np.uint64(event_count)):
                first_index, event_day_count, duplicate_count = np.uint64(0), 0, 0
                first_row, stop_row = event_starts[person, event], event_starts[person, event + one]
                for event_row in range(np.uint64(first_row), np.uint64(stop_row)):
                    window_start, kind = event_day[event_row] - window_length // 2, is_duplicate[event_row]
                    event_day_count += 1 - kind
                    duplicate_count += kind
                    while first_index < length and day[start + first_index] < window_start:
                        first_index += one
                    row, slope = start + min(first_index, length - one), slopes[first_index]
                    x = value[row] + slope * (window_start - day[row])
                    deltas[event, kind, 0, VALUE] += x
                    deltas[event, kind, 0, SQUARE] += x * x
                    deltas[event, kind, 0, SLOPE] += slope
                    deltas[event, kind, 0, SQUARE_SLOPE] += 2 * x * slope
                    deltas[event, kind, 0, SLOPE_SQUARED] += slope * slope
                    for index in range(first_index, length):
                        lag_index = np.uint64(day[start + index] - window_start)
                        if lag_index >= np.uint64(window_length):
                            break
                        x, next_slope = value[start + index], slopes[index + one]
                        deltas[event, kind, lag_index, SLOPE] += next_slope - slope
                        deltas[event, kind, lag_index, SQUARE_SLOPE] += 2 * x * (next_slope - slope)
                        deltas[event, kind, lag_index, SLOPE_SQUARED] += next_slope * next_slope - slope * slope
                        deltas[event, kind, lag_index, OVERLAP] += 1
                        deltas[event, kind, lag_index, OVERLAP_X] += x
                        deltas[event, kind, lag_index, OVERLAP_XX] += x * x
                        slope = next_slope
                # Standardized values sum to 0, and their squares to their number.
                observation_count = np.int64(length) * (event_day_count > 0)
                sums[group, event, PAIRS, 0] += observation_count + 3 * event_day_count - duplicate_count
                sums[group, event, XX, 0] += observation_count
                sums[group, event, Y, 0] += event_day_count
                has_duplicates[event] |= duplicate_count > 0

        for event in range(event_count):
            for moment in range(5):
                constant = sums[group, event, moment, 0]
                for index in range(lag_count):
                    sums[group, event, moment, index] = constant
            for kind in range(1 + has_duplicates[event]):
                x, square = deltas[event, kind, 0, VALUE], deltas[event, kind, 0, SQUARE]
                slope = square_slope = slope_squared = 0.0
                # The sums at the previous two lags, without the days that both series have, which are one pair.
                previous = earlier = (0.0, 0.0, 0.0)
                previous_x = 0.0
                for index in range(window_length):
                    current = (
                        -deltas[event, kind, index, OVERLAP],
                        x - deltas[event, kind, index, OVERLAP_X],
                        square - deltas[event, kind, index, OVERLAP_XX],
                    )
                    if index >= 2:
                        for moment in range(3):
                            span_sum = earlier[moment] + previous[moment] + current[moment]
                            sums[group, event, moment, index - 2] += -previous[moment] if kind else span_sum
                        sums[group, event, XY, index - 2] += 0 if kind else previous_x
                    earlier, previous, previous_x = previous, current, x
                    slope += deltas[event, kind, index, SLOPE]
                    square_slope += deltas[event, kind, index, SQUARE_SLOPE]
                    slope_squared += deltas[event, kind, index, SLOPE_SQUARED]
                    x += slope
                    square += square_slope + slope_squared
                    square_slope += 2 * slope_squared
                    for quantity in range(8):
                        deltas[event, kind, index, quantity] = 0


def compute_lagged_sums(
    variable: VariableSeries, events: EventTable, series_indices: IndexArray, group_count: int, max_lag: int
) -> Float64Array:
    """Return the sums (group, event, moment, lag) of `series_indices`, which index `variable.person_indices`.

    The groups are contiguous and of equal size. The moments are the fields of `Moments`.
    """
    starts, stops = variable.starts[series_indices], variable.stops[series_indices]
    event_count = len(events.day_counts)
    group_starts = np.arange(group_count + 1) * len(series_indices) // max(group_count, 1)
    sums = np.empty((group_count, event_count, len(Moments._fields), 2 * max_lag + 1))
    slopes, deltas = np.empty((stops - starts).max(initial=0) + 1), np.zeros((event_count, 2, 2 * max_lag + 3, 8))
    series = variable.person_indices[series_indices], starts, stops, variable.day, variable.value
    _accumulate_groups(group_starts, *series, events.starts, events.day, events.is_duplicate, slopes, deltas, sums)
    return sums
