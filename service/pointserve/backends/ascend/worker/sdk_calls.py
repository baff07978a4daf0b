"""One function per operator, which calls the SDK on device tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from mx_driving import _C
from torch import Tensor

_POOL_MODES = {"max": 0, "avg": 1}
# The binding checks a channel count, on which the rulebook does not depend.
_PLACEHOLDER_CHANNEL_COUNT = 8


def radius(
    x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, *, r: float, max_neighbor_count: int
) -> dict[str, Tensor]:
    padded_edges, edge_count = _C.radius(x, y, ptr_x, ptr_y, r, max_neighbor_count)
    return {"edges": padded_edges[:, : int(edge_count[0])]}


def _run_roi_pool(
    rois: Tensor, pts: Tensor, features: Tensor, grid: Sequence[int], table_width: int, mode: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pooled features, their argmax, and each cell's count and point indices."""
    pooled = features.new_zeros((len(rois), *grid, features.shape[1]))
    argmax = features.new_zeros(pooled.shape, dtype=torch.int32)
    table = features.new_zeros((len(rois), *grid, table_width), dtype=torch.int32)
    _C.npu_roiaware_pool3d_forward(rois, pts, features, argmax, table, pooled, _POOL_MODES[mode])
    return pooled, argmax, table


def roiaware_pool3d(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    *,
    grid: Sequence[int],
    table_width: int,
    mode: str,
) -> dict[str, Tensor]:
    pooled, argmax, _ = _run_roi_pool(rois, pts, pts_feature, grid, table_width, mode)
    return {"pooled": pooled, "argmax": argmax} if mode == "max" else {"pooled": pooled}


def roiaware_maxpool3d_grad(
    table: Tensor, argmax: Tensor, grad_out: Tensor, *, point_count: int
) -> dict[str, Tensor]:
    grad_in = _C.roiaware_pool3d_grad(table, argmax, grad_out, point_count, _POOL_MODES["max"])
    return {"grad_in": grad_in}


def roiaware_avgpool3d_grad(
    rois: Tensor, pts: Tensor, grad_out: Tensor, *, table_width: int
) -> dict[str, Tensor]:
    _, _, table = _run_roi_pool(rois, pts, pts, grad_out.shape[1:4], table_width, "avg")
    # The kernel does not read argmax, but the binding requires the shape of grad_out.
    argmax = grad_out.new_zeros(grad_out.shape, dtype=torch.int32)
    grad_in = _C.roiaware_pool3d_grad(table, argmax, grad_out, len(pts), _POOL_MODES["avg"])
    return {"grad_in": grad_in}


def dynamic_scatter(feats: Tensor, coors: Tensor, *, reduction: str) -> dict[str, Tensor]:
    voxel_count, keys, starts, order, _ = _C.unique_voxel(_C.point_to_voxel(coors, [], [], "XYZ"))
    reduced, _ = _C.npu_dynamic_scatter(feats, coors, starts, order, voxel_count, reduction)
    voxel_coors = _C.voxel_to_point(keys, [], [], "XYZ")
    return {"voxel_feats": reduced, "voxel_coors": voxel_coors, "starts": starts, "order": order}


def dynamic_scatter_grad(
    grad: Tensor, starts: Tensor, order: Tensor, mask: Tensor, *, reduction: str
) -> dict[str, Tensor]:
    grad_feats = grad.new_zeros((len(order), grad.shape[1]))
    _C.npu_dynamic_scatter_grad(grad_feats, grad, starts, order, mask, reduction)
    return {"grad_feats": grad_feats}


def scatter_mean(
    src: Tensor, index: Tensor, out: Tensor | None = None, *, dim: int, group_count: int
) -> dict[str, Tensor]:
    means, _ = _C.npu_scatter_mean(src, index, out, dim, group_count)
    return {"means": means}


def scatter_mean_grad(grad: Tensor, index: Tensor, count: Tensor, *, dim: int) -> dict[str, Tensor]:
    return {"grad_in": _C.npu_scatter_mean_grad(grad, index, count, dim)}


def sparse_conv3d_rulebook(
    sites: Tensor,
    *,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    out_shape: list[int],
    batch_count: int,
) -> dict[str, Tensor]:
    slot_sites, keys = _C.npu_sparse_conv3d(
        sites, kernel, stride, padding, _PLACEHOLDER_CHANNEL_COUNT, out_shape, batch_count
    )
    _, _, starts, order, first_slots = _C.unique_voxel(keys)
    return {"outputs": slot_sites[first_slots], "starts": starts, "order": order}


def sparse_inverse_conv3d_img2col(
    features: Tensor, ends: Tensor, slots: Tensor, *, kernel: list[int]
) -> dict[str, Tensor]:
    sites = slots.new_zeros((len(slots) // math.prod(kernel), 4))  # Only the row count is read.
    channel_count = features.shape[1]
    return {
        "img2col": _C.npu_sparse_inverse_conv3d(features, sites, ends, slots, kernel, channel_count)
    }


def sparse_inverse_conv3d(
    features: Tensor, ends: Tensor, slots: Tensor, weight: Tensor, bias: Tensor | None = None
) -> dict[str, Tensor]:
    columns = sparse_inverse_conv3d_img2col(features, ends, slots, kernel=list(weight.shape[:3]))
    out = columns["img2col"] @ weight.reshape(-1, weight.shape[4])
    return {"features": out if bias is None else out + bias}
