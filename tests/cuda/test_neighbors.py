"""The paths of the neighbor kernels that small inputs do not reach."""

import numpy as np
import pytest
import torch

from pointserve import ops
from pointserve.kernels.triton.device import DEVICE
from pointserve.kernels.triton.neighbors import sampling
from pointserve.kernels.triton.spatial import matches
from pointserve.kernels.triton.spatial.tree import ARITY, build_tree
from tests.cuda.harness import assert_matches_numpy, requires_gpu

SEARCHES = {
    "radius": ("radius", {"r": 1.5}),
    "capped_radius": ("radius", {"r": 2, "max_num_neighbors": 3}),
    "ball_query": ("ball_query", {"r": 2, "k": 3, "min_radius": 1.5}),
    "knn": ("knn", {"k": 3}),
}


def make_lattice_cloud(point_count, extent, dims=3, dtype=np.float32, seed=0):
    """Return integer points, which have ties and duplicates, with some invalid and extreme rows."""
    generator = np.random.default_rng(seed)
    points = generator.integers(-extent, extent, (point_count, dims)).astype(dtype)
    extremes = [np.nan, np.inf, -np.inf, np.finfo(dtype).max, np.finfo(dtype).min]
    points[generator.choice(point_count, len(extremes), replace=False), -1] = extremes
    return points


@pytest.mark.parametrize("search", SEARCHES)
def test_search_in_a_sorted_tree_with_uneven_samples(search):
    name, attributes = SEARCHES[search]
    x, y = make_lattice_cloud(ARITY.value**2 + 200, 8), make_lattice_cloud(12, 8, seed=1)
    offsets = {"ptr_x": [0, 45, 45, 1100, len(x)], "ptr_y": [0, 2, 3, 10, len(y)]}
    outputs = assert_matches_numpy(name, {"x": x, "y": y, **offsets, **attributes})
    assert next(iter(outputs.values())).max() > 45


@pytest.mark.parametrize("search", ["radius", "knn"])
def test_search_in_a_tree_of_three_levels(search):
    name, attributes = SEARCHES[search]
    x = np.arange(ARITY.value**3 + 100, dtype=np.float64)[::-1, None]
    assert_matches_numpy(name, {"x": x, "y": x[[0, 99, 100, -1]] + 0.5, **attributes})


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        pytest.param("radius", {"r": 3}, id="sorted_edges"),
        pytest.param("radius", {"r": 3, "max_num_neighbors": 5}, id="capped_edges"),
        pytest.param("ball_query", {"r": 3, "k": 6}, id="ball_query"),
        pytest.param("knn", {"k": 6}, id="knn"),
    ],
)
def test_more_neighbors_than_slots(monkeypatch, name, attributes):
    monkeypatch.setattr(matches, "SLOT_COUNTS", (4,))
    x = make_lattice_cloud(50, 3)
    arguments = {"x": x, "y": x[:9], "ptr_x": [0, 5, 50], "ptr_y": [0, 2, 9], **attributes}
    assert_matches_numpy(name, arguments)


@pytest.mark.parametrize("cloud", ["plain", "tiny", "offset", "sentinels", "timestamps"])
def test_a_point_is_inside_few_leaves(cloud):
    generator = np.random.default_rng(0)
    points = generator.uniform(-50, 50, (4096, 3))
    is_sentinel, timestamps = generator.random((4096, 1)) < 0.4, generator.integers(3, size=4096)
    points = {
        "plain": points,
        "tiny": points * 1e-12,
        "offset": points + 1e9,
        "sentinels": np.where(is_sentinel, np.finfo(np.float32).max, points),
        "timestamps": np.column_stack([1e9 + timestamps * 1e6, points]),
    }[cloud]
    x = torch.tensor(points, device=DEVICE.torch_device)
    ptr = torch.tensor([0, len(x)], dtype=torch.int32, device=x.device)
    tree, _ = build_tree(ops.engine.start_run(), x, x, ptr)
    lows, highs = np.hsplit(tree.bounds[:, : tree.leaf_capacity].T.cpu().numpy(), 2)
    queries = points[~is_sentinel[:, 0], None]
    # Without a spatial order, a point would be inside most of the 128 leaves.
    assert 1 <= ((lows <= queries) & (queries <= highs)).all(axis=2).sum(axis=1).mean() < 8


def test_sparse_batch_ids_are_compacted():
    points, batch = np.zeros((4, 3), np.float32), np.array([0, 7, 7, 2**31 - 1])
    arguments = {"x": points, "y": points[:3], "batch_x": batch, "batch_y": [3, 7, 2**31 - 1]}
    edges = assert_matches_numpy("radius", {**arguments, "r": 1})["edges"]
    assert edges.tolist() == [[1, 1, 2], [1, 2, 3]]


@pytest.mark.parametrize(("max_bucket_count", "dims"), [(16, 2), (2, 5)])
@pytest.mark.parametrize("allow_repeats", [False, True])
def test_sampling_with_several_buckets(monkeypatch, max_bucket_count, dims, allow_repeats):
    monkeypatch.setattr(sampling, "BLOCK_SIZE", 32)
    monkeypatch.setattr(sampling, "MAX_BUCKET_COUNT", max_bucket_count)
    arguments = {
        "points": make_lattice_cloud(140, 4, dims),
        "ptr": [0, 10, 140],
        "counts": [12 if allow_repeats else 3, 10],
        "allow_repeats": allow_repeats,
    }
    assert isinstance(assert_matches_numpy("furthest_point_sampling", arguments), dict)


@requires_gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        *SEARCHES.values(),
        ("radius", {"r": 9}),
        ("ball_query", {"r": 9, "k": 300}),
        ("knn", {"k": 300}),
    ],
)
def test_search_in_a_large_cloud_with_ties(name, attributes, dtype):
    x, y = make_lattice_cloud(40_000, 16, 3, dtype), make_lattice_cloud(300, 16, 3, dtype, seed=1)
    assert_matches_numpy(name, {"x": x, "y": y, **attributes})
