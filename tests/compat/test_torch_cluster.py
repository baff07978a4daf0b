"""The torch_cluster drop-in, against literal values and brute-force searches."""

from types import SimpleNamespace

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from pointserve.compat import torch_cluster
from pointserve.compat.torch_cluster import pyg_lib

LINE = tensor([0.0, 1, 3, 7])


def create_points(point_count, column_count=3):
    generator = torch.Generator().manual_seed(point_count)
    return torch.rand(point_count, column_count, generator=generator, dtype=torch.float64)


def test_radius_keeps_the_32_lowest_indices_of_each_sample():
    x, y = create_points(200), create_points(10)
    batch_x, batch_y = torch.arange(200) // 100, torch.arange(10) // 5
    is_hit = (torch.cdist(y, x) < 0.55) & (batch_y[:, None] == batch_x)
    assert is_hit.sum(1).min() < 32 < is_hit.sum(1).max()
    expected = (is_hit & (is_hit.cumsum(1) <= 32)).nonzero().T
    assert_close(torch_cluster.radius(x, y, 0.55, batch_x, batch_y), expected)


def test_radius_graph_puts_the_query_in_row_1_by_default():
    assert torch_cluster.radius_graph(LINE, 2.5).tolist() == [[1, 0, 2, 1], [0, 1, 1, 2]]
    edges = torch_cluster.radius_graph(LINE, 1.5, loop=True, flow="target_to_source")
    assert edges.tolist() == [[0, 0, 1, 1, 2, 3], [0, 1, 0, 1, 2, 3]]


def test_radius_graph_can_exceed_the_cap_but_ignore_same_index_cannot():
    x = LINE[:3]
    edges = torch_cluster.radius_graph(x, 9, max_num_neighbors=1)
    assert edges.tolist() == [[1, 0, 0, 1], [0, 1, 2, 2]]
    edges = torch_cluster.radius(x, x, 9, max_num_neighbors=1, ignore_same_index=True)
    assert edges.tolist() == [[0, 1, 2], [1, 0, 0]]


def test_knn_omits_missing_neighbors():
    edges = torch_cluster.knn(LINE, tensor([2.5, 0, 0]), 2, tensor([0, 0, 0, 2]), tensor([0, 1, 2]))
    assert_close(edges, tensor([[0, 0, 2], [2, 1, 3]]))
    assert torch_cluster.knn(LINE[:0], LINE, 2).shape == (2, 0)


def test_cosine_knn_orders_by_angle():
    x, y = create_points(50), create_points(6)
    expected = torch.cosine_similarity(y[:, None], x, dim=2).topk(4).indices
    assert_close(torch_cluster.knn(x, y, 4, cosine=True)[1], expected.flatten())


def test_knn_graph_excludes_loops():
    assert torch_cluster.knn_graph(LINE, 1).tolist() == [[1, 0, 1, 2], [0, 1, 2, 3]]


def test_nearest_searches_the_same_sample():
    y, batch_x = tensor([6.0, 0]), tensor([0, 0, 1, 1])
    assert torch_cluster.nearest(LINE, y + 0.5).tolist() == [1, 1, 1, 0]
    assert torch_cluster.nearest(LINE, y, batch_x, tensor([0, 1])).tolist() == [0, 0, 1, 1]
    with pytest.raises(ValueError, match="2 points of x have no nearest point"):
        torch_cluster.nearest(LINE, y, batch_x)


@pytest.mark.parametrize(
    "samples", [{"batch": tensor([0, 0, 0, 2, 2, 2, 2, 2])}, {"ptr": [0, 3, 3, 8]}]
)
def test_fps_rounds_each_count_up(samples):
    src = tensor([0.0, 1, 3, 0, 9, 4, 1, 8])
    assert_close(torch_cluster.fps(src, random_start=False, **samples), tensor([0, 2, 3, 4, 5]))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        starts = torch.stack([torch_cluster.fps(src, ratio=0.1, **samples) for _ in range(40)])
    assert [set(column) for column in starts.T.tolist()] == [{0, 1, 2}, {3, 4, 5, 6, 7}]


@pytest.mark.parametrize("column_count", [1, 3, 4])
def test_grid_cluster_numbers_the_first_axis_fastest(column_count):
    pos = create_points(100, column_count)
    size, start = torch.full((column_count,), 0.25), torch.zeros(column_count)
    expected = ((pos * 4).long() * 4 ** torch.arange(column_count)).sum(1)
    assert_close(torch_cluster.grid_cluster(pos, size, start), expected)
    with pytest.raises(ValueError, match="outside the grid"):
        torch_cluster.grid_cluster(pos, size, start + 0.5)


def test_unsupported_arguments_are_refused():
    with pytest.raises(NotImplementedError, match=r"torch_cluster\.random_walk"):
        torch_cluster.random_walk()
    with pytest.raises(ValueError, match="flow is 'both'"):
        torch_cluster.knn_graph(LINE, 1, flow="both")
    with pytest.raises(ValueError, match="batch_size is 1"):
        torch_cluster.radius_graph(LINE, 1, tensor([0, 0, 1, 1]), batch_size=1)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_graclus_returns_a_maximal_matching(is_weighted):
    points = create_points(60)
    distances = torch.cdist(points, points)
    row, col = (distances < 0.25).nonzero().T
    weight = 1 - distances[row, col] if is_weighted else None
    clusters = torch_cluster.graclus_cluster(row, col, weight)
    assert clusters.bincount().max() == 2
    assert (clusters <= torch.arange(60)).all()
    assert clusters[clusters].equal(clusters)
    assert (distances[torch.arange(60), clusters] < 0.25).all()
    is_unmatched = clusters.bincount()[clusters] == 1
    assert not (is_unmatched[row] & is_unmatched[col] & (row != col)).any()


def test_missing_functions_of_pyg_lib_are_added_to_torch_ops(monkeypatch):
    monkeypatch.setattr(torch.ops, "pyg", functions := SimpleNamespace())
    missing = "FPS", "GRACLUS", "KNN", "NEAREST", "RADIUS"
    typing = SimpleNamespace(WITH_GRID_CLUSTER=True, **{f"WITH_{name}": False for name in missing})
    pyg_lib.patch_module(typing)
    assert all(vars(typing).values())
    assert not hasattr(functions, "grid_cluster")
    ptr, pairs = tensor([0, 2, 4]), [[0, 1, 2, 3], [1, 0, 3, 2]]
    assert functions.fps(LINE, ptr, 0.5, False).tolist() == [0, 2]
    assert functions.knn(LINE, LINE, ptr, ptr, 2, False, 1)[:, 1::2].tolist() == pairs
    assert functions.radius(LINE, LINE, ptr, ptr, 5, 32, 1, True).tolist() == pairs
    assert functions.nearest(LINE, tensor([9.0, 0]), ptr, ptr // 2).tolist() == [0, 0, 1, 1]
    clusters = functions.graclus_cluster(tensor([0, 1, 1, 2]), tensor([2, 0]), None)
    assert clusters.tolist() == [0, 1, 0]
