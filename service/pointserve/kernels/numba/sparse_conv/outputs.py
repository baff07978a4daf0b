"""Finding output sites: each input emits the keys of its outputs, which are then deduplicated.

Along one axis, the outputs of a coordinate are an arithmetic progression, so no tap is searched.
Sites whose bounding box overflows a key fall back to the specification.
"""

import math
from itertools import accumulate

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import choose_tile_size
from pointserve.kernels.numba.grouping.bitmap import find_unique_keys
from pointserve.kernels.numba.grouping.unique import Int4, KeyEncoder, encode_cell
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import int64, load, store
from pointserve.kernels.numba.sparse_conv.sorting import compute_bounds, copy_to_columns
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.geometry import Geometry, pad_to_3d
from pointserve.operators.sparse_conv.primitives import Pairs, SortedSites

# The loops over a site's outputs have unpredictable trip counts, so branch misses dominate.
_NS_PER_OUTPUT = 3
_NO_KEYS, _NO_SOURCES = np.empty(0, np.int64), np.empty(0, np.int32)

# Kernel size, stride, padding, dilation, output size, gcd(stride, dilation), and the inverse of
# stride / gcd modulo dilation / gcd.
_Axis = tuple[int, int, int, int, int, int, int]


@primitives.compute_output_coordinates.register("numba")
def compute_output_coordinates(
    run: Run, columns: Array, geometry: Geometry, out_shape: tuple[int, ...], transposed: bool
) -> tuple[Array, SortedSites]:
    encoder = _create_encoder(run, columns, geometry, out_shape, transposed)
    if not encoder.fits:
        reference = primitives.compute_output_coordinates.run_reference
        return reference(run, columns, geometry, out_shape, transposed)
    keys, _ = _emit_keys(run, columns, geometry, out_shape, encoder, transposed, None)
    return _decode_sites(run, find_unique_keys(run, keys, encoder.span), encoder, len(out_shape))


@primitives.list_pairs.register("numba")
def list_pairs(
    run: Run, indices: Array, geometry: Geometry, out_shape: tuple[int, ...], as_slots: bool
) -> tuple[Array, SortedSites, Pairs]:
    columns = copy_to_columns(run, indices)[0].columns
    encoder = _create_encoder(run, columns, geometry, out_shape, False)
    if not encoder.fits:
        return primitives.list_pairs.run_reference(run, indices, geometry, out_shape, as_slots)
    _, k1, k2 = geometry.kernel
    source_steps = (geometry.tap_count, k1 * k2, k2, 1) if as_slots else (1, 0, 0, 0)
    keys, sources = _emit_keys(run, columns, geometry, out_shape, encoder, False, source_steps)
    output_index = run.empty(len(keys), np.int32)
    unique_keys = find_unique_keys(run, keys, encoder.span, output_index)
    return *_decode_sites(run, unique_keys, encoder, len(out_shape)), Pairs(output_index, sources)


def _decode_sites(
    run: Run, keys: Array, encoder: KeyEncoder, axis_count: int
) -> tuple[Array, SortedSites]:
    """Return the indices and the `SortedSites` of distinct, ascending `keys`."""
    if axis_count == 2:
        # Exchange the batch axis with the unit axis, which `decode` then omits. No key changes.
        encoder.low = (0, encoder.low[0], *encoder.low[2:])
        encoder.steps = (encoder.span, *encoder.steps[1:])
    indices = encoder.decode(run, keys, axis_count + 1)
    return indices, copy_to_columns(run, indices)[0]


def _create_encoder(
    run: Run, columns: Array, geometry: Geometry, out_shape: tuple[int, ...], transposed: bool
) -> KeyEncoder:
    """Return an encoder for the bounding box of the outputs."""
    low, high = compute_bounds(run, columns)
    for axis, (size, k, s, p, d) in enumerate(zip(pad_to_3d(out_shape), *geometry, strict=True), 1):
        if transposed:
            first, last = low[axis] * s - p, high[axis] * s - p + d * (k - 1)
        else:
            first, last = (low[axis] + p - d * (k - 1)) // s, (high[axis] + p) // s
        low[axis], high[axis] = max(first, 0), min(last, size - 1)
    return KeyEncoder(low, high)


