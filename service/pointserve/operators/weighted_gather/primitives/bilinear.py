"""Weighted sums of bilinear samples from feature maps, in NumPy."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.constraints import Constraint, raise_at_first
from pointserve.core.primitive import Primitive
from pointserve.core.run import NOT_REQUESTED, Run
from pointserve.core.tiling import choose_numpy_tile_size


class Samples(NamedTuple):
    """Where Q queries sample K cameras' maps at L levels and P points, for G channel groups.

    `locations` and `weights` may be transposed views. A location that is shared by all groups or
    all levels has size 1 on that axis.
    """

    map_shapes: Array  # [K,L,2], as (H,W)
    map_starts: Array  # [K,L]
    locations: Array  # [B,Q,G,K,L,P,2], as (u,v)
    weights: Array  # [B,Q,G,K,L,P]
    # Whether a location counts only if 0 < u, v < 1.
    interior_only: bool


class SampleGradients(NamedTuple):
    """Each has the shape and the memory layout of its input."""

    value: Array
    locations: Array
    weights: Array


class _Corner(NamedTuple):
    """One corner of the samples for which it lies inside the map."""

    sample: tuple[Array, ...]
    location: tuple[Array, ...]
    row: tuple[Array, ...]
    weight: Array
    weight_gradient: Array


@Constraint
def require_maps_within(
    run: Run, name: str, map_starts: Array, map_shapes: Array, row_count: int
) -> None:
    """Require that each map, of non-negative shape, lies within `row_count` rows."""
    run.reserve(map_starts.shape, np.int64, copies=2)
    ends = map_starts + map_shapes.prod(axis=-1, dtype=np.int64)
    if (is_invalid := (map_starts < 0) | (ends > row_count)).any():
        raise_at_first(
            name, map_starts, is_invalid, f"a map whose H * W rows lie in 0 to {row_count}"
        )


def allocate_like(run: Run, view: Array) -> Array:
    """Return zeros with the shape and the axis order in memory of `view`."""
    run.reserve(view.shape, view.dtype)
    return np.zeros_like(view)


def _find_corners(samples: Samples, start: int, stop: int) -> Iterator[_Corner]:
    sample = np.unravel_index(np.arange(start, stop), samples.weights.shape)
    location = tuple(i % size for i, size in zip(sample, samples.locations.shape, strict=False))
    batch, _, group, camera, level, _ = sample
    uv, size = samples.locations[location], samples.map_shapes[camera, level, ::-1]
    extent = size.astype(uv.dtype)
    pixel = uv * extent - 0.5
    is_inside = (pixel > -1) & (pixel < extent)
    if samples.interior_only:
        is_inside &= (uv > 0) & (uv < 1)
    origin = np.floor(np.where(is_inside, pixel, 0))
    fraction = pixel - origin
    for step in map(np.array, product((0, 1), repeat=2)):
        cell = origin.astype(np.int64) + step
        kept = np.flatnonzero((is_inside & (cell >= 0) & (cell < size)).all(axis=1))
        factors = np.where(step, fraction, 1 - fraction)[kept]
        row = samples.map_starts[camera, level] + cell[:, 1] * size[:, 0] + cell[:, 0]
        yield _Corner(
            tuple(index[kept] for index in sample),
            tuple(index[kept] for index in location),
            (batch[kept], row[kept], group[kept]),
            factors.prod(axis=1),
            np.where(step, extent, -extent)[kept] * factors[:, ::-1],
        )


def _visit_corners(
    run: Run, value: Array, samples: Samples, visit: Callable[[_Corner], None]
) -> None:
    def visit_tile(start: int, stop: int) -> None:
        for corner in _find_corners(samples, start, stop):
            visit(corner)

    tile_size = choose_numpy_tile_size(4 * value.shape[3] + 64)
    run.tiles("sample", samples.weights.size, tile_size, visit_tile, serial=True)


@Primitive
def sum_samples(run: Run, value: Array, samples: Samples) -> Array:
    """Return the weighted sums [B,Q,G,C] of the samples from `value` [B,S,G,C]."""
    out = run.zeros((*samples.weights.shape[:3], value.shape[3]), value.dtype)

    def add_corner(corner: _Corner) -> None:
        factor = samples.weights[corner.sample] * corner.weight
        np.add.at(out, corner.sample[:3], factor[:, None] * value[corner.row])

    _visit_corners(run, value, samples, add_corner)
    return out


@Primitive
def compute_sample_gradients(
    run: Run, value: Array, samples: Samples, grad_out: Array, for_value: bool, for_samples: bool
) -> SampleGradients:
    """Return the gradients of `sum_samples`: of `value`, and of the locations and weights."""
    gradients = allocate_gradients(run, value, samples, for_value, for_samples)

    def add_corner(corner: _Corner) -> None:
        weight, grad = samples.weights[corner.sample], grad_out[corner.sample[:3]]
        if for_value:
            np.add.at(gradients.value, corner.row, (weight * corner.weight)[:, None] * grad)
        if for_samples:
            dot = (value[corner.row] * grad).sum(axis=1)
            gradients.weights[corner.sample] += corner.weight * dot
            slope = (weight * dot)[:, None] * corner.weight_gradient
            np.add.at(gradients.locations, corner.location, slope)

    _visit_corners(run, value, samples, add_corner)
    return gradients


def allocate_gradients(
    run: Run, value: Array, samples: Samples, for_value: bool, for_samples: bool
) -> SampleGradients:
    return SampleGradients(
        run.zeros(value.shape, value.dtype) if for_value else NOT_REQUESTED,
        allocate_like(run, samples.locations) if for_samples else NOT_REQUESTED,
        allocate_like(run, samples.weights) if for_samples else NOT_REQUESTED,
    )
