"""Patches `torch_geometric.typing`. From 2.8 on, PyG calls torch_cluster's functions in pyg-lib."""

from types import ModuleType

import torch
from torch import Tensor

from pointserve.compat import torch_cluster

KNOWN_DIFFERENCES = {
    "PyTorch Geometric": (
        "From 2.8 on, it calls pyg-lib instead of torch_cluster. If that is not installed, its "
        "`fps`, `graclus`, `knn`, `nearest`, `radius` and `voxel_grid`, and the graphs and layers "
        "built on them, run on these functions."
    ),
}


def patch_module(module: ModuleType) -> None:
    """Add each function that PyG reports as missing to `torch.ops.pyg`."""
    for flag, name, function in (
        ("WITH_FPS", "fps", _sample_furthest_points),
        ("WITH_GRACLUS", "graclus_cluster", _match_nodes),
        ("WITH_GRID_CLUSTER", "grid_cluster", torch_cluster.grid_cluster),
        ("WITH_KNN", "knn", _find_knn_edges),
        ("WITH_NEAREST", "nearest", _find_nearest_points),
        ("WITH_RADIUS", "radius", _find_radius_edges),
    ):
        if getattr(module, flag, None) is False:
            setattr(torch.ops.pyg, name, function)
            setattr(module, flag, True)


def _sample_furthest_points(src: Tensor, ptr: Tensor, ratio: float, random_start: bool) -> Tensor:
    return torch_cluster.fps(src, None, ratio, random_start, ptr=ptr)


def _match_nodes(rowptr: Tensor, col: Tensor, weight: Tensor | None) -> Tensor:
    row = torch.repeat_interleave(rowptr.diff())
    return torch_cluster.graclus_cluster(row, col, weight, len(rowptr) - 1)


def _find_knn_edges(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None,
    ptr_y: Tensor | None,
    k: int,
    cosine: bool,
    num_workers: int,
) -> Tensor:
    return torch_cluster.knn(x, y, k, _to_batch(ptr_x), _to_batch(ptr_y), cosine)


def _find_nearest_points(
    x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None
) -> Tensor:
    return torch_cluster.nearest(x, y, _to_batch(ptr_x), _to_batch(ptr_y))


def _find_radius_edges(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None,
    ptr_y: Tensor | None,
    r: float,
    max_num_neighbors: int,
    num_workers: int,
    ignore_same_index: bool,
) -> Tensor:
    batches = _to_batch(ptr_x), _to_batch(ptr_y)
    return torch_cluster.radius(
        x, y, r, *batches, max_num_neighbors, ignore_same_index=ignore_same_index
    )


def _to_batch(ptr: Tensor | None) -> Tensor | None:
    return None if ptr is None else torch.repeat_interleave(ptr.diff())
