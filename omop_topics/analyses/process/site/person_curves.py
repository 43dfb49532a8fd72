"""Numba kernels for each person's own curves, in the spline basis of the private query.

All of a person's variables are interpolated on the union of their days, so every inner loop runs over variables (lanes)
and is vectorized. Between two lags with an observation or a spline knot, the covariance is linear in the lag, so its
sums have a closed form. No value depends on another person.

Each buffer row holds several quantities at constant offsets, which lets LLVM prove that they do not overlap.
"""

import numpy as np
from numpy.typing import NDArray

from omop_topics.analyses.process.shared.curve_basis import CURVE_NORM, SQUARES_SCALE, WEIGHT_SCALE
from omop_topics.analyses.process.shared.moments import Float64Array
from omop_topics.analyses.process.site.series import DayArray, IndexArray
from omop_topics.lda.parallel import compile_kernel

LANE_COUNT = 88
"""Variables per block: more than the built-in ones, and not a power of two, which would alias in the cache."""
_OFFSETS = np.arange(15, dtype=np.uint64) * np.uint64(LANE_COUNT)
# A grid row has the first 3 quantities, a row of deltas the first 10, and the state all.
VALUE, SLOPE, OVERLAP, OVERLAP_X, OVERLAP_XX, SQUARE, SQUARE_SLOPE, SLOPE_SQUARED, EVENT_VALUE, EVENT_SLOPE = _OFFSETS[
    :10
]
OBSERVATION_COUNT, INVERSE_PAIRS, SQUARED_SCALE, LEFT_SUM, RIGHT_SUM = _OFFSETS[10:]
KNOT_VALUE, COEFFICIENT = _OFFSETS[:2]
KNOTS_PER_STEP = 4
"""The columns of the projection are padded with zeros to a multiple of this."""


@compile_kernel
def _build_grid(
    starts: IndexArray,
    stops: IndexArray,
    day: DayArray,
    value: Float64Array,
    grid_indices: NDArray[np.int32],
    grid_days: DayArray,
    width: np.uint64,
) -> Float64Array:
    """Return each series' value, following slope and presence on each day of any series, and fill `grid_days`.

    Row 0 is for all earlier days. `grid_indices` is a zeroed buffer with an element for each possible day.
    """
    row_count = 1
    for lane in range(len(starts)):
        for row in range(np.uint64(starts[lane]), np.uint64(stops[lane])):
            if not grid_indices[day[row]]:
                grid_indices[day[row]], position = 1, row_count
                while position > 1 and grid_days[position - 1] > day[row]:
                    grid_days[position] = grid_days[position - 1]
                    position -= 1
                grid_days[position] = day[row]
                row_count += 1
    for index in range(1, row_count):
        grid_indices[grid_days[index]] = index
    grid = np.zeros((row_count, 3 * LANE_COUNT))
    for column in range(np.uint64(len(starts))):
        grid[0, VALUE + column] = value[starts[column]]
        for row in range(starts[column], stops[column]):
            index = grid_indices[day[row]]
            grid[index, VALUE + column], grid[index, OVERLAP + column] = value[row], 1
            if row + 1 < stops[column]:
                grid[index, SLOPE + column] = (value[row + 1] - value[row]) / (day[row + 1] - day[row])
    for index in range(1, row_count):
        grid_indices[grid_days[index]], gap = 0, grid_days[index] - grid_days[index - 1]
        for column in range(width):
            is_missing, slope = 1 - grid[index, OVERLAP + column], grid[index - 1, SLOPE + column]
            grid[index, VALUE + column] += is_missing * (grid[index - 1, VALUE + column] + slope * gap)
            grid[index, SLOPE + column] += is_missing * slope
    return grid


