"""Neighbor search and sampling: torch_cluster, two KD-trees, and fpsample."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.agreement import Array, Outputs, check_close
from benchmarks.peers.registry import (
    LazyModule,
    Variant,
    Variants,
    register_peer,
    to_tensors,
    torch,
)
from benchmarks.timing import THREAD_COUNT
from pointserve import ops

cluster, fpsample = LazyModule("torch_cluster"), LazyModule("fpsample")
spatial, kdtree = LazyModule("scipy.spatial"), LazyModule("pykdtree.kdtree")

# Takes x, y, k and an optional r. Returns distances (infinite if missing) and indices.
Search = Callable[..., tuple[Array, Array]]


def search_scipy(x: Array, y: Array, k: int, r: float = np.inf) -> tuple[Array, Array]:
    tree = spatial.cKDTree(x, balanced_tree=False, compact_nodes=False)
    return tree.query(y, k, distance_upper_bound=r, workers=THREAD_COUNT if len(y) > 500 else 1)


def search_pykdtree(x: Array, y: Array, k: int, r: float | None = None) -> tuple[Array, Array]:
    return kdtree.KDTree(x).query(y, k, distance_upper_bound=r, sqr_dists=True)


def _sample_queries(x: Array, y: Array, r: float) -> tuple[Array, int]:
    """Return a few queries with under 5,000 neighbors, and a cap that none reaches."""
    rows = np.arange(0, len(y), -(-len(y) // 32))
    near = np.array([np.count_nonzero(np.square(x - y[row]).sum(axis=1) < r * r) for row in rows])
    return rows[near < 5000], int(near.max(initial=0, where=near < 5000)) + 8


def _check_uncapped(ours: Outputs, rows: Array, cap: int, theirs: list[Array]) -> None:
    """Check some queries against all their neighbors, since a peer's cap keeps other ones."""
    for row, all_neighbors in zip(rows, theirs, strict=True):
        if "edges" in ours:
            found = ours["edges"][1, ours["edges"][0] == row]
        else:
            found = ours["indices"][row, : ours["count"][row]]
        check_close(f"the neighbors of query {row}", found, np.sort(all_neighbors)[:cap])


def _count_neighbors(ours: Outputs, query_count: int) -> Array:
    return (
        np.bincount(ours["edges"][0], minlength=query_count) if "edges" in ours else ours["count"]
    )


def _prepare_tree_radius(search: Search, x: Array, y: Array, r: float, **cap: int) -> Variants:
    [k] = cap.values()

    def check_outputs(ours: Outputs, theirs: tuple[Array, Array]) -> None:
        check_close(
            "count",
            _count_neighbors(ours, len(y)),
            np.isfinite(theirs[0]).sum(axis=1),
            max_mismatch=1e-3,
        )
        rows, no_cap = _sample_queries(x, y, r)
        answers = zip(*search(x, y[rows], no_cap, r), strict=True) if len(rows) else []
        _check_uncapped(ours, rows, k, [found[distances < np.inf] for distances, found in answers])

    yield Variant(lambda: search(x, y, k, r), check_outputs)


def _prepare_tree_knn(search: Search, power: int, x: Array, y: Array, k: int) -> Variants:
    yield Variant(
        lambda: search(x, y, k),
        lambda ours, theirs: check_close("dist2", ours["dist2"], theirs[0] ** power),
    )


register_peer("SciPy", "radius", "ball_query")(partial(_prepare_tree_radius, search_scipy))
register_peer("pykdtree", "radius", "ball_query")(partial(_prepare_tree_radius, search_pykdtree))
register_peer("SciPy", "knn")(partial(_prepare_tree_knn, search_scipy, 2))
register_peer("pykdtree", "knn")(partial(_prepare_tree_knn, search_pykdtree, 1))


@register_peer("torch_cluster", "radius", "ball_query")
def _prepare_cluster_radius(x: Array, y: Array, r: float, **cap: int) -> Variants:
    [k], (xs, ys) = cap.values(), to_tensors(x, y)

    def check_outputs(ours: Outputs, theirs: Any) -> None:
        check_close(
            "count",
            _count_neighbors(ours, len(y)),
            np.bincount(theirs[0], minlength=len(y)),
            max_mismatch=1e-3,
        )
        rows, no_cap = _sample_queries(x, y, r)
        query, found = cluster.radius(xs, ys[rows], r, None, None, no_cap).numpy()
        _check_uncapped(ours, rows, k, [found[query == i] for i in range(len(rows))])

    yield Variant(lambda: cluster.radius(xs, ys, r, None, None, k, THREAD_COUNT), check_outputs)


