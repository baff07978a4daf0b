import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pointserve import ops
from tests.peers.remote import call_peer, in_peer_process

pytestmark = pytest.mark.peers


@pytest.fixture
def clouds(xyz, backend):
    """Return the scan as three samples, with fewer queries for the brute force of NumPy."""
    batch = np.arange(len(xyz)) * 3 // len(xyz)
    step = len(xyz) // (3000 if backend == "numba" else 300)
    return {"x": xyz, "y": xyz[::step].copy(), "batch_x": batch, "batch_y": batch[::step].copy()}


def test_radius_and_ball_query_agree_with_torch_cluster(backend, clouds):
    """Its cap keeps other neighbors, so its uncapped result is sorted and truncated here."""
    edges = call_peer("torch_cluster.radius", **clouds, r=0.8, max_num_neighbors=len(clouds["x"]))
    edges = edges[:, np.lexsort(edges[::-1])]
    assert_array_equal(ops.radius(**clouds, r=0.8, backend=backend).edges, edges)

    slot = np.arange(edges.shape[1]) - np.searchsorted(edges[0], edges[0])
    (query, found), slot = edges[:, slot < 32], slot[slot < 32]
    capped = ops.radius(**clouds, r=0.8, max_num_neighbors=32, backend=backend)
    assert_array_equal(capped.edges, [query, found])

    balls = ops.ball_query(**clouds, r=0.8, k=32, backend=backend)
    assert_array_equal(balls.indices[query, slot], found)
    assert_array_equal(balls.count, np.bincount(query))


def assert_same_neighbors(actual, x, y, indices):
    """Peers break ties differently, so indices are compared only where the distance is unique."""
    dist2 = np.square(x[indices] - y[:, None]).sum(axis=2)
    assert_allclose(actual.dist2, dist2, rtol=1e-6)
    gaps = np.diff(dist2, axis=1, prepend=-1) > 1e-5 * dist2
    unique = gaps[:, :-1] & gaps[:, 1:]
    assert unique.mean() > 0.5
    assert_array_equal(actual.indices[:, :-1][unique], indices[:, :-1][unique])


def test_knn_agrees_with_torch_cluster(backend, clouds):
    indices = call_peer("torch_cluster.knn", **clouds, k=16)[1].reshape(-1, 16)
    actual = ops.knn(**clouds, k=16, backend=backend)
    assert_same_neighbors(actual, clouds["x"], clouds["y"], indices)


@in_peer_process
def query_pykdtree(points, k):
    from pykdtree.kdtree import KDTree

    return KDTree(points.numpy()).query(points.numpy(), k)[1]


def test_knn_of_a_whole_scan_agrees_with_pykdtree(xyz):
    indices = query_pykdtree(xyz, 16)
    assert_same_neighbors(ops.knn(xyz, xyz, k=16, backend="numba"), xyz, xyz, indices)


def test_sampling_agrees_with_torch_cluster(backend, xyz):
    expected = call_peer("torch_cluster.fps", xyz, ratio=500 / len(xyz), random_start=False)
    actual = ops.furthest_point_sampling(xyz, num_points=len(expected), backend=backend).indices
    assert_array_equal(actual, expected)


@in_peer_process
def sample_with_fpsample(points, count):
    from fpsample import bucket_fps_kdline_sampling

    return bucket_fps_kdline_sampling(points.numpy(), count, 7, start_idx=0)


def test_sampling_agrees_with_fpsample(xyz):
    """Its tree determines its first pick, and which of two equal points it takes."""
    expected = xyz[sample_with_fpsample(xyz, 4096)]
    reordered = np.vstack([expected[:1], xyz])
    actual = ops.furthest_point_sampling(reordered, num_points=4096, backend="numba").indices
    assert_array_equal(np.unique(reordered[actual], axis=0), np.unique(expected, axis=0))


def test_sampling_with_counts_agrees_with_torch_cluster_in_67_dimensions(backend, xyz, rng):
    """The features are small integers, so no summation order rounds differently."""
    points = np.hstack([xyz[:3000].round(), rng.integers(30, size=(3000, 64))], dtype=np.float32)
    batch, counts = np.arange(3).repeat(1000), np.array([10, 200, 77])
    ratio = np.float32((counts - 0.5) / 1000)
    expected = call_peer("torch_cluster.fps", points, batch, ratio, random_start=False)
    actual = ops.furthest_point_sampling(points, batch=batch, counts=counts, backend=backend)
    assert_array_equal(actual.indices, expected)

    matrices = [np.square(s[:, None] - s).sum(axis=2) for s in points.reshape(3, 1000, -1)]
    options = {"batch": batch, "counts": counts, "precomputed": True, "backend": backend}
    assert_array_equal(
        ops.furthest_point_sampling(np.vstack(matrices), **options).indices, expected
    )


def test_sampling_with_start_and_repeats_agrees_with_torch_cluster(backend, xyz):
    """It starts at a random row, and picks repeats once only duplicates remain."""
    points = np.tile(xyz[:100], (2, 1))
    expected = call_peer("torch_cluster.fps", points, ratio=1.0, random_start=True)
    options = {"num_points": 200, "allow_repeats": True, "backend": backend}
    actual = ops.furthest_point_sampling(points, start=expected[:1], **options)
    assert_array_equal(actual.indices, expected)


def test_min_radius_agrees_with_the_difference_of_two_torch_cluster_searches(backend, xyz):
    x, y = xyz, xyz[::100].copy()
    outer, inner = (
        set(zip(*call_peer("torch_cluster.radius", x, y, r, max_num_neighbors=len(x)), strict=True))
        for r in (0.8, 0.4)
    )
    edges = np.array(sorted((outer - inner) | {(q, i) for q, i in inner if (x[i] == y[q]).all()}))
    actual = ops.ball_query(x, y, r=0.8, min_radius=0.4, k=16, backend=backend)
    for query, (row, count) in enumerate(zip(actual.indices, actual.count, strict=True)):
        assert_array_equal(row[:count], edges[edges[:, 0] == query, 1][:16])


@in_peer_process
def query_voxels_with_scipy(x, x_sites, y, y_sites, max_range, r, k):
    from scipy.spatial import cKDTree

    windows = cKDTree(x_sites).query_ball_point(y_sites, max_range, p=np.inf, return_sorted=True)
    balls = cKDTree(x).query_ball_point(y, r)
    return [sorted(set(a) & set(b))[:k] for a, b in zip(windows, balls, strict=True)]


def test_voxel_query_agrees_with_two_scipy_searches(backend, xyz):
    sites = np.pad((xyz - xyz.min(axis=0))[:, ::-1] // 0.1, [(0, 0), (1, 0)]).astype(np.int32)
    x_sites, first_rows = np.unique(sites, axis=0, return_index=True)
    points = xyz.astype(np.float64)
    tensors = points[first_rows], x_sites, points[::100].copy(), sites[::100].copy()
    attrs = {"max_range": 4, "r": 0.4567, "k": 16}
    actual = ops.voxel_query(*tensors, **attrs, backend=backend)
    hits = [row[:count].tolist() for row, count in zip(actual.indices, actual.count, strict=True)]
    assert hits == query_voxels_with_scipy(*tensors, **attrs)
