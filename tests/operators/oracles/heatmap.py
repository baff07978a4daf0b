import math

import numpy as np

from tests.operators.oracles.rules import Approximate


def draw_gaussian_to_heatmap(centers, radii, labels, *, shape):
    heatmap = np.zeros(shape)
    for label, row, column in np.ndindex(shape):
        for (x, y), radius in zip(
            centers[labels == label].tolist(), radii[labels == label].tolist(), strict=True
        ):
            if max(abs(column - x), abs(row - y)) <= radius:
                sigma = (2 * radius + 1) / 6
                value = math.exp(-((column - x) ** 2 + (row - y) ** 2) / (2 * sigma**2))
                heatmap[label, row, column] = max(heatmap[label, row, column], value)
    return {"heatmap": Approximate(heatmap, 1e-12, np.dtype(np.float32))}
