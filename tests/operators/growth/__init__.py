"""Calls whose size follows a scene's. Each family has a module of its name, which defines
`generate_calls(scene)`: it yields (operator name, arguments), for each of its operators.
"""

from functools import cached_property

import numpy as np

from pointserve import ops

FLOAT32_MAX = np.finfo(np.float32).max
POINTS_PER_SQUARE_METRE = 16


def _overwrite_rows(rows, share, value):
    is_overwritten = np.random.default_rng(1).random(len(rows)) < share
    return np.where(is_overwritten[:, None], value, rows).astype(rows.dtype)


# Each takes and returns rows of points or boxes.
DISTORTIONS = {
    "shuffled": lambda rows: np.random.default_rng(0).permutation(rows),
    "padded": lambda rows: np.vstack(
        [rows[: len(rows) // 2], np.zeros_like(rows[len(rows) // 2 :])]
    ),
    "duplicated": lambda rows: _overwrite_rows(rows, 0.5, rows[len(rows) // 2]),
    "sentinel": lambda rows: np.hstack(
        [_overwrite_rows(rows[:, :3], 0.4, FLOAT32_MAX), rows[:, 3:]]
    ),
}


class GrowthScene:
    """Points of constant density, so that ten times the points need ten times the work."""

    def __init__(self, point_count, distortion):
        self.point_count, self.distortion = point_count, distortion
        self.rng = np.random.default_rng(point_count)
        self.side = (point_count / POINTS_PER_SQUARE_METRE) ** 0.5
        self.grid = {"voxel_size": (0.4,) * 3, "coors_range": (0, 0, 0, self.side, self.side, 2)}
        self.points = DISTORTIONS[distortion](self._draw_positions(point_count))

    def _draw_positions(self, count):
        """Draw positions in scan order: row by row, each 1 m wide."""
        xyz = self.rng.uniform(0, [self.side, self.side, 2], (count, 3)).astype(np.float32)
        return xyz[np.lexsort([xyz[:, 0], xyz[:, 1] // 1])]

    def draw_values(self, *shape):
        return self.rng.random(shape, np.float32)

    def draw_boxes(self, count):
        sizes = self.rng.uniform([1, 1, 1, -3], [3, 2, 2, 3], (count, 4)).astype(np.float32)
        return DISTORTIONS[self.distortion](np.hstack([self._draw_positions(count), sizes]))

    @cached_property
    def coors(self):
        """Each point's voxel [N,4], with rows of -1 for the sentinels."""
        return ops.dynamic_voxelize(self.points, batch=0, **self.grid, backend="numpy").coors

    @cached_property
    def voxels(self):
        features = self.draw_values(self.point_count, 5)
        return ops.dynamic_scatter(features, self.coors, return_argmax=True, backend="numpy")

    @cached_property
    def sites(self):
        """The distinct voxels in point order. A sentinel is one site far from the others."""
        _, first_rows = np.unique(self.coors, axis=0, return_index=True)
        sites = self.coors[np.sort(first_rows)]
        return np.where(sites < 0, [0, 2**20, 2**20, 2**20], sites).astype(np.int32)
