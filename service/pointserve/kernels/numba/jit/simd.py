"""Explicit vector instructions for kernels, where a plain loop would not vectorize.

Offsets count elements from the start of a contiguous array, whatever its shape. Loads and stores
are bounds-checked exactly when Numba's own indexing is.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from pointserve.core.arrays import Array
from pointserve.kernels.numba.jit import inline
from pointserve.kernels.numba.jit.vector_type import (
    VectorType,
    emit_broadcast,
    emit_vector_operands,
    find_vector_type,
)

# Widths for the `_as` functions. Numba knows a tuple's length as it compiles, in helpers too.
WIDTH_1, WIDTH_4, WIDTH_8, WIDTH_16 = ((0,) * lanes for lanes in (1, 4, 8, 16))
# The lanes of `load_vector` and of `load_wide`.
LANES, WIDE_LANES = len(WIDTH_8), len(WIDTH_16)
LINE_BYTES = 64
# Whether kernels get AVX-512's 32 registers of a cache line each.
HAS_AVX512 = (
    config.CPU_NAME == "x86-64-v4"
    if config.CPU_NAME
    else binding.get_host_cpu_features().get("avx512f", False)
)

# Row m lists the set bits of m, which packs a vector's hits together without a branch.
SET_BITS = np.array(
    [sorted(range(LANES), key=lambda lane: ~mask >> lane & 1) for mask in range(1 << LANES)],
    np.int32,
)

# Casts that type checkers take for plain ints, as kernels use them.
int32: Callable[[Any], Any] = types.int32
uint32: Callable[[Any], Any] = types.uint32
int64: Callable[[Any], Any] = types.int64

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Allocate an uninitialized array that is aligned to a cache line."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + LINE_BYTES, np.uint8)
    return np.ndarray(
        shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % LINE_BYTES
    )


def _emit_address(
    context: Any, builder: Any, value_type: Any, array: Any, offset: Any, count: Any
) -> Any:
    view = context.make_array(value_type)(context, builder, array)
    if count is not None and context.enable_boundscheck:
        with builder.if_then(builder.icmp_signed(">", count, _I64(0))):
            first = builder.select(builder.icmp_signed("<", offset, _I64(0)), view.nitems, offset)
            last = builder.add(first, builder.sub(count, _I64(1)))
            cgutils.do_boundscheck(context, builder, last, view.nitems)
    return builder.gep(view.data, [offset])


def _emit_vector_address(
    context: Any, builder: Any, value_type: Any, args: Any, vector: Any, count: Any
) -> Any:
    element = _emit_address(context, builder, value_type, args[0], args[1], count)
    return builder.bitcast(element, context.get_value_type(vector).as_pointer())


def _emit_call(builder: Any, name: str, result: Any, args: list[Any]) -> Any:
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _get_intrinsic_suffix(vector: Any) -> str:
    letter = "f" if isinstance(vector.dtype, types.Float) else "i"
    return f"v{vector.lanes}{letter}{vector.dtype.bitwidth}"


def _emit_prefix_mask(builder: Any, count: Any, lanes: int) -> tuple[Any, Any]:
    """Return `min(count, lanes)`, and the mask of that many leading lanes."""
    count = builder.select(builder.icmp_signed("<", count, _I64(lanes)), count, _I64(lanes))
    positions = ir.VectorType(_I32, lanes)(list(range(lanes)))
    limit = emit_broadcast(builder, builder.trunc(count, _I32), lanes)
    return count, builder.icmp_signed("<", positions, limit)


def _create_load_generator(vector: VectorType, array: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = _emit_vector_address(
            context, builder, array, args[-2:], vector, _I64(vector.lanes)
        )
        return builder.load(address, align=1)

    return generate


@intrinsic
def load_as(_: Any, width: Any, array: Any, offset: Any) -> Any:
    vector = VectorType(array.dtype, len(width))
    return vector(width, array, types.int64), _create_load_generator(vector, array)


@inline
def load_vector(array: Any, offset: int) -> Any:
    return load_as(WIDTH_8, array, offset)


@inline
def load_wide(array: Any, offset: int) -> Any:
    return load_as(WIDTH_16, array, offset)


def create_line_loader(lines: int) -> Any:
    """Return an intrinsic that loads a vector of `lines` cache lines."""

    @intrinsic
    def load_lines(_: Any, array: Any, offset: Any) -> Any:
        vector = VectorType(array.dtype, lines * LINE_BYTES * 8 // array.dtype.bitwidth)
        return vector(array, types.int64), _create_load_generator(vector, array)

    return load_lines


@intrinsic
def load_first_as(_: Any, width: Any, array: Any, offset: Any, count: Any) -> Any:
    """Load up to `count` elements. The other lanes are 0, and their memory is not read."""
    vector = VectorType(array.dtype, len(width))

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        count, mask = _emit_prefix_mask(builder, args[3], vector.lanes)
        address = _emit_vector_address(context, builder, array, args[1:], vector, count)
        value_type = context.get_value_type(vector)
        name = f"llvm.masked.load.{_get_intrinsic_suffix(vector)}.p0"
        return _emit_call(builder, name, value_type, [address, _I32(1), mask, value_type(None)])

    return vector(width, array, types.int64, types.int64), generate


@inline
def load_first(array: Any, offset: int, count: int) -> Any:
    return load_first_as(WIDTH_8, array, offset, count)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Load one element, without the test for a negative index that `array[offset]` performs."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_emit_address(context, builder, array, args[0], args[1], _I64(1)))

    return array.dtype(array, types.int64), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Store one element or a whole vector."""
    is_vector = isinstance(value, VectorType)
    if is_vector and value.dtype != array.dtype:
        return None
    stored = value if is_vector else array.dtype

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        count = _I64(value.lanes if is_vector else 1)
        address = _emit_vector_address(context, builder, array, args, stored, count)
        builder.store(args[2], address, align=array.dtype.bitwidth // 8)

    return types.void(array, types.int64, stored), generate


@intrinsic
def store_first(_: Any, array: Any, offset: Any, count: Any, value: Any) -> Any:
    """Store up to `count` lanes."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        count, mask = _emit_prefix_mask(builder, args[2], value.lanes)
        address = _emit_vector_address(context, builder, array, args, value, count)
        is_full = builder.icmp_signed("==", count, _I64(value.lanes))
        # A masked store is slow on AMD's cores, so a full vector uses an unmasked store.
        with builder.if_else(is_full) as (if_full, if_partial):
            with if_full:
                builder.store(args[3], address, align=1)
            with if_partial:
                name = f"llvm.masked.store.{_get_intrinsic_suffix(value)}.p0"
                _emit_call(builder, name, ir.VoidType(), [args[3], address, _I32(1), mask])

    return types.void(
        array, types.int64, types.int64, VectorType(array.dtype, value.lanes)
    ), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch an element. An out-of-bounds offset does not fault."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _emit_address(context, builder, array, args[0], args[1], None)
        address = builder.bitcast(address, cgutils.voidptr_t)
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _I32(0), _I32(3), _I32(1)])

    return types.void(array, types.int64), generate


@intrinsic
def fill_as(_: Any, width: Any, array: Any, value: Any) -> Any:
    """Broadcast `value` to every lane, in the dtype of `array`."""
    signature = VectorType(array.dtype, len(width))(width, array, array.dtype)
    return signature, lambda _, builder, __, args: emit_broadcast(builder, args[2], len(width))


@intrinsic
def get_lane_indices(_: Any) -> Any:
    """Return 0, 1, 2 and so on, in `WIDE_LANES` lanes of int32."""
    numbers = ir.VectorType(_I32, WIDE_LANES)(list(range(WIDE_LANES)))
    return VectorType(types.int32, WIDE_LANES)(), lambda *_: numbers


@intrinsic
def reduce_max(_: Any, value: Any) -> Any:
    """Return the largest lane. No lane may be NaN."""
    operation = "fmax" if isinstance(value.dtype, types.Float) else "smax"

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.{operation}.{_get_intrinsic_suffix(value)}"
        call = _emit_call(builder, name, context.get_value_type(value.dtype), list(args))
        if operation == "fmax":
            call.fastmath.add("nnan")
        return call

    return value.dtype(value), generate


@intrinsic
def convert(_: Any, value: Any, array: Any) -> Any:
    """Cast a vector to the dtype of `array`. Both are floats, or both are signed integers."""
    vector = VectorType(array.dtype, value.lanes)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        widens = array.dtype.bitwidth > value.dtype.bitwidth
        if isinstance(array.dtype, types.Float):
            cast = builder.fpext if widens else builder.fptrunc
        else:
            cast = builder.sext if widens else builder.trunc
        return cast(args[0], context.get_value_type(vector))

    return vector(value, array), generate


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, fused where the CPU can."""
    vector = find_vector_type(a, b, c)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = emit_vector_operands(context, builder, vector, signature.args, args)
        return _emit_call(
            builder, f"llvm.fmuladd.{_get_intrinsic_suffix(vector)}", operands[0].type, operands
        )

    return vector(a, b, c), generate


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """Select `a` where `mask` holds and `b` elsewhere, with no branch. Scalars are accepted."""
    vector = find_vector_type(a, b)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if vector is None:
            return builder.select(*args)
        return builder.select(
            args[0], *emit_vector_operands(context, builder, vector, (a, b), args[1:])
        )

    scalar = types.unliteral(a)
    return (vector(mask, a, b) if vector else scalar(mask, scalar, scalar)), generate


@inline
def maximum(a: Any, b: Any) -> Any:
    """Select `a` in the lanes where it is greater, and `b` elsewhere."""
    return where(a > b, a, b)


@intrinsic
def pack_mask(_: Any, mask: Any) -> Any:
    """Return a comparison's lanes as the bits of an integer, lane 0 lowest."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.lanes)), _I64)

    return types.int64(mask), generate


@inline
def make_prefix_mask(count: int, lanes: int) -> int:
    """Return the `pack_mask` of the first `count` of `lanes` lanes."""
    return (1 << min(count, lanes)) - 1


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def find_lowest_bit(_: Any, word: Any) -> Any:
    """Return the index of the lowest set bit, or 64."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(
        args[0], cgutils.false_bit
    )
