"""Numba intrinsics for a SIMD vector of 16 float32 lanes.

A loop over a few dozen topics is too short for Numba's auto-vectorizer, whose overhead then exceeds the work. LLVM
lowers these operations to the processor's SIMD instructions, and the order of every sum is fixed. Offsets are element
indices into a C-contiguous array, with no bounds check.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from omop_topics.lda.counts import Float32Array

LANE_COUNT = 16
MAX_TOPICS = 4096
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)


class _VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of `_FLOAT_VECTOR`."""


VECTOR = _VectorType("float32x16")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOAT_VECTOR))


def get_padded_width(column_count: int) -> int:
    """Return `column_count` rounded up to a multiple of `LANE_COUNT`."""
    return -(-column_count // LANE_COUNT) * LANE_COUNT


def allocate_aligned(*shape: int) -> Float32Array:
    """Return zeros aligned to a cache line, so that no vector spans two lines."""
    size = math.prod(shape)
    buffer = np.zeros(size + LANE_COUNT, np.float32)
    offset = -buffer.__array_interface__["data"][0] // buffer.itemsize % LANE_COUNT
    return buffer[offset : offset + size].reshape(shape)


def emit_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Emit the address of the vector of `array`'s element type that starts at `offset`."""
    data = context.make_array(array_type)(context, builder, array).data
    vector_type = ir.VectorType(context.get_data_type(array_type.dtype), LANE_COUNT)
    return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())


def emit_shuffle(builder: Any, vector: Any, lane_indices: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lane_indices)), lane_indices)
    return builder.shuffle_vector(vector, vector, mask)


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    zeros = ir.Constant(ir.VectorType(scalar.type, LANE_COUNT), None)
    return emit_shuffle(builder, builder.insert_element(zeros, scalar, ir.IntType(32)(0)), [0] * LANE_COUNT)


def _emit_reduction(builder: Any, vector: Any, emit_operation: Any) -> Any:
    half = LANE_COUNT // 2
    while half:
        low_lanes, high_lanes = list(range(half)), list(range(half, 2 * half))
        vector = emit_operation(emit_shuffle(builder, vector, low_lanes), emit_shuffle(builder, vector, high_lanes))
        half //= 2
    return builder.extract_element(vector, ir.IntType(32)(0))


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@intrinsic  # type: ignore[untyped-decorator]
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """Return a vector from a float32 or int32 `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.load(emit_pointer(context, builder, array, *arguments), align=4)
        return builder.sitofp(vector, _FLOAT_VECTOR) if array.dtype == types.int32 else vector

    return VECTOR(array, types.intp), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], emit_pointer(context, builder, array, *arguments[:2]), align=4)

    return types.void(array, types.intp, VECTOR), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def copy_vector(_: Any, array: Any, destination_offset: Any, source_offset: Any) -> Any:
    """Copy `LANE_COUNT` elements of any type within `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        destination, source = (emit_pointer(context, builder, array, arguments[0], offset) for offset in arguments[1:])
        builder.store(builder.load(source, align=1), destination, align=1)

    return types.void(array, types.intp, types.intp), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def broadcast_scalar(_: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    return VECTOR(types.float32), lambda context, builder, signature, arguments: _emit_broadcast(builder, *arguments)


@intrinsic  # type: ignore[untyped-decorator]
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_reduction(builder, arguments[0], builder.fadd)

    return types.float32(VECTOR), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def select_maximum(_: Any, left: Any, right: Any) -> Any:
    """Return the lane-wise maximum."""
    return VECTOR(VECTOR, VECTOR), lambda context, builder, signature, arguments: _emit_maximum(builder, *arguments)


def _register_operator(binary_operator: Any, instruction: str) -> None:
    def get_result_type(left: Any, right: Any) -> Any:
        return VECTOR if left == right == VECTOR else None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=["contract"])

    type_callable(binary_operator)(lambda context: get_result_type)
    lower_builtin(binary_operator, VECTOR, VECTOR)(generate_code)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")
