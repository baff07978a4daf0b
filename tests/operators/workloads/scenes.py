"""Point clouds that are large enough for kernels to split, sort and build trees."""

from functools import cache, cached_property

import numpy as np

from pointserve import ops, simulate_scan
from tests.operators.draw import NOT_FINITE, InputGenerator

VOXELS = {"voxel_size": (0.2, 0.2, 0.25), "coors_range": (-64, -64, -3, 64, 64, 5)}
PILLARS = {"voxel_size": (0.64, 0.64, 8), "coors_range": VOXELS["coors_range"]}


class Scene:
    """A point cloud, with the voxels, sites and boxes that a detector derives from it."""

    def __init__(self, points, channels, dtype=np.float32, sample_count=1, finite=True):
        self.rng = np.random.default_rng(len(points))
        self.points, self.channels, self.dtype = points[:, :3].astype(dtype), channels, dtype
        self.batch = (
            np.sort(self.rng.integers(sample_count, size=len(points))) if sample_count > 1 else None
        )
        self.features = self.draw_values(len(points), channels)
        if not finite:
            InputGenerator(0).overwrite_entries(self.features, NOT_FINITE, 0.01)

    def draw_values(self, *shape):
        """Draw values with a nonzero mean, so sums do not cancel, and few levels, so maxima tie."""
        return (self.rng.integers(-20, 60, shape, np.int8) / 30).astype(self.dtype)

    @cached_property
    def coors(self):
        return ops.dynamic_voxelize(self.points, self.batch, **PILLARS, backend="numpy").coors

    @cached_property
    def pillars(self):
        return ops.dynamic_scatter(self.features, self.coors, return_argmax=True, backend="numpy")

    @cached_property
    def sites(self):
        """The sites in point order, and their spatial shape."""
        batch = [0] if self.batch is None else self.batch
        caps = {"max_points": 1, "max_voxels": 20_000}
        sites = ops.hard_voxelize(self.points, batch, **VOXELS, **caps, backend="numpy").coors
        if abs(self.points[np.isfinite(self.points)]).max() > 1e3:
            sites = np.vstack([sites, [0, 2**30, 2**30, 2**30]])
        return sites, (sites[:, 1:].max(axis=0) + 3).tolist()

    def draw_boxes(self, count):
        """Draw car-sized boxes with random yaw, each around one of the points."""
        centres = self.rng.choice(self.points[(abs(self.points) < 100).all(axis=1)], count)
        low, high = [-0.5, -0.5, -1, 3, 1.5, 1.4, -4], [0.5, 0.5, 0, 5, 2, 2, 4]
        boxes = self.rng.uniform(low, high, (count, 7))
        boxes[:, :3] += centres
        return boxes.astype(self.dtype)


def _simulate_points(point_count):
    return simulate_scan(point_count, seed=point_count).points[:, :3]


def _add_outlier(points):
    points[len(points) // 2] = 1e30
    return InputGenerator(0).overwrite_entries(points, NOT_FINITE, 0.002)


def _shuffle_rows(points):
    return np.random.default_rng(0).permutation(points)


SCENES = {
    "scan": lambda: Scene(_simulate_points(20_000), 16),
    "large": lambda: Scene(_simulate_points(70_001), 4, finite=False),
    "shuffled": lambda: Scene(_shuffle_rows(_simulate_points(9000)), 17, np.float64),
    "outlier": lambda: Scene(_add_outlier(_simulate_points(6000)), 33, finite=False),
    "single_point": lambda: Scene(np.full((10_000, 3), 1.5), 70),
    "line": lambda: Scene(np.linspace([-60, -60, 0], [60, 60, 0], 12_000), 3),
    "lattice": lambda: Scene(_shuffle_rows(np.argwhere(np.ones((40, 30, 9))) / 4), 1, np.float16),
    "batched": lambda: Scene(_shuffle_rows(_simulate_points(5000)), 64, sample_count=3),
    "deep": lambda: Scene(_simulate_points(4000) / 6, 130),
    "tiny_batches": lambda: Scene(_simulate_points(8000) / 30, 8, sample_count=1000),
}


@cache
def get_scene(name):
    return SCENES[name]()
