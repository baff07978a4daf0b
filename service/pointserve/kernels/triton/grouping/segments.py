"""Conversions between a group index and segments, the sorted list of each group's members."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.arrays import INT32_MAX
from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.tiles import BLOCK_SIZE, get_block_indices, load_index
from pointserve.kernels.triton.launch import (
    allocate,
    launch,
    register_kernel,
    reserve,
)
from pointserve.operators.grouping import primitives


class Segments(NamedTuple):
    """Group j has the members `order[ptr[j]:ptr[j + 1]]`, ascending. No `order` is the identity."""

    ptr: Tensor
    order: Tensor | None
    member_count: int


def sort_keys(run: Run, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return `keys` in ascending order, and their stable argsort."""
    reserve(run, keys.numel(), torch.int64, copies=4)
    sorted_keys, order = torch.sort(keys, stable=True)
    return sorted_keys, order


def sort_by_group(run: Run, group_index: Tensor, group_count: int) -> Segments:
    """Return the segments of `group_index`. An index out of range belongs to no segment."""
    keys, order = sort_keys(run, group_index)
    reserve(run, group_count + 1, torch.int64, copies=2)
    dtype = keys.dtype if group_count <= INT32_MAX else torch.int64
    groups = torch.arange(group_count + 1, dtype=dtype, device=keys.device)
    return Segments(torch.searchsorted(keys, groups), order, keys.numel())


@triton.jit(do_not_specialize=["row_count", "group_count"])
def _count_members_kernel(group_index, sizes, row_count, group_count, block_size: tl.constexpr):
    row = get_block_indices(block_size)
    group, is_member = load_index(group_index, 1, row, row < row_count, group_count)
    tl.atomic_add(sizes + group, 1, is_member, sem="relaxed")


@register_kernel(primitives.compute_group_sizes)
def compute_group_sizes(run: Run, group_index: Tensor, group_count: int) -> Tensor:
    sizes, row_count = allocate(run, group_count, torch.int32).zero_(), group_index.numel()
    arguments = (group_index.contiguous(), sizes, row_count, group_count)
    launch(run, _count_members_kernel, row_count, BLOCK_SIZE, *arguments, block_size=BLOCK_SIZE)
    return sizes


@triton.jit(do_not_specialize=["row_count", "group_count"])
def _rank_members_kernel(
    group_index, ptr, order, ranks, sizes, row_count, group_count, block_size: tl.constexpr
):
    position = get_block_indices(block_size)
    row, is_row = load_index(order, 1, position, position < row_count, row_count)
    group, is_member = load_index(group_index, 1, row, is_row, group_count)
    rank = position - tl.load(ptr + group, is_member, 0)
    tl.store(ranks + row, tl.where(is_member, rank, -1), is_row)
    is_group = position < group_count
    size = tl.load(ptr + position + 1, is_group, 0) - tl.load(ptr + position, is_group, 0)
    tl.store(sizes + position, size, is_group)


@register_kernel(primitives.rank_within_groups)
def rank_within_groups(run: Run, group_index: Tensor, group_count: int) -> tuple[Tensor, Tensor]:
    ptr, order, row_count = sort_by_group(run, group_index, group_count)
    ranks, sizes = allocate(run, row_count, torch.int32), allocate(run, group_count, torch.int32)
    arguments = (group_index.contiguous(), ptr, order, ranks, sizes, row_count, group_count)
    task_count = max(row_count, group_count)
    launch(run, _rank_members_kernel, task_count, BLOCK_SIZE, *arguments, block_size=BLOCK_SIZE)
    return ranks, sizes


@triton.jit
def find_segments(ptr, segment_count, position):
    """Return the segment that contains each position, or -1, by binary search."""
    segment = tl.zeros_like(position)
    length = tl.cast(segment_count, tl.int64) + 1
    while length > 1:
        half = length // 2
        segment = tl.where(tl.load(ptr + segment + half) <= position, segment + half, segment)
        length -= half
    return tl.where((tl.load(ptr + segment) <= position) & (segment < segment_count), segment, -1)


@triton.jit(do_not_specialize=["row_count", "group_count"])
def _expand_ptr_kernel(ptr, group_index, row_count, group_count, block_size: tl.constexpr):
    row = get_block_indices(block_size)
    tl.store(group_index + row, find_segments(ptr, group_count, row), row < row_count)


@register_kernel(primitives.expand_ptr)
def expand_ptr(run: Run, ptr: Tensor, row_count: int) -> Tensor:
    group_index = allocate(run, row_count, torch.int32)
    arguments = (ptr.contiguous(), group_index, row_count, ptr.numel() - 1)
    launch(run, _expand_ptr_kernel, row_count, BLOCK_SIZE, *arguments, block_size=BLOCK_SIZE)
    return group_index
