"""Costs: negative logarithms of sampling weights in 16-bit fixed point, and their Numba intrinsics.

A product of weights is a sum of costs, which takes half the memory and half the SIMD instructions of float32.
"""

import math
from functools import cache, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from omop_topics.lda.simd import LANE_COUNT, VECTOR, allocate_aligned, emit_pointer, emit_shuffle

type CostArray = NDArray[np.uint16]

COST_PER_OCTAVE = 512
MAX_WEIGHT = 2.0**26  # Has cost 0, and exceeds the token count of any patient in a chain.
MAX_COST = 2**16 - 1
_TABLE_SHIFT = 15  # Leaves 8 mantissa bits, so a weight's relative error is under 0.3%.
_LOG2_COEFFICIENTS = (1.42286, -0.58208, 0.15922)  # log2(1 + x) is x times this polynomial, within 0.001 on [0, 1].
_COST_VECTOR = ir.VectorType(ir.IntType(16), LANE_COUNT)
_INT32 = ir.IntType(32)


def allocate_costs(size: int) -> CostArray:
    """Return zeros aligned to a cache line. `size` must be even."""
    return allocate_aligned(size // 2).view(np.uint16)


@cache
def get_cost_table() -> CostArray:
    """Return the table for `look_up_cost`: the cost of every non-negative float32, indexed by its high bits."""
    exponents, mantissas = np.divmod((np.arange(2**31 >> _TABLE_SHIFT) + 0.5) / 2 ** (23 - _TABLE_SHIFT), 1)
    costs = COST_PER_OCTAVE * (np.log2(MAX_WEIGHT / (1 + mantissas)) - (exponents - 127))
    return np.asarray(costs.round().clip(0, MAX_COST), np.uint16)


def _emit_call(builder: Any, name: str, *arguments: Any) -> Any:
    """Call the LLVM intrinsic `name`, whose arguments and result are integer vectors of one type."""
    vector_type = arguments[0].type
    function_type = ir.FunctionType(vector_type, [vector_type] * len(arguments))
    full_name = f"llvm.{name}.v{vector_type.count}i{vector_type.element.width}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, full_name), arguments)


@intrinsic  # type: ignore[untyped-decorator]
def look_up_cost(_: Any, table: Any, weight: Any) -> Any:
    """Return the cost of a non-negative scalar `weight`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        index = builder.lshr(builder.bitcast(arguments[1], _INT32), _INT32(_TABLE_SHIFT))
        table = context.make_array(signature.args[0])(context, builder, arguments[0])
        return builder.load(builder.gep(table.data, [index]))

    return types.uint16(table, types.float32), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def store_costs(_: Any, array: Any, offset: Any, weights: Any) -> Any:
    """Store the costs of a vector of `weights`, which must be from 2**-100 to `MAX_WEIGHT`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        float_type, integer_type = arguments[2].type, ir.VectorType(_INT32, LANE_COUNT)
        bits = builder.bitcast(arguments[2], integer_type)
        mantissas = builder.sitofp(builder.and_(bits, integer_type(2**23 - 1)), float_type)
        mantissas = builder.fmul(mantissas, float_type(2.0**-23))
        logarithms = float_type(0.0)
        for coefficient in reversed(_LOG2_COEFFICIENTS):
            logarithms = builder.fmul(builder.fadd(logarithms, float_type(coefficient * COST_PER_OCTAVE)), mantissas)
        exponents = builder.mul(builder.lshr(bits, integer_type(23)), integer_type(COST_PER_OCTAVE))
        costs = builder.sub(
            integer_type((127 + int(math.log2(MAX_WEIGHT))) * COST_PER_OCTAVE),
            builder.add(exponents, builder.fptosi(logarithms, integer_type)),
        )
        costs = builder.trunc(_emit_call(builder, "smax", costs, integer_type(0)), _COST_VECTOR)
        builder.store(costs, emit_pointer(context, builder, signature.args[0], *arguments[:2]), align=2)

    return types.void(array, types.intp, VECTOR), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def find_min_cost(_: Any, arrays: Any, offsets: Any, strides: Any, width: Any) -> Any:
    """Return the first index below `width` that minimizes the saturating sum of `arrays`.

    The vector of columns from c on starts at offset + c * stride in each array.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays, offsets, strides = (cgutils.unpack_tuple(builder, argument) for argument in arguments[:3])
        array_type = signature.args[0].dtype

        def emit_sum(column: Any) -> Any:
            pointers = [
                emit_pointer(context, builder, array_type, array, builder.add(offset, builder.mul(column, stride)))
                for array, offset, stride in zip(arrays, offsets, strides, strict=True)
            ]
            vectors = [builder.load(pointer, align=2, typ=_COST_VECTOR) for pointer in pointers]
            return reduce(lambda left, right: _emit_call(builder, "uadd.sat", left, right), vectors)

        width, lanes = arguments[3], list(range(LANE_COUNT))
        minima, indices, best_indices = (
            cgutils.alloca_once_value(builder, value)
            for value in (emit_sum(width.type(0)), _COST_VECTOR(lanes), _COST_VECTOR(lanes))
        )
        with cgutils.for_range_slice(builder, width.type(LANE_COUNT), width, width.type(LANE_COUNT)) as (column, _):
            previous_minima = builder.load(minima)
            builder.store(_emit_call(builder, "umin", previous_minima, emit_sum(column)), minima)
            builder.store(builder.add(builder.load(indices), _COST_VECTOR(LANE_COUNT)), indices)
            is_unchanged = builder.icmp_unsigned("==", previous_minima, builder.load(minima))
            builder.store(builder.select(is_unchanged, builder.load(best_indices), builder.load(indices)), best_indices)

        # Pack each lane as cost * 2**16 + index, in the lane order of x86's unpack instructions.
        def emit_keys(selected_lanes: list[int]) -> Any:
            mask = [lane + source for lane in selected_lanes for source in (0, LANE_COUNT)]
            mask_vector = ir.VectorType(_INT32, LANE_COUNT)(mask)
            pairs = builder.shuffle_vector(builder.load(best_indices), builder.load(minima), mask_vector)
            return builder.bitcast(pairs, ir.VectorType(_INT32, LANE_COUNT // 2))

        keys = _emit_call(builder, "umin", emit_keys(lanes[:4] + lanes[8:12]), emit_keys(lanes[4:8] + lanes[12:]))
        for half in (4, 2, 1):
            halves = (emit_shuffle(builder, keys, lanes[start : start + half]) for start in (0, half))
            keys = _emit_call(builder, "umin", *halves)
        return builder.trunc(builder.extract_element(keys, _INT32(0)), ir.IntType(16))

    return types.uint16(arrays, offsets, strides, types.uint64), generate_code
