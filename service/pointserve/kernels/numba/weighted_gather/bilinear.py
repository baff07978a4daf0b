"""Bilinear sampling and its gradients. Groups that share their locations are located once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import NOT_REQUESTED, Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import int64, load, store, where
from pointserve.kernels.numba.weighted_gather.corners import (
    BLOCK_SIZE,
    CORNER_COUNT,
    SLOT_LIST,
    WEIGHT,
    WIDTH,
    X_FRACTION,
    Y_FRACTION,
    allocate_block,
    describe_samples,
    locate_block,
)
from pointserve.kernels.numba.weighted_gather.rows import (
    MIN_PREFETCHED_WIDTH,
    NS_PER_CHANNEL,
    NS_PER_ROW,
    add_scaled_row,
    dot_four_rows,
    prefetch_row,
    split_channels,
    sum_rows,
)
from pointserve.operators.weighted_gather.primitives import bilinear as primitives
from pointserve.operators.weighted_gather.primitives.bilinear import SampleGradients, Samples

# Samples that the kernel for `value`'s gradient processes between two checkpoints.
_SAMPLES_PER_CALL = 1 << 18
# Samples between a prefetch and its use. The CPU looks about this far ahead by itself.
_PREFETCH_DISTANCE = 2

# Of the locations per query and per group, and of the weights likewise.
_Strides = tuple[int, int, int, int]


@primitives.require_maps_within.register("numba")
def require_maps_within(
    run: Run, name: str, map_starts: Array, map_shapes: Array, row_count: int
) -> None:
    if not _are_maps_within(map_starts.ravel(), map_shapes.ravel(), row_count):
        primitives.require_maps_within.run_reference(run, name, map_starts, map_shapes, row_count)


@kernel
def _are_maps_within(starts: Array, shapes: Array, row_count: int) -> bool:
    is_within = True
    for index in range(len(starts)):
        start, height = int64(load(starts, index)), int64(load(shapes, 2 * index))
        is_within &= (start >= 0) & (start + height * load(shapes, 2 * index + 1) <= row_count)
    return is_within


def _process_queries(
    run: Run, name: str, value: Array, samples: Samples, process: Callable[..., None]
) -> None:
    """Call `process(start, stop, first channel, width)` on tiles of the B * Q queries."""
    batch_size, query_count, *sample_shape = samples.weights.shape
    channel_count, rows_per_query = value.shape[3], CORNER_COUNT * math.prod(sample_shape)

    def process_tile(start: int, stop: int) -> None:
        for channels in split_channels(run, channel_count, (stop - start) * rows_per_query):
            process(start, stop, *channels)

    ns_per_query = rows_per_query * (NS_PER_ROW + NS_PER_CHANNEL * channel_count)
    run.distribute_tasks(name, batch_size * query_count, ns_per_query, process_tile)


@primitives.sum_samples.register("numba")
def sum_samples(run: Run, value: Array, samples: Samples) -> Array:
    shape, dtype = (*samples.weights.shape[:3], value.shape[3]), value.dtype
    if not samples.weights.size:
        return run.zeros(shape, dtype)
    out, layout = run.empty(shape, dtype), describe_samples(run, samples)
    run.reserve(shape[3], dtype, copies=run.thread_count)

    def sum_tile(*tile: int) -> None:
        term_count = CORNER_COUNT * BLOCK_SIZE
        lists = np.empty(term_count, np.int32), np.empty(term_count, dtype), np.zeros(2, np.int32)
        scratch = *allocate_block(dtype), *lists, np.empty(shape[3], dtype)
        arguments: Any = *tile, value, out, *layout, *scratch
        _sum_queries(*arguments)

    _process_queries(run, "sample", value, samples, sum_tile)
    return out


@primitives.compute_sample_gradients.register("numba")
def compute_sample_gradients(
    run: Run, value: Array, samples: Samples, grad_out: Array, for_value: bool, for_samples: bool
) -> SampleGradients:
    if not (samples.weights.size and grad_out.size):
        return primitives.allocate_gradients(run, value, samples, for_value, for_samples)
    gradients = SampleGradients(
        _allocate_zeros_like(run, value) if for_value else NOT_REQUESTED,
        _allocate_like(run, samples.locations) if for_samples else NOT_REQUESTED,
        _allocate_like(run, samples.weights) if for_samples else NOT_REQUESTED,
    )
    layout = describe_samples(run, samples)
    batch_size, query_count, group_count, *sample_shape = samples.weights.shape
    sample_count = math.prod(sample_shape)

    def differentiate_tile(*tile: int) -> None:
        flat = gradients.locations.ravel("K"), gradients.weights.ravel("K")
        arguments: Any = *tile, value, grad_out, *layout, *allocate_block(value.dtype), *flat
        _differentiate_samples(*arguments)

    def scatter_tile(start: int, stop: int) -> None:
        step = ceil_div(_SAMPLES_PER_CALL, sample_count * (stop - start))
        arguments: Any = gradients.value, grad_out, *layout, *allocate_block(value.dtype)
        for first in range(0, query_count, step):
            end = min(first + step, query_count)
            row_count = CORNER_COUNT * sample_count * (stop - start) * (end - first)
            for channels in split_channels(run, value.shape[3], row_count):
                _scatter_gradients(start, stop, first, end, *channels, *arguments)

    if for_samples:
        _process_queries(run, "dot", value, samples, differentiate_tile)
    if for_value:
        # A task is one sample's group of channels, so no two tasks add to the same element.
        row_count = CORNER_COUNT * query_count * sample_count
        ns_per_task = row_count * (NS_PER_ROW + NS_PER_CHANNEL * value.shape[3])
        run.distribute_tasks("scatter", batch_size * group_count, ns_per_task, scatter_tile)
    return gradients


def _allocate_like(run: Run, view: Array) -> Array:
    """Return an uninitialized array with the strides of `view`, a transposed contiguous array."""
    return np.ndarray(view.shape, view.dtype, run.empty(view.size, view.dtype), 0, view.strides)


def _allocate_zeros_like(run: Run, array: Array) -> Array:
    flat = run.empty(array.size, array.dtype)
    run.distribute_tasks(
        "zero", flat.size, NS_PER_CHANNEL, lambda start, stop: flat[start:stop].fill(0)
    )
    return flat.reshape(array.shape)


@kernel
def _sum_queries(
    start: int,
    stop: int,
    first_channel: int,
    width: int,
    value: Array,
    out: Array,
    locations: Array,
    weights: Array,
    maps: Array,
    offsets: Array,
    strides: _Strides,
    query_count: int,
    interior_only: bool,
    cells: Array,
    fractions: Array,
    rows: Array,
    factors: Array,
    starts: Array,
    block_sum: Array,
) -> None:
    _, row_count, group_count, group_size = value.shape
    row_size, slot_count, count = group_count * group_size, offsets.shape[1], 0
    writable_end = stop * row_size * (width == group_size)
    for query in range(start, stop):
        first_element = query // query_count * row_count * row_size + first_channel
        for first_slot in range(0, slot_count, BLOCK_SIZE):
            for group in range(group_count):
                if group == 0 or strides[1]:
                    location = query * strides[0] + group * strides[1]
                    count = locate_block(
                        first_slot,
                        location,
                        locations,
                        maps,
                        offsets,
                        interior_only,
                        cells,
                        fractions,
                    )
                origin, term_count = first_element + group * group_size, 0
                first_weight = query * strides[2] + group * strides[3]
                for position in range(count):
                    slot = load(cells, SLOT_LIST + position)
                    weight_offset = load(offsets, WEIGHT * slot_count + first_slot + slot)
                    weight = load(weights, first_weight + weight_offset)
                    for corner in range(CORNER_COUNT):
                        row = load(cells, corner * BLOCK_SIZE + slot)
                        if width >= MIN_PREFETCHED_WIDTH:
                            prefetch_row(value, origin + row * row_size)
                        store(rows, term_count, row)
                        store(
                            factors,
                            term_count,
                            weight * load(fractions, corner * BLOCK_SIZE + slot),
                        )
                        term_count += row >= 0
                store(starts, 1, term_count)
                terms = rows, factors, starts, int64(1)
                target = query * row_size + group * group_size + first_channel
                if first_slot == 0:
                    sum_rows(value, origin, row_size, width, terms, out, target, writable_end)
                else:
                    sum_rows(value, origin, row_size, width, terms, block_sum, int64(0), int64(0))
                    add_scaled_row(block_sum, int64(0), out.dtype.type(1), out, target, width)


@kernel
def _differentiate_samples(
    start: int,
    stop: int,
    first_channel: int,
    width: int,
    value: Array,
    grad_out: Array,
    locations: Array,
    weights: Array,
    maps: Array,
    offsets: Array,
    strides: _Strides,
    query_count: int,
    interior_only: bool,
    cells: Array,
    fractions: Array,
    grad_locations: Array,
    grad_weights: Array,
) -> None:
    _, row_count, group_count, group_size = value.shape
    row_size, slot_count, count = group_count * group_size, offsets.shape[1], 0
    real = value.dtype.type
    for query in range(start, stop):
        if first_channel == 0:
            _store_zeros(grad_locations, query * strides[0], strides[0])
            _store_zeros(grad_weights, query * strides[2], strides[2])
        first_element = query // query_count * row_count * row_size + first_channel
        for first_slot in range(0, slot_count, BLOCK_SIZE):
            for group in range(group_count):
                location = query * strides[0] + group * strides[1]
                if group == 0 or strides[1]:
                    count = locate_block(
                        first_slot,
                        location,
                        locations,
                        maps,
                        offsets,
                        interior_only,
                        cells,
                        fractions,
                    )
                origin = first_element + group * group_size
                grad_offset = query * row_size + group * group_size + first_channel
                for position in range(count):
                    _prefetch_ahead(value, origin, row_size, width, cells, position, count)
                    slot = int64(load(cells, SLOT_LIST + position))
                    top_left, top_right, bottom_left, bottom_right = _dot_corners(
                        value, origin, row_size, width, cells, slot, grad_out, grad_offset
                    )
                    right, bottom = (
                        load(fractions, X_FRACTION + slot),
                        load(fractions, Y_FRACTION + slot),
                    )
                    left, top = real(1) - right, real(1) - bottom
                    top_dot = left * top_left + right * top_right
                    bottom_dot = left * bottom_left + right * bottom_right
                    x_slope = top * (top_right - top_left) + bottom * (bottom_right - bottom_left)
                    total, y_slope = top * top_dot + bottom * bottom_dot, bottom_dot - top_dot
                    slot += first_slot
                    sample = query * strides[2] + group * strides[3]
                    sample += load(offsets, WEIGHT * slot_count + slot)
                    _add_to(grad_weights, sample, total)
                    weight, target = load(weights, sample), location + load(offsets, slot)
                    x_scale = weight * real(load(maps, WIDTH * maps.shape[1] + slot))
                    _add_to(grad_locations, target, x_scale * x_slope)
                    _add_to(grad_locations, target + 1, weight * real(load(maps, slot)) * y_slope)


@inline
def _prefetch_ahead(
    value: Array, origin: int, stride: int, width: int, cells: Array, position: int, count: int
) -> None:
    """Prefetch the corners of a later slot in the list, so that the misses overlap other work."""
    if (width >= MIN_PREFETCHED_WIDTH) & (position + _PREFETCH_DISTANCE < count):
        slot = load(cells, SLOT_LIST + position + _PREFETCH_DISTANCE)
        for corner in range(CORNER_COUNT):
            prefetch_row(value, origin + load(cells, corner * BLOCK_SIZE + slot) * stride)


@inline
def _dot_corners(
    value: Array,
    origin: int,
    stride: int,
    width: int,
    cells: Array,
    slot: int,
    grad_out: Array,
    grad_offset: int,
) -> Any:
    """Return the dot product of each corner's row with a gradient, or 0 outside the map."""
    a, b = load(cells, slot), load(cells, BLOCK_SIZE + slot)
    c, d = load(cells, 2 * BLOCK_SIZE + slot), load(cells, 3 * BLOCK_SIZE + slot)
    offsets = (
        origin + max(a, 0) * stride,
        origin + max(b, 0) * stride,
        origin + max(c, 0) * stride,
        origin + max(d, 0) * stride,
    )
    grad_offsets = grad_offset, grad_offset, grad_offset, grad_offset
    dots, zero = dot_four_rows(value, offsets, grad_out, grad_offsets, width), value.dtype.type(0)
    return (
        where(a >= 0, dots[0], zero),
        where(b >= 0, dots[1], zero),
        where(c >= 0, dots[2], zero),
        where(d >= 0, dots[3], zero),
    )


