"""The weighted gather of rows, its adjoint and the dot product, which all four operators share.

An offset counts elements from the start of a contiguous array.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import inline
from pointserve.kernels.numba.jit.simd import (
    LANES,
    WIDTH_1,
    WIDTH_4,
    WIDTH_8,
    WIDTH_16,
    fill_as,
    fma,
    load,
    load_as,
    load_first,
    load_first_as,
    load_vector,
    prefetch,
    store,
    store_first,
)

# Approximate time per channel of a row, and per row, for choosing tile sizes.
NS_PER_CHANNEL, NS_PER_ROW = 0.1, 2
# Shorter rows take so few instructions that the CPU overlaps their cache misses by itself.
MIN_PREFETCHED_WIDTH = 17

# Wide enough for four independent FMA chains with AVX2.
_WIDTH_32 = WIDTH_16 * 2
_WIDTH_2 = WIDTH_1 * 2
# Row elements that a kernel may process between two checkpoints.
_MAX_CALL_ELEMENTS = 1 << 30


def split_channels(run: Run, channel_count: int, row_count: int) -> Iterator[tuple[int, int]]:
    """Yield (first channel, width), so that a tile of very many rows still reaches checkpoints."""
    width = max(_MAX_CALL_ELEMENTS // max(row_count, 1), len(_WIDTH_32))
    for first in range(0, channel_count, width):
        run.checkpoint()
        yield first, min(width, channel_count - first)


@inline
def sum_rows(
    values: Array,
    origin: int,
    stride: int,
    width: int,
    segments: Any,
    out: Array,
    target: int,
    writable_end: int,
) -> None:
    """For each segment, sum `factors[i]` times the `width` values at `origin + rows[i] * stride`.

    `segments` is (rows, factors, starts, segment count), and segment s has each i
    from `starts[s]` to `starts[s + 1]`. A row of -1 is skipped. The sums are stored in `out`, from
    `target` on and `stride` apart. The elements after them, up to `writable_end`, may be
    overwritten, since a masked store is slow. That is why the partial vector comes first.
    """
    rest = width % len(_WIDTH_32)
    column = width - rest
    source = values, origin + column, stride, rest
    if rest > len(WIDTH_16):
        _sum_partial_vectors(_WIDTH_32, source, segments, out, target + column, writable_end)
    elif rest > len(WIDTH_8):
        _sum_partial_vectors(WIDTH_16, source, segments, out, target + column, writable_end)
    elif rest:
        _sum_partial_vectors(WIDTH_8, source, segments, out, target + column, writable_end)
    rows, factors, starts, segment_count = segments
    for segment in range(segment_count if column else 0):
        for offset in range(0, column, len(_WIDTH_32)):
            total = fill_as(_WIDTH_32, out, 0)
            for i in range(load(starts, segment), load(starts, segment + 1)):
                if load(rows, i) >= 0:
                    row = load_as(_WIDTH_32, values, origin + offset + load(rows, i) * stride)
                    total = fma(row, load(factors, i), total)
            store(out, target + offset, total)
        target += stride


@inline
def _sum_partial_vectors(
    lanes: Any, source: Any, segments: Any, out: Array, target: int, writable_end: int
) -> None:
    (values, origin, stride, width), (rows, factors, starts, segment_count) = source, segments
    for segment in range(segment_count):
        total = fill_as(lanes, out, 0)
        for i in range(load(starts, segment), load(starts, segment + 1)):
            if load(rows, i) >= 0:
                row = load_first_as(lanes, values, origin + load(rows, i) * stride, width)
                total = fma(row, load(factors, i), total)
        if target + len(lanes) <= writable_end:
            store(out, target, total)
        else:
            store_first(out, target, width, total)
        target += stride


@inline
def add_scaled_row(
    values: Array, offset: int, factor: Any, out: Array, target: int, width: int
) -> None:
    end = offset + width
    while end - offset >= len(WIDTH_16):
        offset, target = _add_scaled_vector(WIDTH_16, values, offset, factor, out, target)
    if width & 8:
        offset, target = _add_scaled_vector(WIDTH_8, values, offset, factor, out, target)
    if width & 4:
        offset, target = _add_scaled_vector(WIDTH_4, values, offset, factor, out, target)
    if width & 2:
        offset, target = _add_scaled_vector(_WIDTH_2, values, offset, factor, out, target)
    if width & 1:
        _add_scaled_vector(WIDTH_1, values, offset, factor, out, target)


@inline
def _add_scaled_vector(
    lanes: Any, values: Array, offset: int, factor: Any, out: Array, target: int
) -> tuple[int, int]:
    """Return the offsets after the vector."""
    store(out, target, fma(load_as(lanes, values, offset), factor, load_as(lanes, out, target)))
    return offset + len(lanes), target + len(lanes)


@inline
def dot_four_rows(a: Array, a_offsets: Any, b: Array, b_offsets: Any, width: int) -> Any:
    """Return the dot products of four pairs of rows, which are independent chains of FMAs."""
    (a0, a1, a2, a3), (b0, b1, b2, b3) = a_offsets, b_offsets
    sum0 = sum1 = sum2 = sum3 = fill_as(WIDTH_8, a, 0)
    column = 0
    while width - column >= LANES:
        sum0 = fma(load_vector(a, a0 + column), load_vector(b, b0 + column), sum0)
        sum1 = fma(load_vector(a, a1 + column), load_vector(b, b1 + column), sum1)
        sum2 = fma(load_vector(a, a2 + column), load_vector(b, b2 + column), sum2)
        sum3 = fma(load_vector(a, a3 + column), load_vector(b, b3 + column), sum3)
        column += LANES
    rest = width % LANES
    if rest:
        sum0 = fma(load_first(a, a0 + column, rest), load_first(b, b0 + column, rest), sum0)
        sum1 = fma(load_first(a, a1 + column, rest), load_first(b, b1 + column, rest), sum1)
        sum2 = fma(load_first(a, a2 + column, rest), load_first(b, b2 + column, rest), sum2)
        sum3 = fma(load_first(a, a3 + column, rest), load_first(b, b3 + column, rest), sum3)
    return _sum_lanes((sum0, sum1, sum2, sum3))


@inline
def prefetch_row(values: Array, offset: int) -> None:
    """Prefetch a row's first three cache lines. The hardware follows a longer row by itself."""
    prefetch(values, offset)
    prefetch(values, offset + 16)
    prefetch(values, offset + 31)


@intrinsic
def _sum_lanes(_: Any, vectors: Any) -> Any:
    """Return the sum of the lanes of each of four vectors, added pairwise in a fixed order."""
    int32 = ir.IntType(32)

    def add_shuffles(builder: Any, a: Any, b: Any, indices: list[int], distance: int) -> Any:
        masks = indices, [index + distance for index in indices]
        mask_type = ir.VectorType(int32, len(indices))
        return builder.fadd(*(builder.shuffle_vector(a, b, mask_type(mask)) for mask in masks))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c, d = cgutils.unpack_tuple(builder, args[0])
        even_lanes = [0, 2, 8, 10, 4, 6, 12, 14]  # These stay within the halves of a register.
        ab, cd = (add_shuffles(builder, *pair, even_lanes, 1) for pair in ((a, b), (c, d)))
        halves = add_shuffles(builder, ab, cd, even_lanes, 1)
        sums = add_shuffles(builder, halves, halves, [0, 1, 2, 3], 4)
        elements = [builder.extract_element(sums, int32(lane)) for lane in range(4)]
        return context.make_tuple(builder, signature.return_type, elements)

    return types.UniTuple(vectors.dtype.dtype, 4)(vectors), generate
