"""The gradient of a convolution's weight: for each tap, a sum of outer products over its pairs.

A task is one segment of the outputs, one tap and one chunk of the input channels. It gathers its
pairs into buffers that fit the L1 cache, `MASK_BITS` at a time, and multiplies those.
"""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    WIDE_LANES,
    WIDTH_16,
    allocate_aligned,
    load,
    load_as,
    load_first_as,
    load_vector,
    pack_mask,
    prefetch,
    store,
    store_first,
)
from pointserve.kernels.numba.sparse_conv.convolution import (
    NS_PER_TABLE_ENTRY,
    NS_PER_WEIGHT,
    list_paired_outputs,
)
from pointserve.kernels.numba.sparse_conv.microkernels import (
    DENSE_ROWS,
    MASK_BITS,
    WIDTH_64,
    choose_panel_layout,
    compute_row_offsets,
    run_dense_microkernel,
    run_sparse_microkernel,
)
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.primitives import KernelMap

# Each segment has its own sums. This many rows make clearing and merging them cheap, and bound the
# length of a sum in the features' dtype, and so its rounding error.
_MAX_SEGMENT_ROWS = 8192
_MAX_CHUNK_CHANNELS = 64
_NS_PER_PARTIAL_SUM = 0.3


@primitives.compute_weight_gradient.register("numba")
def compute_weight_gradient(
    run: Run, features: Array, kernel_map: KernelMap, grad_out: Array
) -> Array:
    (tap_count, output_count), dtype = kernel_map.table.shape, features.dtype
    c_in, c_out = features.shape[1], grad_out.shape[1]
    if not (output_count and c_in and c_out):
        return run.zeros((tap_count, c_in, c_out), dtype)
    layout = choose_panel_layout(run, features, grad_out, tap_count)
    segment_count = ceil_div(output_count, _MAX_SEGMENT_ROWS)
    segment_rows = ceil_div(output_count, segment_count)
    chunk_count = ceil_div(c_in, _MAX_CHUNK_CHANNELS)
    chunk_channels = ceil_div(c_in, chunk_count * WIDE_LANES) * WIDE_LANES
    partial_sums = run.empty((segment_count, tap_count, c_in, c_out), dtype)
    # The dense microkernel may read and write `DENSE_ROWS` channels past a chunk.
    shapes = (
        (chunk_channels + DENSE_ROWS, layout.panel_count * layout.width),
        (MASK_BITS + 1, chunk_channels),
        (MASK_BITS + 1, layout.width),
    )
    for shape in (*shapes, (4, segment_rows + 2 * MASK_BITS)):
        run.reserve(shape, dtype, copies=run.thread_count)
    arguments = (features, *kernel_map, grad_out, segment_rows, partial_sums)

    def sum_tile(start: int, stop: int) -> None:
        sums, scalars, panels = (allocate_aligned(shape, dtype) for shape in shapes)
        scalars.fill(0)
        pairs = np.empty((2, segment_rows + 2 * MASK_BITS), np.int64)
        nonzeros = np.empty((chunk_channels // WIDE_LANES, MASK_BITS), np.int16)
        rows = np.empty((3, chunk_channels), np.int64)
        buffers = (sums, scalars, panels, pairs, nonzeros if layout.is_sparse else None, rows)
        _add_outer_products(start, stop, *arguments, *buffers)

    task_count = segment_count * tap_count * chunk_count
    ns_per_task = segment_rows * (NS_PER_TABLE_ENTRY + NS_PER_WEIGHT * chunk_channels * c_out)
    run.distribute_tasks("outer_products", task_count, ns_per_task, sum_tile)
    return partial_sums[0] if segment_count == 1 else _merge_segments(run, partial_sums)


def _merge_segments(run: Run, partial_sums: Array) -> Array:
    out = run.empty(partial_sums.shape[1:], partial_sums.dtype)

    def merge_taps(start: int, stop: int) -> None:
        with np.errstate(all="ignore"):
            partial_sums[:, start:stop].sum(axis=0, out=out[start:stop])

    ns_per_tap = _NS_PER_PARTIAL_SUM * partial_sums[:, 0].size
    run.distribute_tasks("merge", len(out), ns_per_tap, merge_taps)
    return out


@kernel
def _add_outer_products(
    start: int,
    stop: int,
    features: Array,
    table: Array,
    input_rows: Array,
    output_rows: Array,
    grad_out: Array,
    segment_rows: int,
    partial_sums: Array,
    sums: Array,
    scalars: Array,
    panels: Array,
    pairs: Array,
    nonzeros: Array | None,
    rows: Array,
) -> None:
    """`pairs[0]` holds the offsets of a task's pairs in `grad_out`, and `pairs[1]` in `features`.

    `scalars` and `panels` hold the gathered rows of `features` and of `grad_out`.
    Bit b of `nonzeros[v, i]` says whether `scalars[i, v * WIDE_LANES + b]` is nonzero.
    """
    _, tap_count, c_in, c_out = partial_sums.shape
    output_count, capacity = table.shape[1], pairs.shape[1]
    width, chunk_channels, panel_width = sums.shape[1], scalars.shape[1], panels.shape[1]
    chunk_count = (c_in + chunk_channels - 1) // chunk_channels
    pair_step = MASK_BITS // chunk_channels
    for task in range(start, stop):
        # An index into the first two axes of `partial_sums`.
        matrix = task // chunk_count
        first_channel = task % chunk_count * chunk_channels
        channel_count = min(c_in - first_channel, chunk_channels)
        first_row = matrix // tap_count * segment_rows
        row_offset = matrix % tap_count * output_count
        row_stop = min(first_row + segment_rows, output_count)
        pair_count = list_paired_outputs(table, row_offset, first_row, row_stop, pairs)
        for i in range(pair_count):
            m = load(pairs, i)
            source = load(input_rows, load(table, row_offset + m)) * c_in + first_channel
            store(pairs, i, load(output_rows, m) * c_out)
            store(pairs, capacity + i, source)
        for offset in range(sums.size):
            store(sums, offset, 0)
        for group in range(0, pair_count, MASK_BITS):
            group_size = min(pair_count - group, MASK_BITS)
            for c in range(0, channel_count, WIDE_LANES):
                for i in range(group_size):
                    source = load(pairs, capacity + group + i) + c
                    vector = load_first_as(WIDTH_16, features, source, channel_count - c)
                    store(scalars, i * chunk_channels + c, vector)
                    if nonzeros is not None:
                        store(nonzeros, c // WIDE_LANES * MASK_BITS + i, pack_mask(vector != 0))
            if nonzeros is not None:
                in_group = -1 if group_size == MASK_BITS else (1 << group_size) - 1
                for c in range(channel_count):
                    flags = load_as(WIDTH_64, nonzeros, c // WIDE_LANES * MASK_BITS)
                    mask = pack_mask(flags & (1 << c % WIDE_LANES) != 0) & in_group
                    store(rows, c, c * width)
                    store(rows, rows.shape[1] + c, c)
                    store(rows, 2 * rows.shape[1] + c, mask)
            for column in range(0, width, panel_width):
                # Descending, since the last vector of a row may extend into the next row.
                for c in range((panel_width - 1) & -WIDE_LANES, -1, -WIDE_LANES):
                    lane_count = min(c_out - column, panel_width) - c
                    for i in range(group_size):
                        source = load(pairs, group + i) + column + c
                        vector = load_first_as(WIDTH_16, grad_out, source, lane_count)
                        store(panels, i * panel_width + c, vector)
                if nonzeros is None:
                    steps = (group_size, chunk_channels, 0, panel_width)
                    for c in range(0, channel_count, DENSE_ROWS):
                        # Prefetch the next group between the products, to overlap with them.
                        for i in range(c * pair_step, min((c + DENSE_ROWS) * pair_step, MASK_BITS)):
                            upcoming, channel = group + MASK_BITS + i, column % chunk_channels
                            prefetch(grad_out, load(pairs, upcoming) + column)
                            prefetch(features, load(pairs, capacity + upcoming) + channel)
                        targets = compute_row_offsets(c * width + column, width)
                        channels = compute_row_offsets(c, 1)
                        run_dense_microkernel(sums, targets, scalars, channels, panels, steps)
                else:
                    row_steps = (channel_count, chunk_channels, 0, panel_width, column)
                    lookahead = (features, grad_out, pairs, group + MASK_BITS)
                    run_sparse_microkernel(sums, rows, scalars, lookahead, panels, row_steps)
        for row in range(channel_count):
            target = (matrix * c_in + first_channel + row) * c_out
            for c in range(0, c_out, LANES):
                store_first(partial_sums, target + c, c_out - c, load_vector(sums, row * width + c))