@inline
def _store_zeros(array: Array, offset: int, count: int) -> None:
    for i in range(count):
        store(array, offset + i, 0)


@inline
def _add_to(array: Array, offset: int, value: Any) -> None:
    store(array, offset, load(array, offset) + value)


@kernel
def _scatter_gradients(
    start: int,
    stop: int,
    first_query: int,
    end_query: int,
    first_channel: int,
    width: int,
    grad_value: Array,
    grad_out: Array,
    locations: Array,
    weights: Array,
    maps: Array,
    offsets: Array,
    strides: _Strides,
    query_count: int,
    interior_only: bool,
    cells: Array,
    fractions: Array,
) -> None:
    _, row_count, group_count, group_size = grad_value.shape
    row_size, slot_count = group_count * group_size, offsets.shape[1]
    for task in range(start, stop):
        batch, group = divmod(task, group_count)
        column = group * group_size + first_channel
        origin = batch * row_count * row_size + column
        for query in range(batch * query_count + first_query, batch * query_count + end_query):
            location = query * strides[0] + group * strides[1]
            first_weight = query * strides[2] + group * strides[3]
            for first_slot in range(0, slot_count, BLOCK_SIZE):
                count = locate_block(
                    first_slot, location, locations, maps, offsets, interior_only, cells, fractions
                )
                for position in range(count):
                    _prefetch_ahead(grad_value, origin, row_size, width, cells, position, count)
                    slot = load(cells, SLOT_LIST + position)
                    weight_offset = load(offsets, WEIGHT * slot_count + first_slot + slot)
                    weight = load(weights, first_weight + weight_offset)
                    for corner in range(CORNER_COUNT):
                        row = load(cells, corner * BLOCK_SIZE + slot)
                        if row >= 0:
                            factor = weight * load(fractions, corner * BLOCK_SIZE + slot)
                            source, target = query * row_size + column, origin + row * row_size
                            add_scaled_row(grad_out, source, factor, grad_value, target, width)
