"""The matrix products of all convolutions, and of the gradients of their features.

They are output-stationary: a block of outputs stays in cache for all taps, and the inputs are read
in place, without a gather.
"""

import math
import threading

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div, choose_tile_size
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    LINE_BYTES,
    SET_BITS,
    allocate_aligned,
    convert,
    count_bits,
    int64,
    load,
    load_first,
    load_first_as,
    load_vector,
    make_prefix_mask,
    pack_mask,
    prefetch,
    store,
    store_first,
)
from pointserve.kernels.numba.sparse_conv.microkernels import (
    DENSE_ROWS,
    MASK_BITS,
    WIDTH_64,
    PanelLayout,
    choose_panel_layout,
    load_row_offsets,
    run_dense_microkernel,
    run_sparse_microkernel,
)
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.primitives import KernelMap

# The outputs per block: enough to reuse each tap's weights, while the sums stay in the L2 cache.
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 256, 512
# In pairs, and at most the `DENSE_ROWS` that pad them.
_PREFETCH_DISTANCE = 2
# Estimates for tile sizes. A core does about 50 multiply-adds per ns, and in a LiDAR scan about
# one table entry in four is a pair.
NS_PER_TABLE_ENTRY = 1
NS_PER_WEIGHT = 1 / 200
_NS_PER_OUTPUT_ELEMENT = 1 / 4
_NS_PER_PACKED_WEIGHT = 1 / 3
_NS_PER_MASK = 12


@primitives.convolve.register("numba")
def convolve(
    run: Run,
    features: Array,
    kernel_map: KernelMap | None,
    weight: Array,
    bias: Array | None,
    flip_taps: bool = False,
) -> Array:
    kernel_map = kernel_map or primitives.create_identity_map(run, len(features))
    (tap_count, _, c_out), output_count = weight.shape, len(kernel_map.output_rows)
    out = run.empty((output_count, c_out), features.dtype)
    layout = choose_panel_layout(run, features, weight, tap_count)
    packed = _pack_weight(run, weight, layout, flip_taps)
    padded_bias = np.zeros(layout.panel_count * layout.width, out.dtype)
    padded_bias[:c_out] = 0 if bias is None else bias
    tile_size = _choose_tile_rows(run, output_count, weight)
    block_rows = ceil_div(tile_size, ceil_div(tile_size, _MAX_BLOCK_ROWS))
    run.reserve((run.thread_count, block_rows + 2, len(padded_bias)), out.dtype)
    masks = _find_nonzeros(run, features) if layout.is_sparse else None
    arguments = (features, masks, *kernel_map, packed, padded_bias, out)
    buffers = threading.local()

    def convolve_tile(start: int, stop: int) -> None:
        if not hasattr(buffers, "sums"):
            buffers.sums = allocate_aligned((block_rows + 1, len(padded_bias)), out.dtype)
            buffers.sums[:] = padded_bias
            buffers.pairs = np.empty((3, block_rows + LANES), np.int64)
        _convolve_blocks(start, stop, *arguments, buffers.sums, buffers.pairs)

    run.tiles("multiply", output_count, tile_size, convolve_tile)
    return out


