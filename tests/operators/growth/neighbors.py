import numpy as np

from tests.operators.growth import FLOAT32_MAX


def generate_calls(scene):
    points = scene.points
    ramp = np.linspace(0, 1e-3, len(points), dtype=np.float32)[:, None]
    # Ten sweeps, in microseconds since 1970.
    timestamps = 1.7e15 + 1e5 * scene.rng.integers(10, size=(len(points), 1))
    with_timestamps = np.hstack([points, timestamps]).astype(np.float32)
    for x in points, np.hstack([ramp, points]), with_timestamps:
        clouds = {"x": x, "y": x[::4]}
        yield "radius", {**clouds, "r": 0.5, "max_num_neighbors": 32}
        yield "ball_query", {**clouds, "r": 0.5, "k": 16, "min_radius": 0.2}
        yield "knn", {**clouds, "k": 8}
        yield "furthest_point_sampling", {"points": x, "num_points": len(x) // 8}
    yield "knn", {"x": points, "y": points[::64], "k": 600}
    # Every point is picked, so the duplicates tie at the end.
    yield "furthest_point_sampling", {"points": points, "num_points": len(points)}
    yield from _generate_padded_queries(points)
    # Zero padding among the queries, at the center of a ring.
    angles = scene.draw_values(len(points), 1) * 2 * np.pi
    ring = np.hstack([np.cos(angles), np.sin(angles)])
    yield "knn", {"x": ring, "y": np.zeros_like(ring[::4]), "k": 8}
    # Two tight clusters, with the queries halfway between them.
    clusters = scene.draw_values(len(points), 3) * np.float32(0.1)
    clusters[::2, 0] += 20
    yield "knn", {"x": clusters, "y": clusters[1::4] + np.float32([10, 0, 0]), "k": 8}
    # In 8 dimensions, any three columns put a growing number of points in each cell.
    features = scene.draw_values(len(points), 8) * np.float32(len(points) ** (1 / 8))
    yield "radius", {"x": features, "y": features[::4], "r": 0.5}

    rows = scene.rng.integers(len(points), size=(len(points), 3))
    yield "knn_grad", {"grad_out": points, "x": points, "y": points, "indices": rows}
    sites = scene.sites
    voxels = {"x": sites[:, 1:] * np.float32(0.4), "x_sites": sites}
    queries = {"y": points, "y_sites": scene.coors}
    yield "voxel_query", {**voxels, **queries, "max_range": 2, "r": 0.5, "k": 16}


def _generate_padded_queries(points):
    """Yield searches whose queries, unlike `points`, have a sentinel in the first column."""
    for sentinel in np.nan, FLOAT32_MAX:
        queries = points[::4].copy()
        queries[:, 0] = sentinel
        yield "radius", {"x": points, "y": queries, "r": 0.5, "max_num_neighbors": 32}
        yield "knn", {"x": points, "y": queries, "k": 8}
