"""Copying each voxel's first points into its slots, and the adjoint."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.gather import gather_groups
from pointserve.kernels.triton.grouping.segments import rank_within_groups, sort_by_group
from pointserve.kernels.triton.grouping.tiles import (
    TILE_SIZE,
    choose_channel_block,
    get_channel_grid,
    get_tile_indices,
)
from pointserve.kernels.triton.launch import allocate, launch, register_kernel, reserve
from pointserve.operators.voxels import primitives


@triton.jit(do_not_specialize=["slot_count", "capacity"])
def _pack_groups_kernel(
    values,
    ptr,
    order,
    packed,
    sizes,
    slot_count,
    capacity,
    channel_count,
    slot_block: tl.constexpr,
    channel_block: tl.constexpr,
):
    slot, channel = get_tile_indices(slot_block, channel_block)
    slot, channel = slot[:, None], channel[None, :]
    mask = slot < slot_count
    group, rank = slot // capacity, slot % capacity
    start = tl.load(ptr + group, mask, 0)
    size = tl.load(ptr + group + 1, mask, 0) - start
    tl.store(sizes + group + channel, tl.minimum(size, capacity), mask & (rank + channel == 0))
    row = tl.load(order + start + rank, rank < size, -1)
    is_channel = channel < channel_count
    value = tl.load(values + row * channel_count + channel, (row >= 0) & is_channel, 0)
    tl.store(packed + slot * channel_count + channel, value, mask & is_channel)


@register_kernel(primitives.pack_groups)
def pack_groups(
    run: Run, values: Tensor, group_index: Tensor, group_count: int, capacity: int
) -> tuple[Tensor, Tensor]:
    channel_count, slot_count = values.shape[1], group_count * capacity
    packed = allocate(run, (group_count, capacity, channel_count), values.dtype)
    sizes = allocate(run, group_count, torch.int32)
    if not slot_count:
        return packed, sizes.zero_()
    ptr, order, _ = sort_by_group(run, group_index, group_count)
    channel_block = choose_channel_block(channel_count)
    slot_block = TILE_SIZE // channel_block
    launch(
        run,
        _pack_groups_kernel,
        slot_count,
        slot_block,
        *(values, ptr, order, packed, sizes),
        *(slot_count, capacity, channel_count, slot_block, channel_block),
        extra_grid=get_channel_grid(channel_count, channel_block),
    )
    return packed, sizes


@register_kernel(primitives.unpack_groups)
def unpack_groups(run: Run, packed: Tensor, group_index: Tensor) -> Tensor:
    group_count, capacity, _ = packed.shape
    ranks, _ = rank_within_groups(run, group_index, group_count)
    reserve(run, len(group_index), torch.int32, copies=4)
    slots = torch.where((ranks >= 0) & (ranks < capacity), group_index * capacity + ranks, -1)
    return gather_groups(run, packed.flatten(0, 1), slots)
