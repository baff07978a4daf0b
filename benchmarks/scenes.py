"""The clouds, and what a detector would derive from each."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.agreement import Array, compute_row_keys
from pointserve import simulate_scan

VOXEL_SIZE = (0.1, 0.1, 0.15)
PILLAR_SIZE = (0.32, 0.32, np.inf)

# Each real scan's file, and the size of the simulated scan that replaces it.
REAL_SCANS = {
    "KITTI": ("kitti.bin", 17_238),
    "nuScenes": ("nuscenes.pcd.bin", 34_688),
    "street": ("street.npy", 198_130),
}
_SIMULATED_POINT_COUNT = 35_000
# The sensor's displacement between two sweeps of a cloud that is larger than its scan.
_SWEEP_OFFSET = np.array([5, 1, 0.15], np.float32)


def _cache_geometry(compute: Callable[["Scene"], Any]) -> Any:
    """Return a cached property that scenes share if they differ only in `channels`."""
    cached = lru_cache(maxsize=16)(compute)
    return property(lambda scene: cached(replace(scene, channels=0)), doc=compute.__doc__)


@dataclass(frozen=True)
class Scene:
    """The parameters of every workload.

    `scale` multiplies the numbers of points and boxes, and `density` the points per unit of area.
    Without a `seed`, `draw_integer` returns its default.
    """

    cloud: str = "simulated"
    channels: int = 16
    scale: float = 1
    density: float = 1
    is_shuffled: bool = False
    seed: int | None = None
    scan_directory: Path | None = None

    @property
    def file(self) -> Path | None:
        """The real scan, if this scene names one and the file exists."""
        if self.scan_directory and self.cloud in REAL_SCANS:
            file = self.scan_directory / REAL_SCANS[self.cloud][0]
            return file if file.exists() else None
        return None

    @property
    def scan_size(self) -> int:
        """The number of points at scale 1."""
        return REAL_SCANS[self.cloud][1] if self.cloud in REAL_SCANS else _SIMULATED_POINT_COUNT

    def scale_count(self, default: int, power: float = 1) -> int:
        return max(2, round(default * self.scale**power))

    def create_rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self.seed or 0, *key])

    def draw_integer(self, default: int, low: int, high: int) -> int:
        """Return an integer from `low` to `high`, both included."""
        if self.seed is None:
            return default
        return int(self.create_rng(low, high).integers(low, high, endpoint=True))

    def draw_values(self, *shape: int) -> Array:
        values = self.create_rng(*shape).random(shape, np.float32)
        values -= 0.5
        return values

    def draw_features(self, row_count: int) -> Array:
        return self.draw_values(row_count, self.channels)

    def reorder_rows(self, rows: Array) -> Array:
        return rows[self.create_rng().permutation(len(rows))] if self.is_shuffled else rows

    @_cache_geometry
    def xyz(self) -> Array:
        """Shifted sweeps of the scan, cropped around one point so that the density is kept."""
        scan = _load_scan(self.file, self.scan_size)
        xyz = np.concatenate([scan + n * _SWEEP_OFFSET for n in range(math.ceil(self.scale))])
        if (point_count := self.scale_count(self.scan_size)) < len(xyz):
            offsets = xyz - xyz[self.create_rng().integers(len(xyz))]
            distances = np.einsum("ij,ij->i", offsets, offsets)
            xyz = xyz[np.sort(np.argpartition(distances, point_count)[:point_count])]
        xyz[:, :2] /= math.sqrt(self.density)
        return self.reorder_rows(xyz)

    @_cache_geometry
    def points(self) -> Array:
        """The points [N,4], with a random reflectance."""
        return np.hstack([self.xyz, self.draw_values(len(self.xyz), 1) + 0.5])

    @_cache_geometry
    def extent(self) -> list[float]:
        """A detector's range: the cloud's bounds, but at most 200 x 200 x 8 m."""
        low = self.xyz.min(axis=0)
        high = np.minimum(self.xyz.max(axis=0) + 0.5, low + np.array([200, 200, 8]))
        return np.concatenate([low, high], dtype=np.float32).tolist()

    def compute_cells(self, size: tuple[float, float, float]) -> Array:
        """Return each point's (batch, z, y, x), on a grid that starts at the cloud's corner."""
        cells = np.floor((self.xyz - self.xyz.min(axis=0)) / np.array(size, np.float32))
        return np.pad(cells[:, ::-1].astype(np.int32), [(0, 0), (1, 0)])

    @_cache_geometry
    def pillars(self) -> Array:
        """Each point's 0.32 m pillar. A fourth column is the batch index."""
        column_count = self.draw_integer(3, 3, 4)
        return np.ascontiguousarray(self.compute_cells(PILLAR_SIZE)[:, -column_count:])

    @_cache_geometry
    def groups(self) -> Array:
        """Each point's pillar, as an index from 0."""
        return np.unique(compute_row_keys(self.pillars), return_inverse=True)[1].astype(np.int32)

    @_cache_geometry
    def sites(self) -> Array:
        """The occupied voxels: ascending, as `dynamic_scatter` returns them, unless shuffled."""
        return self.find_distinct_sites(self.compute_cells(VOXEL_SIZE))

    def find_distinct_sites(self, cells: Array) -> Array:
        return self.reorder_rows(cells[np.unique(compute_row_keys(cells), return_index=True)[1]])

    @property
    def grid(self) -> list[int]:
        return (self.sites[:, 1:].max(axis=0) + 1).tolist()

    def draw_boxes(self, count: int, per_object: int = 1) -> Array:
        """Return car-sized proposals, in clusters around points of the cloud."""
        rng = self.create_rng(count)
        object_count = math.ceil(count / per_object)
        bottoms = rng.choice(self.xyz, object_count) - [0, 0, 0.8]
        sizes, yaws = np.tile([4.2, 1.8, 1.6], (object_count, 1)), rng.uniform(-3, 3, object_count)
        cars = np.column_stack([bottoms, sizes, yaws])[np.arange(count) % object_count]
        return (cars + rng.uniform(-0.3, 0.3, cars.shape)).astype(np.float32)


@lru_cache
def _load_scan(file: Path | None, point_count: int) -> Array:
    if file is None:
        points = simulate_scan(point_count, seed=0).points
    elif file.suffix == ".npy":
        points = np.load(file)
    else:
        points = np.fromfile(file, "<f4").reshape(point_count, -1)
    return np.ascontiguousarray(points[:, :3], np.float32)
