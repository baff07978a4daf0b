from pointserve.core.operator import Example
from pointserve.operators.heatmap.declarations import draw_gaussian_to_heatmap

EXAMPLES = [
    Example(
        draw_gaussian_to_heatmap,
        {"centers": [[1, 0]], "radii": [1], "labels": [0], "shape": (1, 1, 4)},
        {"heatmap": [[[0.13533528, 1, 0.13533528, 0]]]},
    ),
]