def _emit_keys(
    run: Run,
    columns: Array,
    geometry: Geometry,
    out_shape: tuple[int, ...],
    encoder: KeyEncoder,
    transposed: bool,
    source_steps: Int4 | None,
) -> tuple[Array, Array]:
    """Return each pair's output key, and the dot product of `source_steps` and its (row, *tap)."""
    site_count, max_outputs = columns.shape[1], geometry.count_max_outputs(out_shape, transposed)
    axes = []
    for size, k, s, p, d in zip(pad_to_3d(out_shape), *geometry, strict=True):
        gcd = math.gcd(s, d)
        axes.append((k, s, p, d, size, gcd, pow(s // gcd, -1, d // gcd)))
    axis0, axis1, axis2 = axes
    steps = (encoder.steps, source_steps or (0, 0, 0, 0))
    arguments = (columns, axis0, axis1, axis2, transposed, encoder.low, *steps)

    tile_size = choose_tile_size(site_count, _NS_PER_OUTPUT * max_outputs)
    counts = run.tiles(
        "count", site_count, tile_size, _emit_pairs, *arguments, _NO_KEYS, _NO_SOURCES
    )
    offsets = [0, *accumulate(counts)]
    keys = run.empty(offsets[-1], np.int64)
    sources = run.empty(len(keys), np.int32) if source_steps else _NO_SOURCES

    def emit_tile(start: int, stop: int) -> None:
        pairs = slice(offsets[start // tile_size], offsets[start // tile_size + 1])
        _emit_pairs(start, stop, *arguments, keys[pairs], sources[pairs])

    run.tiles("emit", site_count, tile_size, emit_tile)
    return keys, sources


@kernel
def _emit_pairs(
    start: int,
    stop: int,
    columns: Array,
    axis0: _Axis,
    axis1: _Axis,
    axis2: _Axis,
    transposed: bool,
    low: Int4,
    key_steps: Int4,
    source_steps: Int4,
    keys: Array,
    sources: Array,
) -> int:
    """Return the number of pairs. If `keys` is empty, only count them."""
    site_count, pair_count = columns.shape[1], 0
    key_step0, source_step0 = _compute_steps(axis0, transposed, key_steps[1], source_steps[1])
    key_step1, source_step1 = _compute_steps(axis1, transposed, key_steps[2], source_steps[2])
    key_step2, source_step2 = _compute_steps(axis2, transposed, key_steps[3], source_steps[3])
    for i in range(start, stop):
        first0, count0, tap0 = _find_outputs(load(columns, site_count + i), axis0, transposed)
        first1, count1, tap1 = _find_outputs(load(columns, 2 * site_count + i), axis1, transposed)
        first2, count2, tap2 = _find_outputs(load(columns, 3 * site_count + i), axis2, transposed)
        if not len(keys):
            pair_count += count0 * count1 * count2 if min(count0, count1, count2) > 0 else 0
            continue
        first_key = encode_cell((int64(load(columns, i)), first0, first1, first2), low, key_steps)
        first_source = i * source_steps[0] + tap0 * source_steps[1]
        first_source += tap1 * source_steps[2] + tap2 * source_steps[3]
        for a in range(count0):
            for b in range(count1):
                key = first_key + a * key_step0 + b * key_step1
                source = first_source + a * source_step0 + b * source_step1
                end = pair_count + count2
                # The second condition keeps LLVM from vectorizing a loop of one or two iterations.
                while pair_count < end and key >= 0:
                    store(keys, pair_count, key)
                    if len(sources):
                        store(sources, pair_count, source)
                    key, source, pair_count = key + key_step2, source + source_step2, pair_count + 1
    return pair_count


@inline
def _compute_steps(axis: _Axis, transposed: bool, key_step: int, tap_step: int) -> tuple[int, int]:
    """Return the increments of the key and of the source between a site's consecutive outputs."""
    _, stride, _, dilation, _, gcd, _ = axis
    return (dilation if transposed else dilation // gcd) * key_step, -(stride // gcd) * tap_step


@inline
def _find_outputs(coordinate: int, axis: _Axis, transposed: bool) -> tuple[int, int, int]:
    """Return the lowest output of `coordinate`, the output count, and the tap to that output."""
    kernel_size, stride, padding, dilation, size, gcd, inverse = axis
    if transposed:
        origin = coordinate * stride - padding
        first_tap = max(-_floor_divide(origin, dilation), 0)
        last_tap = min(_floor_divide(size - 1 - origin, dilation), kernel_size - 1)
        return origin + first_tap * dilation, last_tap - first_tap + 1, first_tap
    padded = coordinate + padding
    first = max(-_floor_divide(dilation * (kernel_size - 1) - padded, stride), 0)
    last = min(_floor_divide(padded, stride), size - 1)
    if dilation == 1:
        return first, last - first + 1, padded - first * stride
    # Solve output * stride = padded modulo dilation.
    period = dilation // gcd
    first += (padded // gcd * inverse - first) % period
    output_count = 0 if padded % gcd else (last - first) // period + 1
    return first, output_count, (padded - first * stride) // dilation


@inline
def _floor_divide(dividend: int, divisor: int) -> int:
    """Use a shift for the common divisors 1 and 2, since a division is many times slower."""
    return dividend >> (divisor - 1) if divisor <= 2 else dividend // divisor
