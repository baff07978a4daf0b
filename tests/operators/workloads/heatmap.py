import numpy as np

from tests.operators.workloads.arrays import zeros


def generate_calls(scene):
    centers, radii = scene.rng.integers(-5, 190, (300, 2)), scene.rng.integers(12, size=300)
    objects = {"centers": centers, "radii": radii, "labels": scene.rng.integers(-1, 3, 300)}
    yield "draw_gaussian_to_heatmap", {**objects, "shape": (3, 180, 170)}


def create_large_objects(count, size):
    objects = {"centers": zeros(count, 2), "radii": np.full(count, size), "labels": zeros(count)}
    return {**objects, "shape": (1, size, size)}


OVERSIZED_CALLS = [("draw_gaussian_to_heatmap", lambda: create_large_objects(1, 10**5))]
LONG_CALLS = [("draw_gaussian_to_heatmap", lambda: create_large_objects(10**5, 1000))]
