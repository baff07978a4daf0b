"""Locating a query's bilinear samples, a vector at a time.

A slot is one of the K * L * P samples of a query and group. A block of up to `BLOCK_SIZE` slots is
located into scratch arrays, so nothing is stored per sample.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    LANES,
    SET_BITS,
    count_bits,
    load,
    load_vector,
    make_prefix_mask,
    pack_mask,
    store,
    where,
)
from pointserve.kernels.numba.jit.vector_type import VectorType
from pointserve.operators.weighted_gather.primitives.bilinear import Samples

# Slots per block. Its scratch arrays fit in the L1 cache.
BLOCK_SIZE = 256
# The offsets of a block's fields. `cells` has each corner's row, or -1 outside the map, and then
# the list of slots that count. `fractions` has each corner's factor, and then these two fractions.
CORNER_COUNT = 4
SLOT_LIST = X_FRACTION = CORNER_COUNT * BLOCK_SIZE
Y_FRACTION = X_FRACTION + BLOCK_SIZE
# The rows of the table `maps`, and of the table `offsets`.
_HEIGHT, WIDTH, _FIRST_ROW = range(3)
_LOCATION, WEIGHT = range(2)


def describe_samples(run: Run, samples: Samples) -> tuple[Any, ...]:
    """Return the arguments from `locations` to `interior_only` of the kernels in `bilinear`.

    They are the flat locations and weights, the tables `maps` and `offsets` with a column per slot,
    the strides of the locations and of the weights per query and per group, and Q.
    """
    shapes, starts, locations, weights, interior_only = samples
    slot_count = math.prod(weights.shape[3:])
    maps, offsets = (
        run.empty((3, slot_count + LANES), np.int32),
        run.empty((2, slot_count), np.int64),
    )
    location_strides, weight_strides = _get_strides(locations), _get_strides(weights)
    _fill_tables(shapes, starts, location_strides[2:], weight_strides[2:], maps, offsets)
    strides = *location_strides[:2], *weight_strides[:2]
    flat = locations.ravel("K"), weights.ravel("K")
    return *flat, maps, offsets, strides, weights.shape[1], interior_only


def _get_strides(view: Array) -> tuple[int, ...]:
    """Return the strides of the Q, G, K, L and P axes. A stride of 0 broadcasts a size of 1."""
    axes = zip(view.strides[2:6], view.shape[2:6], strict=True)
    return math.prod(view.shape[2:]), *[step // view.itemsize * (size > 1) for step, size in axes]


@kernel
def _fill_tables(
    shapes: Array,
    starts: Array,
    location_strides: Any,
    weight_strides: Any,
    maps: Array,
    offsets: Array,
) -> None:
    """The strides are those of the K, L and P axes."""
    slot_count, stride = offsets.shape[1], maps.shape[1]
    point_count = slot_count // starts.size
    for index in range(starts.size):
        camera, level = divmod(index, starts.shape[1])
        location = camera * location_strides[0] + level * location_strides[1]
        weight = camera * weight_strides[0] + level * weight_strides[1]
        for point in range(point_count):
            slot = index * point_count + point
            store(maps, _HEIGHT * stride + slot, load(shapes, 2 * index))
            store(maps, WIDTH * stride + slot, load(shapes, 2 * index + 1))
            store(maps, _FIRST_ROW * stride + slot, load(starts, index))
            store(offsets, _LOCATION * slot_count + slot, location + point * location_strides[2])
            store(offsets, WEIGHT * slot_count + slot, weight + point * weight_strides[2])


def allocate_block(dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return the scratch arrays `cells` and `fractions`."""
    return np.empty(Y_FRACTION + LANES, np.int32), np.zeros(Y_FRACTION + BLOCK_SIZE, dtype)


@inline
def locate_block(
    first_slot: int,
    location_offset: int,
    locations: Array,
    maps: Array,
    offsets: Array,
    interior_only: bool,
    cells: Array,
    fractions: Array,
) -> int:
    """Locate the block of slots from `first_slot` on, and return the number that count."""
    slot_count, count = min(offsets.shape[1] - first_slot, BLOCK_SIZE), 0
    for slot in range(slot_count):
        location = location_offset + load(offsets, first_slot + slot)
        store(fractions, X_FRACTION + slot, load(locations, location))
        store(fractions, Y_FRACTION + slot, load(locations, location + 1))
    slot = 0
    while slot < slot_count:
        u, v = load_vector(fractions, X_FRACTION + slot), load_vector(fractions, Y_FRACTION + slot)
        lanes = make_prefix_mask(slot_count - slot, LANES)
        if interior_only:
            lanes &= pack_mask((u > 0) & (u < 1) & (v > 0) & (v < 1))
        if lanes:
            column = first_slot + slot
            width = load_vector(maps, WIDTH * maps.shape[1] + column)
            x, x_fraction, has_left, has_right = _locate_on_axis(u, width, fractions, cells)
            y, y_fraction, has_top, has_bottom = _locate_on_axis(
                v, load_vector(maps, column), fractions, cells
            )
            row = load_vector(maps, _FIRST_ROW * maps.shape[1] + column) + y * width + x
            store(cells, slot, where(has_top & has_left, row, -1))
            store(cells, BLOCK_SIZE + slot, where(has_top & has_right, row + 1, -1))
            store(cells, 2 * BLOCK_SIZE + slot, where(has_bottom & has_left, row + width, -1))
            store(cells, 3 * BLOCK_SIZE + slot, where(has_bottom & has_right, row + width + 1, -1))
            store(fractions, slot, (1 - x_fraction) * (1 - y_fraction))
            store(fractions, BLOCK_SIZE + slot, x_fraction * (1 - y_fraction))
            store(fractions, 2 * BLOCK_SIZE + slot, (1 - x_fraction) * y_fraction)
            store(fractions, 3 * BLOCK_SIZE + slot, x_fraction * y_fraction)
            store(fractions, X_FRACTION + slot, x_fraction)
            store(fractions, Y_FRACTION + slot, y_fraction)
            lanes &= pack_mask((has_left | has_right) & (has_top | has_bottom))
            store(cells, SLOT_LIST + count, load_vector(SET_BITS, lanes * LANES) + slot)
            count += count_bits(lanes)
        slot += LANES
    return count


@inline
def _locate_on_axis(position: Any, size: Any, floats: Array, integers: Array) -> Any:
    """Return the first pixel, the fraction, and whether it and the next pixel are in the map.

    `floats` and `integers` only give the dtypes.
    """
    extent = _convert_kind(size, floats)
    pixel = position * extent - 0.5
    is_inside = (pixel > -1) & (pixel < extent)
    pixel = where(is_inside, pixel, -2)
    first = where(is_inside & (pixel < 0), -1, _convert_kind(pixel, integers))
    has_first, has_next = (first >= 0) & (first < size), (first >= -1) & (first < size - 1)
    return first, pixel - _convert_kind(first, floats), has_first, has_next


@intrinsic
def _convert_kind(_: Any, vector: Any, array: Any) -> Any:
    """Cast integers to the float dtype of `array`, or truncate floats to its integer dtype."""
    result = VectorType(array.dtype, vector.lanes)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        cast = builder.sitofp if isinstance(array.dtype, types.Float) else builder.fptosi
        return cast(args[0], context.get_value_type(result))

    return result(vector, array), generate
