"""Heatmaps in NumPy."""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.attributes import Triple
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run


@Primitive
def draw_gaussians(run: Run, centers: Array, radii: Array, labels: Array, shape: Triple) -> Array:
    """Return the float32 maximum, per class and pixel, of the objects' Gaussians."""
    heatmap = run.zeros(shape, np.float32)
    run.reserve(shape[1:], np.float64, copies=3)

    def draw_object(index: int, _: int) -> None:
        (x, y), radius = centers[index].tolist(), int(radii[index])
        rows, columns = (
            np.arange(max(center - radius, 0), min(center + radius + 1, size))
            for center, size in ((y, shape[1]), (x, shape[2]))
        )
        if labels[index] >= 0:
            distance2 = np.square(rows[:, None] - y, dtype=float) + np.square(
                columns - x, dtype=float
            )
            window = labels[index], rows[:, None], columns
            gaussian = np.exp(-18 * distance2 / (2 * radius + 1) ** 2)
            heatmap[window] = np.maximum(heatmap[window], gaussian)

    run.tiles("draw", len(centers), 1, draw_object, serial=True)
    return heatmap