@compile_kernel
def _add_deltas(
    event_day: DayArray,
    is_duplicate: NDArray[np.uint8],
    grid_days: DayArray,
    grid: Float64Array,
    width: np.uint64,
    deltas: Float64Array,
    is_breakpoint: NDArray[np.bool_],
) -> None:
    """Add to `deltas`, by lag, the changes in the sums over one person's event series."""
    lag_count, first_index = len(deltas), 1
    for event_row in range(len(event_day)):
        radius, sign = (0, -1.0) if is_duplicate[event_row] else (1, 1.0)
        for offset in range(-radius, radius + 1):
            window_start, is_event = event_day[event_row] + offset - lag_count // 2, 1.0 * (radius > abs(offset))
            while first_index > 1 and grid_days[first_index - 1] >= window_start:
                first_index -= 1
            while first_index < len(grid) and grid_days[first_index] < window_start:
                first_index += 1
            gap = window_start - grid_days[first_index - 1]
            for lane in range(width):
                slope = grid[first_index - 1, SLOPE + lane]
                x = grid[first_index - 1, VALUE + lane] + slope * gap
                deltas[0, VALUE + lane] += sign * x
                deltas[0, SLOPE + lane] += sign * slope
                deltas[0, SQUARE + lane] += sign * x * x
                deltas[0, SQUARE_SLOPE + lane] += 2 * sign * x * slope
                deltas[0, SLOPE_SQUARED + lane] += sign * slope * slope
                deltas[0, EVENT_VALUE + lane] += is_event * x
                deltas[0, EVENT_SLOPE + lane] += is_event * slope
            for index in range(first_index, len(grid)):
                lag = grid_days[index] - window_start
                if lag >= lag_count:
                    break
                is_breakpoint[lag] = True
                for lane in range(width):
                    x, overlap = grid[index, VALUE + lane], sign * grid[index, OVERLAP + lane]
                    slope, previous_slope = grid[index, SLOPE + lane], grid[index - 1, SLOPE + lane]
                    change = sign * (slope - previous_slope)
                    deltas[lag, SLOPE + lane] += change
                    deltas[lag, OVERLAP + lane] += overlap
                    deltas[lag, OVERLAP_X + lane] += overlap * x
                    deltas[lag, OVERLAP_XX + lane] += overlap * x * x
                    deltas[lag, SQUARE_SLOPE + lane] += 2 * x * change
                    deltas[lag, SLOPE_SQUARED + lane] += change * (slope + previous_slope)
                    deltas[lag, EVENT_SLOPE + lane] += is_event * change


@compile_kernel
def _integrate_deltas(
    y: float,
    event_series_length: float,
    knots: IndexArray,
    width: np.uint64,
    deltas: Float64Array,
    is_breakpoint: NDArray[np.bool_],
    state: Float64Array,
    basis_sums: Float64Array,
) -> None:
    """Fill `basis_sums` with the covariance's inner product with each basis function, and the state's SQUARED_SCALE.

    `y` is the number of event days, and `knots` are lag indices. `deltas` and `is_breakpoint` are reset.
    """
    for lane in range(width):
        state[INVERSE_PAIRS + lane] = 1 / (state[OBSERVATION_COUNT + lane] + event_series_length)
        state[SLOPE + lane] = state[SQUARE_SLOPE + lane] = state[SLOPE_SQUARED + lane] = 0
        state[EVENT_SLOPE + lane] = state[SQUARED_SCALE + lane] = state[RIGHT_SUM + lane] = 0
        for quantity in (VALUE, SQUARE, EVENT_VALUE):
            state[quantity + lane], deltas[0, quantity + lane] = deltas[0, quantity + lane], 0
    for knot in range(len(knots)):
        lag = knots[knot]
        next_knot = knots[knot + 1] if knot + 1 < len(knots) else lag + 1
        inverse_spacing = 1 / (next_knot - lag)
        for lane in range(width):
            state[LEFT_SUM + lane], state[RIGHT_SUM + lane] = state[RIGHT_SUM + lane], 0
        while lag < next_knot:
            is_breakpoint[lag], step = False, 1
            while lag + step < next_knot and not is_breakpoint[lag + step]:
                step += 1
            # The sums of 1, u and u² over the lags lag + u before the next breakpoint, which have no overlap.
            count = step - 1.0
            linear_sum, square_sum = count * step / 2, count * step * (2 * count + 1) / 6
            position = (lag - knots[knot]) * inverse_spacing
            for lane in range(width):
                x, square, xy = state[VALUE + lane], state[SQUARE + lane], state[EVENT_VALUE + lane]
                slope = state[SLOPE + lane] + deltas[lag, SLOPE + lane]
                square_slope = state[SQUARE_SLOPE + lane] + deltas[lag, SQUARE_SLOPE + lane]
                slope_squared = state[SLOPE_SQUARED + lane] + deltas[lag, SLOPE_SQUARED + lane]
                xy_slope = state[EVENT_SLOPE + lane] + deltas[lag, EVENT_SLOPE + lane]
                # Standardized values sum to 0, and their squares to their number.
                observation_count, inverse_pairs = state[OBSERVATION_COUNT + lane], state[INVERSE_PAIRS + lane]
                xx = square + observation_count

                # At the breakpoint, a day in both series is one pair.
                point_inverse = 1 / (observation_count + event_series_length - deltas[lag, OVERLAP + lane])
                point_x, point_xx = x - deltas[lag, OVERLAP_X + lane], xx - deltas[lag, OVERLAP_XX + lane]
                point_mean = point_x * point_inverse
                scale_sum = (point_xx - point_x * point_mean) * (1 - y * point_inverse)

                event_rate = y * inverse_pairs
                covariance, covariance_slope = xy - x * event_rate, xy_slope - slope * event_rate
                x_squares = count * x * x + slope * (2 * linear_sum * x + square_sum * slope)
                xx_sum = count * xx + linear_sum * square_slope + square_sum * slope_squared
                state[SQUARED_SCALE + lane] += scale_sum + (xx_sum - x_squares * inverse_pairs) * (1 - event_rate)
                total = xy - y * point_mean + count * covariance + linear_sum * covariance_slope
                right = position * total + (linear_sum * covariance + square_sum * covariance_slope) * inverse_spacing
                state[LEFT_SUM + lane] += total - right
                state[RIGHT_SUM + lane] += right

                state[VALUE + lane], state[SLOPE + lane] = x + step * slope, slope
                state[EVENT_VALUE + lane], state[EVENT_SLOPE + lane] = xy + step * xy_slope, xy_slope
                state[SQUARE + lane] = square + step * (square_slope + step * slope_squared)
                state[SQUARE_SLOPE + lane] = square_slope + 2 * step * slope_squared
                state[SLOPE_SQUARED + lane] = slope_squared
                deltas[lag, SLOPE + lane] = deltas[lag, SQUARE_SLOPE + lane] = deltas[lag, SLOPE_SQUARED + lane] = 0
                deltas[lag, OVERLAP + lane] = deltas[lag, OVERLAP_X + lane] = deltas[lag, OVERLAP_XX + lane] = 0
                deltas[lag, EVENT_SLOPE + lane] = 0
            lag += step
        for lane in range(width):
            basis_sums[knot, lane] = state[LEFT_SUM + lane]


