import numpy as np

from tests.operators.draw import INT32_MAX
from tests.operators.workloads.arrays import (
    create_equal_points,
    draw_uniform,
)


def generate_calls(scene):
    queries = slice(0, None, len(scene.points) ** 2 // 4_000_000 if scene.batch is None else 3)
    clouds = {"x": scene.points, "y": scene.points[queries]}
    if scene.batch is not None:
        clouds |= {"batch_x": scene.batch, "batch_y": scene.batch[queries]}
    yield "radius", {**clouds, "r": 0.5}
    yield "radius", {**clouds, "r": 3, "max_num_neighbors": 32}
    yield "ball_query", {**clouds, "r": 1, "k": 16}
    yield "ball_query", {**clouds, "r": 1, "k": 16, "min_radius": 0.5}
    yield "knn", {**clouds, "k": 3 + scene.channels}
    yield "knn", {"x": scene.points, "y": scene.points[::300], "k": 300}
    indices = scene.rng.integers(-1, len(scene.points), (len(scene.points), 4))
    grad_out = scene.draw_values(*indices.shape)
    yield (
        "knn_grad",
        {"grad_out": grad_out, "x": scene.points, "y": scene.points, "indices": indices},
    )
    sites = scene.sites[0]
    x = (sites[:, 1:] % 1000 / 5).astype(scene.dtype)
    voxels = {"x": x, "x_sites": sites, "y": x[::40], "y_sites": sites[::40]}
    yield "voxel_query", {**voxels, "max_range": (2, 4, 4), "r": 0.8, "k": 16}
    sizes = (
        np.unique(scene.batch, return_counts=True)[1]
        if scene.batch is not None
        else [len(scene.points)]
    )
    pick_count = min(*sizes, 10_000_000 // len(scene.points))
    yield (
        "furthest_point_sampling",
        {"points": scene.points, "batch": scene.batch, "num_points": pick_count},
    )
    options = {"counts": [0, 70, 200], "start": [-1, 5, 80], "allow_repeats": True}
    features = np.nan_to_num(scene.features[:3000], posinf=0, neginf=0)
    yield "furthest_point_sampling", {"points": features, "ptr": [0, 0, 50, 3000], **options}
    matrices = {"points": scene.draw_values(900, 300), "ptr": [0, 300, 600, 900]}
    yield "furthest_point_sampling", {**matrices, "num_points": 250, "precomputed": True}


def create_high_dimensional_clouds():
    """Return points in so many dimensions that a spatial index prunes nothing."""
    return {"x": draw_uniform(100_000, 24), "y": draw_uniform(100_000, 24)[::-1] + np.float32(0.1)}


def create_sphere_clouds():
    """Return points on a sphere, and distinct queries at its center that must test them all."""
    directions = np.random.default_rng(0).standard_normal((10**6, 3), np.float32)
    sphere = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    return {"x": sphere, "y": draw_uniform(10**6, 3) * np.float32(1e-7)}


def create_voxel_clouds(count):
    """Return `count` voxels in one row, and as many queries with no hit among them."""
    sites = np.arange(count, dtype=np.int32)[:, None] * np.int32([0, 0, 0, 1])
    x = draw_uniform(count, 3)
    return {"x": x, "x_sites": sites, "y": x + 9, "y_sites": sites, "max_range": count, "r": 1}


OVERSIZED_CALLS = [
    ("voxel_query", lambda: {**create_voxel_clouds(1000), "k": INT32_MAX}),
    (
        "furthest_point_sampling",
        lambda: {"points": draw_uniform(9, 3), "num_points": INT32_MAX, "allow_repeats": True},
    ),
    ("radius", lambda: {**create_equal_points(300_000), "r": 1}),
    ("ball_query", lambda: {**create_equal_points(1000), "r": 1, "k": INT32_MAX}),
    ("knn", lambda: {**create_equal_points(1000), "k": INT32_MAX}),
]
LONG_CALLS = [
    ("radius", lambda: {**create_high_dimensional_clouds(), "r": 0.4}),
    ("ball_query", lambda: {**create_high_dimensional_clouds(), "r": 0.4, "k": 1}),
    ("knn", lambda: {**create_high_dimensional_clouds(), "k": 1}),
    ("knn", lambda: {**create_sphere_clouds(), "k": 1}),
    ("voxel_query", lambda: {**create_voxel_clouds(300_000), "k": 1}),
    ("furthest_point_sampling", lambda: {"points": draw_uniform(10**5, 24), "num_points": 10**5}),
]
