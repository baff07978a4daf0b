"""Heatmaps in Numba."""

import math

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.attributes import Triple
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import int64
from pointserve.operators.heatmap import primitives

# Pixels that are drawn between two checkpoints.
_PIXELS_PER_CALL = 1 << 22


@primitives.draw_gaussians.register("numba")
def draw_gaussians(run: Run, centers: Array, radii: Array, labels: Array, shape: Triple) -> Array:
    heatmap, next_object = run.zeros(shape, np.float32), 0
    column_factors = run.empty(shape[2], np.float64)
    with run.one_tile("draw", len(centers)):
        while next_object < len(centers):
            run.checkpoint()
            next_object = _draw_objects(
                next_object, centers, radii, labels, heatmap, column_factors
            )
    return heatmap


@kernel
def _draw_objects(
    index: int, centers: Array, radii: Array, labels: Array, heatmap: Array, column_factors: Array
) -> int:
    """Draw from object `index` on, and return the first that is left. A Gaussian is separable."""
    pixel_count = 0
    while index < len(centers) and pixel_count < _PIXELS_PER_CALL:
        x, y, radius = int64(centers[index, 0]), int64(centers[index, 1]), int64(radii[index])
        left, right = max(x - radius, 0), min(x + radius + 1, heatmap.shape[2])
        top, bottom = max(y - radius, 0), min(y + radius + 1, heatmap.shape[1])
        if labels[index] >= 0 and left < right and top < bottom:
            scale = -18 / (2.0 * radius + 1) ** 2
            for column in range(left, right):
                column_factors[column] = math.exp(scale * float(column - x) ** 2)
            for row in range(top, bottom):
                pixels, factor = heatmap[labels[index], row], math.exp(scale * float(row - y) ** 2)
                for column in range(left, right):
                    pixels[column] = max(pixels[column], factor * column_factors[column])
            pixel_count += (right - left) * (bottom - top)
        index += 1
    return index