@compile_kernel
def _project_sums(projection: Float64Array, basis_sums: Float64Array, width: np.uint64, curves: Float64Array) -> None:
    """Set the knot values and coefficients in `curves` to `projection` (2, knot, padded knot) times `basis_sums`."""
    for row in range(projection.shape[1]):
        for lane in range(width):
            curves[row, KNOT_VALUE + lane] = curves[row, COEFFICIENT + lane] = 0
        for knot in range(0, projection.shape[2], KNOTS_PER_STEP):
            a, b = projection[0, row], projection[1, row]
            a0, a1, a2, a3 = a[knot], a[knot + 1], a[knot + 2], a[knot + 3]
            b0, b1, b2, b3 = b[knot], b[knot + 1], b[knot + 2], b[knot + 3]
            for lane in range(width):
                x0, x1 = basis_sums[knot, lane], basis_sums[knot + 1, lane]
                x2, x3 = basis_sums[knot + 2, lane], basis_sums[knot + 3, lane]
                curves[row, KNOT_VALUE + lane] += (a0 * x0 + a1 * x1) + (a2 * x2 + a3 * x3)
                curves[row, COEFFICIENT + lane] += (b0 * x0 + b1 * x1) + (b2 * x2 + b3 * x3)


@compile_kernel
def _write_vector(
    curves: Float64Array,
    variable_indices: IndexArray,
    has_event: NDArray[np.bool_],
    layout_offsets: IndexArray,
    data: Float64Array,
    columns: NDArray[np.int32],
) -> None:
    """Write one person's CSR row from `curves` (block, event, coefficient + 1, lane), scaled to CURVE_NORM."""
    event_count, knot_count = curves.shape[1], curves.shape[2] - 1
    knot_start = len(data) - event_count * knot_count
    square_start = knot_start // (knot_count + 3) * (knot_count + 1)
    knot_squares = data[knot_start:]
    for index in range(len(knot_squares)):
        knot_squares[index], columns[knot_start + index] = 0, layout_offsets[2] + index
    position, square_position, squared_norm = np.uint64(0), square_start, 0.0
    for series in range(len(variable_indices)):
        block, lane = np.uint64(series // LANE_COUNT), np.uint64(series % LANE_COUNT)
        for event in range(event_count):
            if not has_event[event]:
                continue
            curve_index, curve_norm, knot_sum = variable_indices[series] * event_count + event, 0.0, 0.0
            for row in range(knot_count + 1):
                data[position] = coefficient = curves[block, event, row, COEFFICIENT + lane]
                columns[position] = curve_index * (knot_count + 1) + row
                curve_norm += coefficient * coefficient
                position += np.uint64(1)
            for row in range(knot_count):
                square = curves[block, event, row, KNOT_VALUE + lane] ** 2
                knot_sum += square
                knot_squares[np.uint64(event * knot_count + row)] += square
            squared_norm += curve_norm
            data[square_position], data[square_position + 1] = knot_sum, knot_count * coefficient * coefficient
            for index in range(2):
                columns[square_position + index] = layout_offsets[1] + 2 * curve_index + index
            square_position += 2
    factor, square_factor = CURVE_NORM / np.sqrt(squared_norm), SQUARES_SCALE / (knot_count * squared_norm)
    for index in range(len(data)):
        data[index] *= factor if index < square_start else square_factor


@compile_kernel
def fill_person_vectors(
    row_starts: NDArray[np.int32],
    series_starts: IndexArray,
    event_starts: IndexArray,
    data: Float64Array,
    columns: NDArray[np.int32],
    variable_indices: IndexArray,
    starts: IndexArray,
    stops: IndexArray,
    day: DayArray,
    value: Float64Array,
    event_day: DayArray,
    is_duplicate: NDArray[np.uint8],
    knots: IndexArray,
    projection: Float64Array,
    layout_offsets: IndexArray,
    grid_indices: NDArray[np.int32],
    grid_days: DayArray,
    curves: Float64Array,
) -> None:
    """Fill `data` and `columns` of the CSR matrix of people's vectors, whose `row_starts` are given.

    `series_starts` delimits each person's elements of `variable_indices`, `starts` and `stops`. `event_starts`, of
    shape (person, event + 1), delimits their rows of `event_day` and `is_duplicate`.
    """
    event_count, lag_count = event_starts.shape[1] - 1, knots[-1] + 1
    deltas, is_breakpoint = np.zeros((lag_count, 10 * LANE_COUNT)), np.zeros(lag_count, np.bool_)
    state, basis_sums = np.zeros(15 * LANE_COUNT), np.zeros((projection.shape[2], LANE_COUNT))
    has_event = np.zeros(event_count, np.bool_)
    for person in range(len(row_starts) - 1):
        row = slice(row_starts[person], row_starts[person + 1])
        if row.start == row.stop:
            continue
        first_series, stop_series = series_starts[person], series_starts[person + 1]
        for block, block_start in enumerate(range(first_series, stop_series, LANE_COUNT)):
            block_stop = min(block_start + LANE_COUNT, stop_series)
            # A multiple of the SIMD width leaves no scalar remainder. The extra lanes are ignored.
            width = np.uint64((block_stop - block_start + 3) // 4 * 4)
            series = slice(block_start, block_stop)
            grid = _build_grid(starts[series], stops[series], day, value, grid_indices, grid_days, width)
            for index in range(block_start, block_stop):
                state[OBSERVATION_COUNT + np.uint64(index - block_start)] = stops[index] - starts[index]
            for event in range(event_count):
                events = slice(event_starts[person, event], event_starts[person, event + 1])
                has_event[event], y = events.start < events.stop, 0.0
                if not has_event[event]:
                    continue
                for event_row in range(events.start, events.stop):
                    y += not is_duplicate[event_row]
                _add_deltas(event_day[events], is_duplicate[events], grid_days, grid, width, deltas, is_breakpoint)
                event_series_length = 4 * y - (events.stop - events.start)
                _integrate_deltas(y, event_series_length, knots, width, deltas, is_breakpoint, state, basis_sums)
                _project_sums(projection, basis_sums, width, curves[block, event])
                for lane in range(width):
                    scale = np.sqrt(y * state[SQUARED_SCALE + lane] / lag_count)
                    curves[block, event, len(knots), COEFFICIENT + lane] = WEIGHT_SCALE * scale
        _write_vector(
            curves, variable_indices[first_series:stop_series], has_event, layout_offsets, data[row], columns[row]
        )
