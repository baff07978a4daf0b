"""Building kernel maps, by binary search in the sorted sites."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.launch import (
    allocate,
    allocate_filled,
    launch,
    register_kernel,
    reserve,
)
from pointserve.kernels.triton.sparse_conv.sorting import load_columns, pack_words
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.geometry import Geometry

_MATCH_BLOCK_SIZE = 256
_TRANSPOSE_BLOCK_SIZE = 512


@triton.jit
def _load_key(columns, site_count, index):
    batch, c0, c1, c2 = load_columns(columns, site_count, index, index < site_count)
    return pack_words(batch, c0), pack_words(c1, c2)


@triton.jit
def _apply_tap(output, tap, axis):
    """Return the input coordinate that `output` reads, and whether it is a non-negative int32."""
    _, stride, padding, dilation = axis
    coordinate = output.to(tl.int64) * stride + tap.to(tl.int64) * dilation - padding
    return coordinate, (coordinate >> 31) == 0


@triton.jit(do_not_specialize=["input_count", "output_count", "search_count", "step_count"])
def _match_kernel(
    inputs,
    outputs,
    table,
    input_count,
    output_count,
    search_count,
    step_count,
    taps_per_search,
    axis0,
    axis1,
    axis2,
    block: tl.constexpr,
):
    """Search once per output and per `taps_per_search` taps, which read consecutive cells."""
    task = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    mask = task < search_count
    output = task % output_count
    first_tap = (task // output_count).to(tl.int32) * taps_per_search
    batch, o0, o1, o2 = load_columns(outputs, output_count, output, mask)
    line = first_tap // axis2[0]
    c0, is_valid0 = _apply_tap(o0, line // axis1[0], axis0)
    c1, is_valid1 = _apply_tap(o1, line % axis1[0], axis1)
    c2, _ = _apply_tap(o2, first_tap % axis2[0], axis2)
    high, low = pack_words(batch, c0), pack_words(c1, tl.maximum(c2, 0))

    # After the loop, `index` is the number of inputs below the key (high, low).
    index = tl.zeros([block], tl.int32)
    for step in range(step_count):
        candidate = index + (1 << (step_count - 1 - step))
        site_high, site_low = _load_key(inputs, input_count, candidate - 1)
        is_below = (site_high < high) | ((site_high == high) & (site_low < low))
        index = tl.where(is_below & (candidate <= input_count), candidate, index)

    for offset in range(taps_per_search):
        site_high, site_low = _load_key(inputs, input_count, index)
        is_valid = is_valid0 & is_valid1 & (((c2 + offset) >> 31) == 0) & (index < input_count)
        is_match = is_valid & (site_high == high) & (site_low == pack_words(c1, c2 + offset))
        pointers = table + (first_tap + offset).to(tl.int64) * output_count + output
        tl.store(pointers, tl.where(is_match, index, -1), mask)
        index += is_match.to(tl.int32)


@triton.jit(do_not_specialize=["entry_count", "input_count", "output_count"])
def _transpose_kernel(
    table, transposed, entry_count, input_count, output_count, block: tl.constexpr
):
    entry = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    index = tl.load(table + entry, entry < entry_count, other=-1)
    tap = entry // output_count
    tl.store(transposed + tap * input_count + index, entry - tap * output_count, index >= 0)


@register_kernel(primitives.build_kernel_map)
def build_kernel_map(run: Run, inputs: Tensor, outputs: Tensor, geometry: Geometry) -> Tensor:
    input_count, output_count = inputs.shape[1], outputs.shape[1]
    table = allocate(run, (geometry.tap_count, output_count), torch.int32)
    taps_per_search = geometry.kernel[2] if geometry.dilation[2] == 1 else 1
    search_count = table.numel() // taps_per_search
    launch(
        run,
        _match_kernel,
        search_count,
        _MATCH_BLOCK_SIZE,
        *(inputs, outputs, table, input_count, output_count),
        *(search_count, input_count.bit_length(), taps_per_search),
        *zip(*geometry, strict=True),
        _MATCH_BLOCK_SIZE,
    )
    return table


@register_kernel(primitives.transpose_table)
def transpose_table(run: Run, table: Tensor, input_count: int) -> Tensor:
    (tap_count, output_count), block = table.shape, _TRANSPOSE_BLOCK_SIZE
    transposed = allocate_filled(run, (tap_count, input_count), -1, torch.int32)
    arguments = table, transposed, table.numel(), input_count, output_count, block
    launch(run, _transpose_kernel, table.numel(), block, *arguments)
    return transposed


@register_kernel(primitives.expand_submanifold_map)
def expand_submanifold_map(
    run: Run, table: Tensor, site_index: Tensor, order: Tensor, for_gradient: bool
) -> Any:
    (tap_count, site_count), row_count = table.shape, len(order)
    reserve(run, (tap_count + 8, row_count), torch.int32)
    sites = site_index.index_select(0, order)
    expanded = table.index_select(1, sites)
    # There are at least as many rows as sites.
    positions = torch.arange(row_count, dtype=torch.int32, device=order.device)
    if for_gradient:
        expanded[:, 1:].masked_fill_(sites[1:] == sites[:-1], -1)
        site_rows = positions[:site_count] + row_count
    else:
        site_rows = order.index_select(0, torch.searchsorted(sites, positions[:site_count]))
    expanded[tap_count // 2] = positions + site_count
    return primitives.KernelMap._make((expanded, torch.cat([site_rows, order]), order))
