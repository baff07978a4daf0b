"""Sorting and checking sites, without a synchronization.

A site's sort key is two int64 words, so the sort needs no bounds on the coordinates.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.launch import (
    allocate,
    allocate_flag,
    launch,
    register_kernel,
    reserve,
)
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.geometry import pad_to_3d

_BLOCK_SIZE = 512


@triton.jit
def pack_words(first, second):
    """Return an int64 whose order is the lexicographic order of two int32 coordinates."""
    return (first.to(tl.int64) << 32) + second


@triton.jit
def load_columns(columns, site_count, index, mask):
    """Return the four coordinates of the sites `index` in `columns` [4,site_count]."""
    pointers = columns + index
    return (
        tl.load(pointers, mask, other=0),
        tl.load(pointers + site_count, mask, other=0),
        tl.load(pointers + site_count + site_count, mask, other=0),
        tl.load(pointers + site_count + site_count + site_count, mask, other=0),
    )


@triton.jit
def store_columns(columns, site_count, index, batch, c0, c1, c2, mask):
    pointers = columns + index
    tl.store(pointers, batch, mask)
    tl.store(pointers + site_count, c0, mask)
    tl.store(pointers + site_count + site_count, c1, mask)
    tl.store(pointers + site_count + site_count + site_count, c2, mask)


@triton.jit
def _load_rows(indices, row, mask, width: tl.constexpr):
    """Return the four coordinates of `indices[row]`, with c0 = 0 if `width` is 3."""
    pointers = indices + row.to(tl.int64) * width
    return (
        tl.load(pointers, mask, other=0),
        tl.load(pointers + 1, mask & (width == 4), other=0),
        tl.load(pointers + (width - 2), mask, other=0),
        tl.load(pointers + (width - 1), mask, other=0),
    )


@triton.jit(do_not_specialize=["row_count"])
def _pack_sites_kernel(indices, high, low, row_count, width: tl.constexpr, block: tl.constexpr):
    row = tl.program_id(0) * block + tl.arange(0, block)
    batch, c0, c1, c2 = _load_rows(indices, row, row < row_count, width)
    tl.store(high + row, pack_words(batch, c0), row < row_count)
    tl.store(low + row, pack_words(c1, c2), row < row_count)


@triton.jit(do_not_specialize=["row_count"])
def _gather_sites_kernel(
    indices,
    low_order,
    high_order,
    columns,
    order,
    repeat_count,
    row_count,
    width: tl.constexpr,
    block: tl.constexpr,
):
    """Compose the orders of the two sorts, and count the sites that equal their predecessor."""
    index = tl.program_id(0) * block + tl.arange(0, block)
    mask = index < row_count
    row = tl.load(low_order + tl.load(high_order + index, mask, other=0))
    batch, c0, c1, c2 = _load_rows(indices, row, mask, width)
    tl.store(order + index, row, mask)
    store_columns(columns, row_count, index, batch, c0, c1, c2, mask)

    mask &= index > 0
    previous_row = tl.load(low_order + tl.load(high_order + index - 1, mask, other=0))
    previous_batch, p0, p1, p2 = _load_rows(indices, previous_row, mask, width)
    is_repeat = mask & (batch == previous_batch) & (c0 == p0) & (c1 == p1) & (c2 == p2)
    count = tl.sum(is_repeat.to(tl.int32), 0)
    tl.atomic_add(repeat_count, count, count > 0, sem="relaxed")


@triton.jit(do_not_specialize=["site_count", "size0", "size1", "size2"])
def _check_grid_kernel(columns, flag, site_count, size0, size1, size2, block: tl.constexpr):
    index = tl.program_id(0) * block + tl.arange(0, block)
    _, c0, c1, c2 = load_columns(columns, site_count, index, index < site_count)
    is_outside = (c0 >= size0) | (c1 >= size1) | (c2 >= size2)
    tl.store(flag, 1, tl.max(is_outside.to(tl.int32), 0) > 0)


@register_kernel(primitives.sort_sites)
def sort_sites(run: Run, indices: Tensor) -> Any:
    """Sort `indices` stably, by the low word and then by the high word."""
    (row_count, width), indices = indices.shape, indices.contiguous()
    high, low = allocate(run, row_count, torch.int64), allocate(run, row_count, torch.int64)
    grid, options = (row_count, _BLOCK_SIZE), (row_count, width, _BLOCK_SIZE)
    launch(run, _pack_sites_kernel, *grid, indices, high, low, *options)
    reserve(run, row_count, torch.int64, copies=6)
    low_order = low.argsort(stable=True)
    high_order = high.index_select(0, low_order).argsort(stable=True)
    columns = allocate(run, (4, row_count), torch.int32)
    result = columns, allocate(run, row_count, torch.int32), allocate_flag(run)
    launch(run, _gather_sites_kernel, *grid, indices, low_order, high_order, *result, *options)
    return primitives.SortedSites._make(result)


@register_kernel(primitives.require_distinct_sites)
def require_distinct_sites(run: Run, name: str, indices: Tensor, repeat_count: Tensor) -> Tensor:
    return repeat_count


@register_kernel(primitives.require_sites_in_grid)
def require_sites_in_grid(
    run: Run, name: str, indices: Tensor, columns: Tensor, spatial_shape: tuple[int, ...]
) -> Tensor:
    flag, site_count = allocate_flag(run), len(indices)
    arguments = columns, flag, site_count, *pad_to_3d(spatial_shape), _BLOCK_SIZE
    launch(run, _check_grid_kernel, site_count, _BLOCK_SIZE, *arguments)
    return flag
