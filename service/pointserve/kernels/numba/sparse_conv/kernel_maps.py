"""Building kernel maps by merging sorted keys: a tap adds a constant, which preserves the order.

Sites whose bounding box overflows a key fall back to the specification.
"""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.grouping.unique import KeyEncoder
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    WIDTH_8,
    convert,
    count_bits,
    fill_as,
    load,
    load_vector,
    pack_mask,
    store,
    store_first,
    where,
)
from pointserve.kernels.numba.sparse_conv.sorting import UNIT_STRIDE, compute_bounds, encode_sites
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.geometry import Geometry

# The taps that one scan of the keys serves, each with a register of results.
_TAPS_PER_SCAN = 3
# The keys per iteration of that scan. Fewer iterations mean fewer mispredicted branches.
_SCAN_UNROLL = 4
# A pass that streams over an array takes about a cycle per element, and a search about twice that.
_NS_PER_STREAMED_ELEMENT = 0.5
_NS_PER_SEARCH = 1


@primitives.build_kernel_map.register("numba")
def build_kernel_map(run: Run, inputs: Array, outputs: Array, geometry: Geometry) -> Array:
    input_count, output_count = inputs.shape[1], outputs.shape[1]
    if not input_count or not output_count:
        return run.full((geometry.tap_count, output_count), -1, np.int32)
    low, high = bounds = compute_bounds(run, inputs)
    output_bounds = bounds if outputs is inputs else compute_bounds(run, outputs)
    query_low, query_high = map(list, output_bounds)
    for axis, (k, s, p, d) in enumerate(zip(*geometry, strict=True), start=1):
        query_low[axis] = query_low[axis] * s - p
        query_high[axis] = query_high[axis] * s - p + d * (k - 1)
    encoder = KeyEncoder(list(map(min, low, query_low)), list(map(max, high, query_high)))
    if not encoder.fits:
        return primitives.build_kernel_map.run_reference(run, inputs, outputs, geometry)
    table = run.empty((geometry.tap_count, output_count), np.int32)
    keys = origins = encode_sites(run, inputs, UNIT_STRIDE, encoder)
    if outputs is not inputs or geometry.stride != UNIT_STRIDE:
        origins = encode_sites(run, outputs, geometry.stride, encoder)
    # A line is the taps that differ only along the last axis, and so find nearby keys.
    run.reserve(geometry.kernel[:2], np.int64, copies=3)
    line_offsets = np.add.outer(
        primitives.compute_tap_offsets(geometry, 0) * encoder.steps[1] - geometry.padding[2],
        primitives.compute_tap_offsets(geometry, 1) * encoder.steps[2],
    )
    arguments = (origins, keys, line_offsets.ravel(), geometry.dilation[2], table)
    ns_per_output = _NS_PER_SEARCH * geometry.tap_count
    run.distribute_tasks("match", output_count, ns_per_output, _match_keys, *arguments)
    return table


@inline
def _find_lower_bound(keys: Array, index: int, query: int) -> int:
    """Return the first index from `index` on whose key is at least `query`, by galloping search."""
    skipped_count = count_bits(pack_mask(load_vector(keys, index) < query))
    index += skipped_count
    if skipped_count == LANES:
        first_sentinel, step = len(keys) - LANES - 1, LANES
        while load(keys, min(index + step, first_sentinel)) < query:
            index, step = index + step, step * 2
        while step > LANES:
            step >>= 1
            index += step * (load(keys, min(index + step, first_sentinel)) < query)
        index += count_bits(pack_mask(load_vector(keys, index) < query))
    return index


@kernel
def _match_keys(
    start: int,
    stop: int,
    origins: Array,
    keys: Array,
    line_offsets: Array,
    dilation: int,
    table: Array,
) -> None:
    """Compare each key in range with a vector of outputs, for several taps of a line at once."""
    output_count, taps_per_line = table.shape[1], len(table) // len(line_offsets)
    no_match = fill_as(WIDTH_8, keys, -1)
    # With a large dilation, many keys can lie between two taps.
    taps_per_scan = _TAPS_PER_SCAN if dilation <= LANES else 1
    for line in range(len(line_offsets)):
        for tap in range(0, taps_per_line, taps_per_scan):
            key_offset = load(line_offsets, line) + tap * dilation
            tap_count = min(taps_per_line - tap, taps_per_scan)
            row_offset, cursor = (line * taps_per_line + tap) * output_count, 0
            for m in range(start, stop, LANES):
                lane_count = min(stop - m, LANES)
                queries = load_vector(origins, m) + key_offset
                last_query = load(origins, m + lane_count - 1) + key_offset
                last_query += (tap_count - 1) * dilation
                index = cursor = _find_lower_bound(keys, cursor, load(origins, m) + key_offset)
                first = second = third = no_match
                while load(keys, index) <= last_query:
                    for i in range(index, index + _SCAN_UNROLL):
                        first = where(queries == load(keys, i), i, first)
                        second = where(queries + dilation == load(keys, i), i, second)
                        third = where(queries + 2 * dilation == load(keys, i), i, third)
                    index += _SCAN_UNROLL
                offset = row_offset + m
                store_first(table, offset, lane_count, convert(first, table))
                if tap_count > 1:
                    store_first(table, offset + output_count, lane_count, convert(second, table))
                if tap_count > 2:
                    store_first(table, offset + 2 * output_count, lane_count, convert(third, table))


@primitives.transpose_table.register("numba")
def transpose_table(run: Run, table: Array, input_count: int) -> Array:
    transposed = run.empty((len(table), input_count), np.int32)
    ns_per_tap = _NS_PER_STREAMED_ELEMENT * max(table.shape[1], input_count)
    run.distribute_tasks("transpose", len(table), ns_per_tap, _transpose_taps, table, transposed)
    return transposed


@kernel
def _transpose_taps(start: int, stop: int, table: Array, transposed: Array) -> None:
    output_count, input_count = table.shape[1], transposed.shape[1]
    for tap in range(start, stop if input_count else start):
        for i in range(input_count):
            store(transposed, tap * input_count + i, -1)
        # To avoid a branch, an output without an input writes entry 0, which is corrected last.
        output_of_input0 = -1
        for m in range(output_count):
            source = load(table, tap * output_count + m)
            store(transposed, tap * input_count + max(source, 0), m)
            output_of_input0 = where(source != 0, output_of_input0, m)
        store(transposed, tap * input_count, output_of_input0)
