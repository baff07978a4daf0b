"""Kernel maps rearranged for the matrix products, and cached for as long as their table exists."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.triton.launch import allocate, launch, reserve

# The outputs whose pairs are compacted together.
CHUNK_SIZE = 2048

_KEY_BLOCK_SIZE = 256
_TAP_BLOCK_SIZE = 32
# The bits of a sort key that record which groups of consecutive taps a row uses.
_GROUP_COUNT = 9

_CACHE: Any = WeakIdKeyDictionary()


class Tiles(NamedTuple):
    """The outputs in tiles of T rows. Each tile lists only the taps that some row of it uses.

    Tile i has `taps[i, 0]` steps. Step j reads the feature rows `input_rows[i, j]` [T] through tap
    `taps[i, 1 + j]`, for the result rows `output_rows[i]` [T]. An absent row is -1.
    """

    taps: Tensor
    input_rows: Tensor
    output_rows: Tensor


class PairLists(NamedTuple):
    """Tap t connects `counts[c, t]` pairs in chunk c of the outputs.

    Their rows are at the start of `input_rows[c, t]` and of `output_rows[c, t]`.
    """

    counts: Tensor
    input_rows: Tensor
    output_rows: Tensor


@triton.jit(do_not_specialize=["output_count"])
def _compute_mask_keys_kernel(
    table,
    keys,
    output_count,
    tap_count,
    group_count: tl.constexpr,
    block: tl.constexpr,
):
    """Order the rows by the groups of taps that they use, and then by their first taps' mask.

    Both masks are read as Gray codes, so that adjacent keys differ in one tap or one group.
    """
    output = tl.program_id(0) * block + tl.arange(0, block)
    tap_bits: tl.constexpr = 31 - group_count
    pointers, key = table + output, tl.zeros([block], tl.int32)
    for tap in tl.range(tap_count, loop_unroll_factor=9):
        group_bit = 1 << (30 - tap // ((tap_count + group_count - 1) // group_count))
        tap_bit = (1 << (tap_bits - 1)) >> tl.minimum(tap, tap_bits)
        is_used = tl.load(pointers, output < output_count, other=-1) >= 0
        key |= tl.where(is_used, group_bit | tap_bit, 0)
        pointers += output_count
    for step in tl.static_range(5):
        key ^= key >> (1 << step)
    tl.store(keys + output, key, output < output_count)


@triton.jit(do_not_specialize=["output_count"])
def _build_tiles_kernel(
    table,
    input_rows,
    output_rows,
    order,
    tile_taps,
    tile_inputs,
    tile_outputs,
    output_count,
    tap_count,
    tile_size: tl.constexpr,
    tap_block: tl.constexpr,
):
    tile, lane = tl.program_id(0).to(tl.int64), tl.arange(0, tile_size)
    position = tile * tile_size + lane
    mask = position < output_count
    output = position if order is None else tl.load(order + position, mask, other=0)
    tl.store(tile_outputs + position, tl.load(output_rows + output, mask, other=-1))
    taps = tile_taps + tile * (tap_count + 1)
    step_count = 0
    for first_tap in range(0, tap_count, tap_block):
        tap = first_tap + tl.arange(0, tap_block)
        pointers = table + tap.to(tl.int64)[:, None] * output_count + output[None, :]
        index = tl.load(pointers, (tap < tap_count)[:, None] & mask[None, :], other=-1)
        rows = tl.load(input_rows + index, index >= 0, other=-1)
        is_used = tl.max(index, 1) >= 0
        step = step_count + tl.cumsum(is_used.to(tl.int32), 0) - 1
        tl.store(taps + 1 + step, tap, is_used)
        offsets = (tile * tap_count + step)[:, None] * tile_size + lane[None, :]
        tl.store(tile_inputs + offsets, rows, is_used[:, None])
        step_count += tl.sum(is_used.to(tl.int32), 0)
    tl.store(taps, step_count)


@triton.jit(do_not_specialize=["output_count"])
def _compact_pairs_kernel(
    table,
    input_rows,
    output_rows,
    counts,
    pair_inputs,
    pair_outputs,
    output_count,
    tap_count,
    capacity,
    chunk_size: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    output = program // tap_count * chunk_size + tl.arange(0, chunk_size)
    index = tl.load(table + program % tap_count * output_count + output, output < output_count, -1)
    mask = index >= 0
    offsets = program * capacity + tl.cumsum(mask.to(tl.int32), 0) - 1
    tl.store(pair_inputs + offsets, tl.load(input_rows + index, mask), mask)
    tl.store(pair_outputs + offsets, tl.load(output_rows + output, mask), mask)
    tl.store(counts + program, tl.sum(mask.to(tl.int32), 0))


def get_tiles(run: Run, kernel_map: Any, tile_size: int, sort_by_mask: bool) -> Tiles:
    """Return the tiles of `kernel_map`. The order of the rows does not change any row's result."""
    cache = _CACHE.setdefault(kernel_map.table, {})
    tiles = cache.get((tile_size, True)) or cache.get((tile_size, sort_by_mask))
    if tiles is None:
        order = _sort_by_mask(run, kernel_map.table) if sort_by_mask else None
        tiles = cache[tile_size, sort_by_mask] = _build_tiles(run, kernel_map, order, tile_size)
    return tiles


def get_pair_lists(run: Run, kernel_map: Any) -> PairLists:
    cache = _CACHE.setdefault(kernel_map.table, {})
    if PairLists not in cache:
        tap_count, output_count = kernel_map.table.shape
        # A multiple of 16, so that the kernels have one specialization for every output count.
        capacity = min(ceil_div(output_count, 16) * 16, CHUNK_SIZE)
        counts = allocate(run, (ceil_div(output_count, CHUNK_SIZE), tap_count), torch.int32)
        shape = (*counts.shape, capacity)
        lists = PairLists(counts, *(allocate(run, shape, torch.int32) for _ in range(2)))
        arguments = *kernel_map, *lists, output_count, tap_count, capacity, CHUNK_SIZE
        task_count = counts.numel() * CHUNK_SIZE
        launch(run, _compact_pairs_kernel, task_count, CHUNK_SIZE, *arguments, num_warps=8)
        cache[PairLists] = lists
    return cache[PairLists]


def _sort_by_mask(run: Run, table: Tensor) -> Tensor:
    """Return an order of the outputs in which adjacent rows use similar sets of taps."""
    tap_count, output_count = table.shape
    keys = allocate(run, output_count, torch.int32)
    arguments = table, keys, output_count, tap_count, _GROUP_COUNT, _KEY_BLOCK_SIZE
    launch(run, _compute_mask_keys_kernel, output_count, _KEY_BLOCK_SIZE, *arguments)
    reserve(run, output_count, torch.int64, copies=3)
    return keys.argsort(stable=True)


def _build_tiles(run: Run, kernel_map: Any, order: Tensor | None, tile_size: int) -> Tiles:
    tap_count, output_count = kernel_map.table.shape
    tile_count = ceil_div(output_count, tile_size)
    tiles = Tiles(
        allocate(run, (tile_count, tap_count + 1), torch.int32),
        allocate(run, (tile_count, tap_count, tile_size), torch.int32),
        allocate(run, (tile_count, tile_size), torch.int32),
    )
    arguments = *kernel_map, order, *tiles, output_count, tap_count, tile_size, _TAP_BLOCK_SIZE
    launch(run, _build_tiles_kernel, output_count, tile_size, *arguments)
    return tiles
