"""Unique rows of coordinates, by sorting one 64-bit key per row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.segments import Segments, sort_keys
from pointserve.kernels.triton.grouping.tiles import BLOCK_SIZE, get_block_indices
from pointserve.kernels.triton.launch import (
    allocate,
    launch,
    read_sizes,
    register_kernel,
)
from pointserve.operators.grouping import primitives

# The widths of a key's fields are fixed, since reading the coordinates' bounds would synchronize.
_KEY_BITS = tl.constexpr(62)
# By column count, the bits of each column after the first, which has the remaining ones.
_COLUMN_BITS = {1: 31, 2: 31, 3: 21, 4: 17}
# The key of a row that does not fit these widths. It sorts last.
_OVERFLOW_KEY = tl.constexpr(1 << 62)


@triton.jit(do_not_specialize=["row_count"])
def _pack_rows_kernel(
    rows,
    keys,
    row_count,
    column_count: tl.constexpr,
    column_bits: tl.constexpr,
    block_size: tl.constexpr,
):
    row = get_block_indices(block_size)
    key = tl.load(rows + row * column_count, row < row_count, 0).to(tl.int64)
    is_dropped = key < 0
    excess_bits = key >> (_KEY_BITS - column_bits * (column_count - 1))
    for column in tl.static_range(1, column_count):
        coordinate = tl.load(rows + row * column_count + column, row < row_count, 0).to(tl.int64)
        is_dropped |= coordinate < 0
        excess_bits |= coordinate >> column_bits
        key = key << column_bits | coordinate
    key = tl.where(excess_bits == 0, key, _OVERFLOW_KEY)
    tl.store(keys + row, tl.where(is_dropped, -1, key), row < row_count)


@triton.jit(do_not_specialize=["row_count"])
def _mark_first_members_kernel(keys, is_first, row_count, block_size: tl.constexpr):
    position = get_block_indices(block_size)
    mask = position < row_count
    previous_key = tl.load(keys + position - 1, mask & (position > 0), -1)
    tl.store(is_first + position, tl.load(keys + position, mask, -1) != previous_key, mask)


@triton.jit(do_not_specialize=["row_count"])
def _write_groups_kernel(
    rows,
    order,
    group_numbers,
    unique_rows,
    group_index,
    ptr,
    row_count,
    column_count: tl.constexpr,
    block_size: tl.constexpr,
):
    position = get_block_indices(block_size)
    mask = position < row_count
    row = tl.load(order + position, mask, 0)
    group = tl.load(group_numbers + position, mask, 0) - 1
    is_first = mask & (tl.load(group_numbers + position - 1, mask & (position > 0), 0) == group)
    tl.store(group_index + row, group, mask)
    tl.store(ptr + group, position, is_first)
    tl.store(ptr + group + 1, position + 1, position == row_count - 1)
    for column in tl.static_range(column_count):
        coordinate = tl.load(rows + row * column_count + column, is_first)
        tl.store(unique_rows + group * column_count + column, coordinate, is_first)


def _number_groups(run: Run, rows: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return the rows' order, their groups from 1 (0 if dropped) in that order, and the count."""
    row_count, column_count = rows.shape
    keys = allocate(run, row_count, torch.int64)
    constants = (column_count, _COLUMN_BITS[column_count], BLOCK_SIZE)
    launch(run, _pack_rows_kernel, row_count, BLOCK_SIZE, rows, keys, row_count, *constants)
    sorted_keys, order = sort_keys(run, keys)
    arguments = (sorted_keys, keys, row_count)
    launch(
        run, _mark_first_members_kernel, row_count, BLOCK_SIZE, *arguments, block_size=BLOCK_SIZE
    )
    group_numbers = keys.cumsum_(0)
    group_count, max_key = read_sizes(run, group_numbers[-1], sorted_keys[-1])
    if max_key != _OVERFLOW_KEY.value:
        return order, group_numbers, group_count
    # Two columns always fit a key, and the group index of a pair of columns preserves their order.
    halves = [group_rows(run, half)[1] for half in rows.split(2, dim=1)]
    return _number_groups(run, torch.stack(halves, dim=1))


def sort_unique_rows(run: Run, rows: Tensor) -> tuple[Tensor, Tensor, Segments]:
    """Return the results of `group_rows`, and the groups' segments."""
    rows, (row_count, column_count) = rows.contiguous(), rows.shape
    group_index = allocate(run, row_count, torch.int32)
    if not row_count:
        return rows.clone(), group_index, Segments(group_index.new_zeros(1), None, 0)
    order, group_numbers, group_count = _number_groups(run, rows)
    unique_rows = allocate(run, (group_count, column_count), torch.int32)
    ptr = allocate(run, group_count + 1, torch.int64)
    arguments = (rows, order, group_numbers, unique_rows, group_index, ptr, row_count)
    launch(run, _write_groups_kernel, row_count, BLOCK_SIZE, *arguments, column_count, BLOCK_SIZE)
    return unique_rows, group_index, Segments(ptr, order, row_count)


@register_kernel(primitives.group_rows)
def group_rows(run: Run, rows: Tensor) -> tuple[Tensor, Tensor]:
    return sort_unique_rows(run, rows)[:2]
