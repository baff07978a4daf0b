"""Simulate a spinning LiDAR in a street, so that examples and tests need no data set."""

from typing import NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.errors import InputError

_GROUND_Z = -1.8
_MAX_RANGE = 70.0


class Scan(NamedTuple):
    """float32 `points` [N,4] (x, y, z, reflectance), and the cars' `boxes` [B,7]."""

    points: Array
    boxes: Array


def simulate_scan(points: int = 35_000, *, seed: int = 0) -> Scan:
    """Return a scan of exactly `points` points, determined by `seed`.

    Like a real scan, it has rings on the ground, occlusions, a higher density near the sensor,
    and duplicate points.
    """
    if points < 0:
        raise InputError(f"points is {points}; expected 0 or more", field="points")
    rng = np.random.default_rng(seed)
    cars = _generate_cars(rng)
    ring_count = 32 if points < 80_000 else 64
    azimuth, elevation = np.meshgrid(
        np.linspace(-np.pi, np.pi, points * 5 // (4 * ring_count) + 1, endpoint=False),
        np.radians(np.linspace(-25, 3, ring_count)),
        indexing="ij",
    )
    horizontal = np.cos(elevation)
    rays = np.stack(
        [horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), np.sin(elevation)]
    ).reshape(3, -1)

    with np.errstate(divide="ignore", invalid="ignore"):
        distance = np.where(rays[2] < 0, _GROUND_Z / rays[2], np.inf)
        reflectance = np.full(len(distance), 0.15)
        # A car's surface lies a little inside its box, as with real labels.
        for box in [
            *(cars - [0, 0, 0, 0.2, 0.2, 0.1, 0]),
            *_generate_buildings(rng),
            *_generate_poles(rng),
        ]:
            box_distance = _intersect_rays_with_box(rays, box)
            reflectance[box_distance < distance] = rng.uniform(0.3, 0.9)
            distance = np.minimum(distance, box_distance)

    hit_rays = np.flatnonzero(distance < _MAX_RANGE)
    positions = rays[:, hit_rays] * (distance[hit_rays] + rng.normal(0, 0.015, len(hit_rays)))
    cloud = np.column_stack(
        [positions.T, reflectance[hit_rays] + rng.uniform(-0.1, 0.1, len(hit_rays))]
    )
    unique_rows = rng.permutation(len(cloud))[: points - points // 20]
    rows = np.sort(
        np.concatenate([unique_rows, rng.choice(unique_rows, points - len(unique_rows))])
    )
    return Scan(cloud[rows].astype(np.float32), cars.astype(np.float32))


def _stack_box_columns(*columns: float | Array) -> Array:
    return np.column_stack(np.broadcast_arrays(*columns))


def _generate_cars(rng: np.random.Generator) -> Array:
    x = np.repeat([-27.0, -17, -8, 8, 17, 27], 2) + rng.uniform(-2, 2, 12)
    y = np.tile([-1, 1], 6) * rng.uniform(3, 7, 12)
    length, height = rng.uniform(3.9, 5, 12), rng.uniform(1.45, 1.9, 12)
    return _stack_box_columns(x, y, _GROUND_Z, length, 1.9, height, rng.normal(0, 0.25, 12))


def _generate_buildings(rng: np.random.Generator) -> Array:
    x = np.repeat([-52.0, -33, -15, 15, 33, 52], 2)
    y = np.tile([-1, 1], 6) * rng.uniform(17, 22, 12)
    return _stack_box_columns(
        x, y, _GROUND_Z, rng.uniform(13, 17, 12), 10, 9, rng.normal(0, 0.04, 12)
    )


def _generate_poles(rng: np.random.Generator) -> Array:
    return _stack_box_columns(
        rng.uniform(-40, 40, 10), np.tile([-9.5, 9.5], 5), _GROUND_Z, 0.3, 0.3, 5, 0
    )


def _intersect_rays_with_box(rays: Array, box: Array) -> Array:
    """Return each ray's distance from the origin to the box, or infinity if it misses."""
    cos, sin = np.cos(box[6]), np.sin(box[6])
    rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    center = rotation @ (box[:3] + np.array([0, 0, box[5] / 2]))
    local_rays = np.einsum("ij,jn->in", rotation, rays)
    near, far = (
        (center - box[3:6] / 2)[:, None] / local_rays,
        (center + box[3:6] / 2)[:, None] / local_rays,
    )
    entry_distance, exit_distance = (
        np.minimum(near, far).max(axis=0),
        np.maximum(near, far).min(axis=0),
    )
    return np.where((entry_distance > 0) & (entry_distance < exit_distance), entry_distance, np.inf)
