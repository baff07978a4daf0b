"""The adjoints of the reductions: gathering a group's row, and routing to an argmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.arrays import INT32_MAX
from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.reduction import reduce_groups
from pointserve.kernels.triton.grouping.tiles import (
    BLOCK_SIZE,
    TILE_SIZE,
    choose_channel_block,
    divide_exactly,
    get_block_indices,
    get_channel_grid,
    get_tile_indices,
    load_index,
    widen_half,
)
from pointserve.kernels.triton.launch import (
    allocate,
    allocate_flag,
    launch,
    read_sizes,
    register_kernel,
)
from pointserve.operators.grouping import primitives

_SIGNED_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def view_as_signed(tensor: Tensor) -> Tensor:
    """Return a view of the bits of `tensor` as signed integers of the same size."""
    return tensor.view(_SIGNED_DTYPES[tensor.itemsize])


@triton.jit(do_not_specialize=["row_count", "group_count"])
def _gather_rows_kernel(
    values,
    group_index,
    sizes,
    out,
    row_count,
    group_count,
    channel_count,
    row_block: tl.constexpr,
    channel_block: tl.constexpr,
):
    row, channel = get_tile_indices(row_block, channel_block)
    row, channel = row[:, None], channel[None, :]
    group, is_member = load_index(group_index, 1, row, row < row_count, group_count)
    is_channel = channel < channel_count
    value = tl.load(values + group * channel_count + channel, is_member & is_channel, 0)
    if sizes is not None:
        size = widen_half(tl.load(sizes + group, is_member, 1))
        value = divide_exactly(widen_half(value), tl.where(size < 1, 1, size))
    tl.store(out + row * channel_count + channel, value, (row < row_count) & is_channel)


@register_kernel(primitives.gather_groups)
def gather_groups(
    run: Run, values: Tensor, group_index: Tensor, sizes: Tensor | None = None
) -> Tensor:
    row_count, (group_count, channel_count) = group_index.numel(), values.shape
    target = out = allocate(run, (row_count, channel_count), values.dtype)
    source = values.contiguous()
    if not values.is_floating_point():
        source, target = view_as_signed(source), view_as_signed(out)
    channel_block = choose_channel_block(channel_count)
    row_block = TILE_SIZE // channel_block
    launch(
        run,
        _gather_rows_kernel,
        row_count,
        row_block,
        *(source, group_index.contiguous(), None if sizes is None else sizes.contiguous(), target),
        *(row_count, group_count, channel_count),
        row_block=row_block,
        channel_block=channel_block,
        extra_grid=get_channel_grid(channel_count, channel_block),
    )
    return out


@register_kernel(primitives.clear_ungrouped_rows)
def clear_ungrouped_rows(run: Run, values: Tensor, group_index: Tensor) -> Tensor:
    return values.masked_fill_((group_index < 0)[:, None], 0)


@triton.jit(do_not_specialize=["element_count", "group_count", "row_count"])
def _route_to_argmax_kernel(
    values,
    argmax,
    out_bits,
    targets,
    has_collision,
    element_count,
    group_count,
    row_count,
    channel_count,
    block_size: tl.constexpr,
):
    """Store each nonzero value at its target, and flag a target that receives more than one."""
    element = get_block_indices(block_size)
    mask = element < element_count
    row, is_routed = load_index(argmax, 1, element, mask, row_count)
    value = tl.load(values + element, is_routed, 0)
    is_routed &= value != 0
    sample = element // channel_count // group_count
    target = (sample * row_count + row) * channel_count + element % channel_count
    tl.store(targets + element, tl.where(is_routed, target, -1), mask)
    bits = value.to(out_bits.dtype.element_ty, bitcast=True)
    previous_bits = tl.atomic_xchg(out_bits + target, bits, is_routed, sem="relaxed")
    tl.store(has_collision, 1, tl.max((is_routed & (previous_bits != 0)).to(tl.int32)) > 0)


@register_kernel(primitives.add_at_argmax)
def add_at_argmax(run: Run, values: Tensor, argmax: Tensor, row_count: int) -> Tensor:
    values, (batch_size, group_count, channel_count) = values.contiguous(), values.shape
    out = allocate(run, (batch_size, row_count, channel_count), values.dtype).zero_()
    element_count = values.numel()
    targets = allocate(run, element_count, torch.int32 if out.numel() < INT32_MAX else torch.int64)
    has_collision = allocate_flag(run)
    launch(
        run,
        _route_to_argmax_kernel,
        element_count,
        BLOCK_SIZE,
        *(values, argmax.contiguous(), view_as_signed(out), targets, has_collision),
        *(element_count, group_count, row_count, channel_count),
        block_size=BLOCK_SIZE,
    )
    # The argmax of a scatter has no repeated target, and then nothing needs to be sorted.
    if not read_sizes(run, has_collision)[0]:
        return out
    return reduce_groups(run, values.view(-1, 1), targets, out.numel(), "sum").values.view_as(out)
