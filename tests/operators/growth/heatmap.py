import numpy as np


def generate_calls(scene):
    centers = scene.points[::8, :2].clip(-1e9, 1e9).astype(np.int32)
    objects = {"centers": centers, "radii": np.full(len(centers), 2), "labels": centers[:, 0] % 2}
    yield "draw_gaussian_to_heatmap", {**objects, "shape": (2, int(scene.side), int(scene.side))}
