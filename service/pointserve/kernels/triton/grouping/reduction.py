"""Reductions of segments, in an order that depends only on the input.

The sorted members are divided into aligned chunks. A first pass reduces each chunk that lies within
one segment. The second pass reads those partial results in place of their members, so a segment of
n members takes O(sqrt(n)) sequential steps.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.segments import Segments, find_segments, sort_by_group
from pointserve.kernels.triton.grouping.tiles import (
    TILE_SIZE,
    choose_channel_block,
    get_channel_grid,
    get_tile_indices,
    load_index,
    widen_half,
)
from pointserve.kernels.triton.launch import (
    allocate,
    launch,
    register_kernel,
)
from pointserve.operators.grouping import primitives
from pointserve.operators.grouping.primitives import SELECTIONS, ReductionWithMin

_MIN_CHUNK_BITS = 6
# By the largest mean segment length, the members of a segment that one step reads.
_LANE_COUNTS = ((4, 2), (32, 8))
_MAX_LANE_COUNT = 16
_NO_ROW = tl.constexpr(2**31 - 1)


class ReducedTensors(NamedTuple):
    """The fields of `ReducedGroups`, as tensors."""

    values: Tensor
    sizes: Tensor
    argmax: Tensor | None


class Operands(NamedTuple):
    """Member i is `values[rows[i]] * weights[weight_index[i]]`, or skipped if out of range.

    Without an index array, the index is i // its divisor.
    """

    rows: Tensor | None = None
    row_divisor: int = 1
    weights: Tensor | None = None
    weight_index: Tensor | None = None
    weight_divisor: int = 1


_UNWEIGHTED_ROWS = Operands()


@triton.jit
def _to_sort_key(value, reduction: tl.constexpr):
    """Return an integer whose maximum is the selected value: a NaN, or else the extremum."""
    if value.dtype.is_floating():
        value = widen_half(value)
        key_dtype: tl.constexpr = tl.int64 if value.dtype == tl.float64 else tl.int32
        max_key: tl.constexpr = (1 << (value.dtype.primitive_bitwidth - 1)) - 1
        bits = value.to(key_dtype, bitcast=True)
        is_negative = bits < 0 if reduction == "max" else bits >= 0
        key = tl.where(is_negative, -(bits & max_key), bits & max_key)
        key = tl.where(value != value, max_key, key)
    else:
        key = value if reduction == "max" else -1 - value
    return key


@triton.jit
def _select_first_maximum(keys, rows):
    """Return the lowest row with the maximum key along axis 1, or `_NO_ROW`."""
    min_key: tl.constexpr = -(1 << (keys.dtype.primitive_bitwidth - 1))
    keys = tl.where(rows == _NO_ROW, tl.full(keys.shape, min_key, keys.dtype), keys)
    return tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), rows, _NO_ROW), 1)


@triton.jit(
    do_not_specialize=["row_count", "weight_count", "member_count", "segment_count", "chunk_bits"]
)
def _reduce_segments_kernel(
    values,
    ptr,
    order,
    rows,
    row_divisor,
    weights,
    weight_index,
    weight_divisor,
    partials,
    initial,
    out,
    sizes,
    argmax,
    row_count,
    weight_count,
    member_count,
    segment_count,
    channel_count,
    chunk_bits,
    reduction: tl.constexpr,
    segment_block: tl.constexpr,
    lane_count: tl.constexpr,
    channel_block: tl.constexpr,
):
    """Reduce the segments into `out`, or without `out`, the chunks into `partials`.

    A partial result is a sum, or the selected row. Tiles are [segment, lane, channel].
    """
    is_selection: tl.constexpr = reduction == "max" or reduction == "min"
    segment, channel = get_tile_indices(segment_block, channel_block)
    if out is None:
        is_stored = segment < member_count >> chunk_bits
        start, stop = segment << chunk_bits, (segment + 1) << chunk_bits
        container = find_segments(ptr, segment_count, start)
        is_stored &= tl.load(ptr + container + 1, container >= 0, 0) >= stop
        stop = tl.where(is_stored, stop, start)
    else:
        is_stored = segment < segment_count
        start = tl.maximum(tl.load(ptr + segment, is_stored, 0).to(tl.int64), 0)
        stop = tl.minimum(tl.load(ptr + segment + 1, is_stored, 0).to(tl.int64), member_count)
    # The steps are the members before the first whole chunk, the whole chunks, and the remainder.
    first_chunk = ((start - 1) >> chunk_bits) + 1
    head_length = (first_chunk << chunk_bits) - start
    chunk_count = tl.zeros_like(start)
    if out is not None and partials is not None:
        chunk_count = tl.maximum((stop >> chunk_bits) - first_chunk, 0)
    skipped_count = (chunk_count << chunk_bits) - chunk_count
    step_count = stop - start - skipped_count

    lane_channel = channel[None, None, :]
    is_channel = lane_channel < channel_count
    element = tl.zeros((segment_block, lane_count, channel_block), values.dtype.element_ty)
    if is_selection:
        best_key = _to_sort_key(element, reduction)
        best_row = tl.full((segment_block, lane_count, channel_block), _NO_ROW, tl.int32)
    else:
        total = element.to(tl.float64 if element.dtype.is_floating() else tl.int64)
    max_step_count = tl.max(step_count)
    first_step = max_step_count * 0
    while first_step < max_step_count:
        step = first_step + tl.arange(0, lane_count)[None, :, None]
        first_step += lane_count
        chunk_step = step - head_length[:, None, None]
        is_chunk = (chunk_step >= 0) & (chunk_step < chunk_count[:, None, None])
        position = (
            start[:, None, None] + step + tl.where(chunk_step < 0, 0, skipped_count[:, None, None])
        )
        is_member = (step < step_count[:, None, None]) & ~is_chunk
        member, is_member = load_index(order, 1, position, is_member, member_count)
        row, is_member = load_index(rows, row_divisor, member, is_member, row_count)
        if out is not None and partials is not None:
            offset = (first_chunk[:, None, None] + chunk_step) * channel_count + lane_channel
            partial = tl.load(partials + offset, is_chunk & is_channel, 0)
            if is_selection:
                row = tl.where(is_chunk, partial, row)
                is_member |= is_chunk & (row >= 0) & (row < row_count)
            else:
                total += partial
        if weights is not None:
            index, is_member = load_index(
                weight_index, weight_divisor, member, is_member, weight_count
            )
        value = tl.load(values + row * channel_count + lane_channel, is_member & is_channel, 0)
        if is_selection:
            key = _to_sort_key(value, reduction)
            is_better = is_member & ((key > best_key) | (best_row == _NO_ROW))
            best_key = tl.where(is_better, key, best_key)
            best_row = tl.where(is_better, row.to(tl.int32), best_row)
        elif weights is None:
            total += value.to(total.dtype)
        else:
            total += value.to(tl.float64) * tl.load(weights + index, is_member, 0).to(tl.float64)

    target = segment[:, None] * channel_count + channel[None, :]
    is_target = is_stored[:, None] & (channel[None, :] < channel_count)
    result = _select_first_maximum(best_key, best_row) if is_selection else tl.sum(total, 1)
    if out is None:
        tl.store(partials + target, result, is_target)
    else:
        if is_selection:
            is_selected = result != _NO_ROW
            source = result.to(tl.int64) * channel_count + channel[None, :]
            selected = tl.load(values + source, is_target & is_selected, 0)
            if initial is not None:
                first = tl.load(initial + target, is_target, 0)
                is_selected &= _to_sort_key(selected, reduction) > _to_sort_key(first, reduction)
                selected = tl.where(is_selected, selected, first)
            if argmax is not None:
                tl.store(argmax + target, tl.where(is_selected, result, -1), is_target)
            tl.store(out + target, selected, is_target)
        else:
            if initial is not None:
                result += tl.load(initial + target, is_target, 0).to(result.dtype)
            if reduction == "mean":
                result /= tl.maximum(stop - start, 1)[:, None].to(tl.float64)
            tl.store(out + target, result.to(widen_half(element).dtype), is_target)
        is_first = is_stored[:, None] & (channel[None, :] == 0)
        tl.store(sizes + segment[:, None] + channel[None, :], (stop - start)[:, None], is_first)


def _choose_lane_count(member_count: int, segment_count: int) -> int:
    for max_length, lane_count in _LANE_COUNTS:
        if member_count <= max_length * segment_count:
            return lane_count
    return _MAX_LANE_COUNT


def reduce_sorted(
    run: Run,
    values: Tensor,
    segments: Segments,
    reduction: ReductionWithMin,
    operands: Operands = _UNWEIGHTED_ROWS,
    initial: Tensor | None = None,
    with_argmax: bool = False,
) -> ReducedTensors:
    """Return the result of `reduce_groups` for groups that are sorted into `segments`."""
    values, (row_count, channel_count) = values.contiguous(), values.shape
    ptr, order, member_count = segments
    segment_count, channel_block = ptr.numel() - 1, choose_channel_block(channel_count)
    weight_count = 0 if operands.weights is None else operands.weights.numel()
    chunk_bits = max(member_count.bit_length() // 2 - 2, _MIN_CHUNK_BITS)
    # Loads are vectorized only for a multiple of 16 channels. Otherwise a whole tile would spill.
    tile_size = TILE_SIZE // 4 if channel_count % 16 else TILE_SIZE
    partials = None

    def launch_pass(task_count: int, lane_count: int, *outputs: Tensor | None) -> None:
        segment_block = max(tile_size // (lane_count * channel_block), 1)
        launch(
            run,
            _reduce_segments_kernel,
            task_count,
            segment_block,
            *(values, ptr, order, *operands, partials, *outputs),
            *(row_count, weight_count, member_count, segment_count, channel_count, chunk_bits),
            reduction=reduction,
            segment_block=segment_block,
            lane_count=lane_count,
            channel_block=channel_block,
            extra_grid=get_channel_grid(channel_count, channel_block),
        )

    if chunk_count := member_count >> chunk_bits:
        sum_dtype = torch.float64 if values.is_floating_point() else torch.int64
        partial_dtype = torch.int32 if reduction in SELECTIONS else sum_dtype
        partials = allocate(run, (chunk_count, channel_count), partial_dtype)
        launch_pass(chunk_count, _MAX_LANE_COUNT, None, None, None, None)
    out = allocate(run, (segment_count, channel_count), values.dtype)
    sizes = allocate(run, segment_count, torch.int32)
    argmax = allocate(run, (segment_count, channel_count), torch.int32) if with_argmax else None
    lane_count = _choose_lane_count(member_count, segment_count)
    initial = None if initial is None else initial.contiguous()
    launch_pass(segment_count, lane_count, initial, out, sizes, argmax)
    return ReducedTensors(out, sizes, argmax)


@register_kernel(primitives.reduce_groups)
def reduce_groups(
    run: Run,
    values: Tensor,
    group_index: Tensor,
    group_count: int,
    reduction: ReductionWithMin,
    *,
    row_index: Tensor | None = None,
    initial: Tensor | None = None,
    with_argmax: bool = False,
) -> ReducedTensors:
    segments = sort_by_group(run, group_index, group_count)
    operands = Operands(None if row_index is None else row_index.contiguous())
    return reduce_sorted(run, values, segments, reduction, operands, initial, with_argmax)


@register_kernel(primitives.reduce_segments, accepts_half=True)
def reduce_segments(
    run: Run, values: Tensor, ptr: Tensor, reduction: ReductionWithMin, with_argmax: bool
) -> ReducedTensors:
    segments = Segments(ptr.contiguous(), None, len(values))
    return reduce_sorted(run, values, segments, reduction, with_argmax=with_argmax)