@register_peer("torch_cluster", "knn")
def _prepare_cluster_knn(x: Array, y: Array, k: int) -> Variants:
    xs, ys = to_tensors(x, y)

    def check_outputs(ours: Outputs, theirs: Any) -> None:
        query, found = theirs.numpy()
        check_close(
            "dist2", ours["dist2"], np.square(x[found] - y[query]).sum(axis=1).reshape(-1, k)
        )

    yield Variant(lambda: cluster.knn(xs, ys, k, num_workers=THREAD_COUNT), check_outputs)


@register_peer("pykdtree", "dilated_ball_query")
def _prepare_tree_dilated_query(
    x: Array, y: Array, r: float, k: int, min_radius: float
) -> Variants:
    """A KD-tree has no inner radius, so this times the plain query, which is less work."""

    def check_outputs(ours: Outputs, _: Any) -> None:
        rows, no_cap = _sample_queries(x, y, r)
        answers = zip(*search_pykdtree(x, y[rows], no_cap, r), strict=True)
        hits = [found[(d2 == 0) | ((d2 >= min_radius**2) & (d2 < r * r))] for d2, found in answers]
        _check_uncapped(ours, rows, k, hits)

    yield Variant(lambda: search_pykdtree(x, y, k, r), check_outputs)


@register_peer("torch", "knn_grad")
def _prepare_torch_knn_grad(grad_out: Array, x: Array, y: Array, indices: Array) -> Variants:
    grad, xs, ys, rows = to_tensors(grad_out, x, y, indices.reshape(-1))

    def compute_gradients() -> tuple[Any, Any]:
        terms = xs.index_select(0, rows).view(*indices.shape, -1).sub_(ys[:, None])
        terms.mul_(2 * grad[..., None])
        return torch.zeros_like(xs).index_add_(0, rows, terms.flatten(0, 1)), -terms.sum(1)

    def check_outputs(ours: Outputs, theirs: tuple[Any, Any]) -> None:
        check_close("grad_x", ours["grad_x"], theirs[0].numpy())
        check_close("grad_y", ours["grad_y"], theirs[1].numpy())

    yield Variant(compute_gradients, check_outputs)


@register_peer("torch", "matrix_sampling")
def _prepare_torch_matrix_sampling(points: Array, num_points: int, **_: Any) -> Variants:
    """mmcv has only a CUDA kernel for this, so the peer is the loop that replaces it."""
    [matrix] = to_tensors(points)

    def sample() -> list[int]:
        picks, min_d2 = [0], matrix[0].clone()
        while len(picks) < num_points:
            picks.append(int(min_d2.argmax()))
            torch.minimum(min_d2, matrix[picks[-1]], out=min_d2)
        return picks

    yield Variant(
        sample, lambda ours, theirs: check_close("picks", ours["indices"], np.array(theirs))
    )


@register_peer("torch_cluster", "furthest_point_sampling", "sector_sampling", "feature_sampling")
def _prepare_cluster_sampling(
    points: Array, num_points: int = 0, batch: Array | None = None, counts: Array | None = None
) -> Variants:
    sizes = np.array([len(points)]) if batch is None else np.bincount(batch)
    ratios = ((num_points if counts is None else counts) - 0.5) / sizes
    cloud, ids, ratio = to_tensors(points, batch, ratios.astype(points.dtype))
    yield Variant(
        lambda: cluster.fps(cloud, ids, ratio, random_start=False),
        lambda ours, theirs: _check_same_picks(points[ours["indices"]], points[theirs]),
    )


@register_peer("fpsample", "furthest_point_sampling")
def _prepare_fpsample(points: Array, num_points: int) -> Variants:
    def check_outputs(_: Outputs, theirs: Array) -> None:
        # fpsample's tree determines its first pick.
        ours = ops.furthest_point_sampling(points, start=theirs[:1], num_points=num_points).indices
        _check_same_picks(points[ours], points[theirs])

    for height in (3, 5, 7, 9):
        if 2**height <= len(points):
            sample = fpsample.bucket_fps_kdline_sampling
            yield Variant(partial(sample, points, num_points, height, start_idx=0), check_outputs)


def _check_same_picks(ours: Array, theirs: Array) -> None:
    """Compare sets of positions, since duplicates and near ties may come in either order."""
    a, b = ({tuple(point) for point in picks.tolist()} for picks in (ours, theirs))
    check_close(
        "the picks",
        np.ones(len(a | b), bool),
        [p in a and p in b for p in a | b],
        max_mismatch=0.01,
    )