def _choose_tile_rows(run: Run, output_count: int, weight: Array) -> int:
    """Each tile reads the whole weight, so it is smaller than a block only to occupy the threads.

    No sum depends on the tiles, so their size may follow the thread count.
    """
    tap_count, _, c_out = weight.shape
    ns_per_row = NS_PER_TABLE_ENTRY * tap_count + NS_PER_WEIGHT * weight.size
    ns_per_row += _NS_PER_OUTPUT_ELEMENT * c_out
    # A power of two, which the usual thread counts divide.
    block_count = 1 << (output_count // _MIN_BLOCK_ROWS).bit_length() >> 1
    min_tile_size = ceil_div(output_count, max(block_count, 2 * run.thread_count))
    return max(choose_tile_size(output_count, ns_per_row), min_tile_size)


def _pack_weight(run: Run, weight: Array, layout: PanelLayout, flip_taps: bool) -> Array:
    """Return `weight` as [K, layout.panel_count, Cin, layout.width], padded with zeros."""
    tap_count, c_in, c_out = weight.shape
    shape = (tap_count, layout.panel_count, c_in, layout.width)
    size = math.prod(shape)
    storage = run.empty(size + LINE_BYTES, weight.dtype)
    packed = storage[-storage.ctypes.data % LINE_BYTES // weight.itemsize :][:size].reshape(shape)
    is_transposed = not weight.flags.c_contiguous
    source = np.ascontiguousarray(weight.swapaxes(1, 2)) if is_transposed else weight
    arguments = (source, c_out, is_transposed, flip_taps, packed)
    ns_per_panel = _NS_PER_PACKED_WEIGHT * c_in * layout.width
    run.distribute_tasks(
        "pack", tap_count * layout.panel_count, ns_per_panel, _write_panels, *arguments
    )
    return packed


@kernel
def _write_panels(
    start: int,
    stop: int,
    weight: Array,
    c_out: int,
    is_transposed: bool,
    flip_taps: bool,
    packed: Array,
) -> None:
    """If `is_transposed`, `weight` is [K,Cout,Cin], and its elements overwrite vectors of zeros."""
    tap_count, panel_count, c_in, panel_width = packed.shape
    for panel in range(start, stop):
        tap, first_column = panel // panel_count, panel % panel_count * panel_width
        source = (tap_count - 1 - tap if flip_taps else tap) * c_in * c_out
        for c in range(0, panel_width, LANES):
            column, target = first_column + c, panel * c_in * panel_width + c
            lane_count = 0 if is_transposed else c_out - column
            for row in range(c_in):
                vector = load_first(weight, source + row * c_out + column, lane_count)
                store(packed, target + row * panel_width, vector)
            for lane in range(min(LANES, c_out - column) if is_transposed else 0):
                for row in range(c_in):
                    value = load(weight, source + (column + lane) * c_in + row)
                    store(packed, target + row * panel_width + lane, value)


@inline
def list_paired_outputs(table: Array, row_offset: int, start: int, stop: int, pairs: Array) -> int:
    """Store each m from `start` to `stop` with `table.flat[row_offset + m] >= 0` in `pairs`.

    Return their number. Up to `LANES` entries past it are overwritten.
    """
    pair_count = 0
    for m in range(start, stop, LANES):
        mask = pack_mask(load_first(table, row_offset + m, stop - m) >= 0)
        mask &= make_prefix_mask(stop - m, LANES)
        store(pairs, pair_count, convert(load_vector(SET_BITS, mask * LANES), pairs) + m)
        pair_count += count_bits(mask)
    return pair_count


def _find_nonzeros(run: Run, features: Array) -> Array:
    """Return masks in which bit i of [row, k] is set if `features[row, 64 * k + i]` is nonzero."""
    masks = run.empty((len(features), ceil_div(features.shape[1], MASK_BITS)), np.int64)
    ns_per_row = _NS_PER_MASK * masks.shape[1]
    run.distribute_tasks("nonzeros", len(features), ns_per_row, _write_masks, features, masks)
    return masks


@kernel
def _write_masks(start: int, stop: int, features: Array, masks: Array) -> None:
    channel_count, mask_count = features.shape[1], masks.shape[1]
    for k in range(mask_count):
        for row in range(start, stop):
            offset = row * channel_count + k * MASK_BITS
            vector = load_first_as(WIDTH_64, features, offset, channel_count - k * MASK_BITS)
            store(masks, row * mask_count + k, pack_mask(vector != 0))


@kernel
def _convolve_blocks(
    start: int,
    stop: int,
    features: Array,
    masks: Array | None,
    table: Array,
    input_rows: Array,
    output_rows: Array,
    packed: Array,
    bias: Array,
    out: Array,
    sums: Array,
    pairs: Array,
) -> None:
    """Every row of `sums` but the last equals `bias` before and after the call.

    The rows of `pairs` hold offsets in `sums`, offsets in `features`, and masks.
    """
    tap_count, panel_count, c_in, panel_width = packed.shape
    block_rows, width, c_out = len(sums) - 1, sums.shape[1], out.shape[1]
    capacity = pairs.shape[1]
    for block_start in range(start, stop, block_rows):
        block_stop = min(block_start + block_rows, stop)
        for tap in range(tap_count):
            row_offset = tap * table.shape[1]
            for channel in range(0, c_in, max(c_in, 1) if masks is None else MASK_BITS):
                pair_count = list_paired_outputs(table, row_offset, block_start, block_stop, pairs)
                for i in range(pair_count):
                    m = load(pairs, i)
                    row = load(input_rows, load(table, row_offset + m))
                    store(pairs, i, (m - block_start) * width)
                    store(pairs, capacity + i, row * c_in + channel)
                    if masks is None:
                        prefetch(features, row * c_in)
                    else:
                        mask = load(masks, row * masks.shape[1] + channel // MASK_BITS)
                        store(pairs, 2 * capacity + i, mask)
                # Pad with pairs that add to the last row of `sums`, which is discarded.
                for i in range(pair_count, pair_count + DENSE_ROWS):
                    store(pairs, i, block_rows * width)
                    store(pairs, capacity + i, 0)
                for panel in range(panel_count):
                    column = panel * panel_width
                    offset = ((tap * panel_count + panel) * c_in + channel) * panel_width
                    if masks is None:
                        steps = (c_in, 1, offset, panel_width)
                        for i in range(0, pair_count, DENSE_ROWS):
                            targets = load_row_offsets(pairs, i, column)
                            sources = load_row_offsets(pairs, capacity + i, int64(0))
                            run_dense_microkernel(sums, targets, features, sources, packed, steps)
                    else:
                        row_steps = (pair_count, 1, offset, panel_width, column)
                        lookahead = (features, sums, pairs, _PREFETCH_DISTANCE)
                        run_sparse_microkernel(sums, pairs, features, lookahead, packed, row_steps)
        for m in range(block_start, block_stop):
            source, target = (m - block_start) * width, load(output_rows, m) * c_out
            for c in range(0, c_out, LANES):
                store_first(out, target + c, c_out - c, load_vector(sums, source + c))
                store(sums, source + c, load_vector(bias, c))
