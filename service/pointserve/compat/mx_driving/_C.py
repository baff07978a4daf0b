"""`mx_driving._C`: the extension's functions. Callers wrap them in their own autograd functions."""

# ruff: noqa: N999

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.mx_driving.ops import bev, box_overlap, neighbors
from pointserve.compat.mx_driving.ops.box_overlap import npu_rotated_iou, npu_rotated_overlaps
from pointserve.compat.mx_driving.ops.box_points import npu_points_in_box, npu_points_in_box_all
from pointserve.compat.mx_driving.ops.scatter import Reduction, resolve_arguments
from pointserve.compat.mx_driving.ops.unimplemented import resolve_missing_name
from pointserve.compat.mx_driving.ops.voxels import (
    check_layout,
    hard_voxelize,
    locate_points,
    unique_voxel,
    view_as_int32,
)
from pointserve.compat.padded_batches import find_nearest_neighbors, sample_furthest_points
from pointserve.compat.pcdet.bev_pool_ext import bev_pool_backward as npu_bev_pool_backward
from pointserve.compat.pcdet.bev_pool_ext import bev_pool_forward as npu_bev_pool

__all__ = [
    "dynamic_voxelization",
    "hard_voxelize",
    "knn",
    "nms3d",
    "nms3d_normal",
    "npu_bev_pool",
    "npu_bev_pool_backward",
    "npu_bev_pool_v2",
    "npu_bev_pool_v2_backward",
    "npu_boxes_overlap_bev",
    "npu_dynamic_scatter",
    "npu_dynamic_scatter_grad",
    "npu_furthest_point_sampling",
    "npu_points_in_box",
    "npu_points_in_box_all",
    "npu_rotated_iou",
    "npu_rotated_overlaps",
    "npu_scatter_mean",
    "npu_scatter_mean_grad",
    "npu_sparse_conv3d_grad",
    "point_to_voxel",
    "radius",
    "unique_voxel",
    "voxel_to_point",
]

KNOWN_DIFFERENCES = {
    "mx_driving._C": (
        "Any name that is not listed raises `NotImplementedError` when it is called. `nms3d` and "
        "`nms3d_normal` return int64, not int16."
    ),
}

__getattr__ = partial(resolve_missing_name, "mx_driving._C")

# The number of bits of each column of a key, most significant first.
_KEY_BITS = {"XYZ": (11, 11, 8), "ZYX": (8, 11, 11)}
_OVERLAP_MODES: tuple[box_overlap.OverlapMode, ...] = ("overlap", "iou", "iof")


def point_to_voxel(
    points: Tensor, voxel_sizes: Sequence[float], coor_ranges: Sequence[float], layout: str, /
) -> Tensor:
    """Return each point's int32 key viewed as float32, or -1.0 if its voxel does not fit a key.

    If `voxel_sizes` is empty, `points` already are int32 voxels (x, y, z).
    """
    check_layout(layout)
    if len(voxel_sizes):
        cells = locate_points(points, voxel_sizes, coor_ranges).flip(1)
    else:
        cells = view_as_int32(points)[:, :3]
    cells = cells if layout == "XYZ" else cells.flip(1)
    bit_counts = _KEY_BITS[layout]
    is_valid = (cells >> cells.new_tensor(bit_counts) == 0).all(1)
    keys = (cells << _compute_key_shifts(layout, cells)).sum(1).int()
    return keys.view(torch.float32).masked_fill_(~is_valid, -1)


def voxel_to_point(
    voxels: Tensor, voxel_sizes: Sequence[float], coor_ranges: Sequence[float], layout: str, /
) -> Tensor:
    """Return the integer voxels [N,3] of the keys `voxels`, with their columns in `layout`."""
    check_layout(layout)
    keys = view_as_int32(voxels)[:, None]
    masks = (1 << keys.new_tensor(_KEY_BITS[layout])) - 1
    return (keys >> _compute_key_shifts(layout, keys)) & masks


def _compute_key_shifts(layout: str, like: Tensor) -> Tensor:
    _, middle_bits, low_bits = _KEY_BITS[layout]
    return like.new_tensor([middle_bits + low_bits, low_bits, 0])


def dynamic_voxelization(points: Tensor, coors: Tensor, /, *grid: float) -> Tensor:
    """Fill and transpose `coors` [3,N]. `grid` is the cell counts, cell sizes and minima in xyz."""
    cell_counts, sizes, minima = grid[:3], grid[3:6], grid[6:]
    maxima = [
        low + count * size for low, count, size in zip(minima, cell_counts, sizes, strict=True)
    ]
    return coors.transpose_(0, 1).copy_(locate_points(points, sizes, [*minima, *maxima]))


@torch.no_grad()
def npu_dynamic_scatter(
    feats: Tensor,
    coors: Tensor,
    starts: Tensor,
    order: Tensor,
    voxel_count: int,
    reduce_type: Reduction,
    /,
) -> tuple[Tensor, Tensor]:
    """Reduce the groups of `unique_voxel`. The mask [N,ceil(C/8)] has a bit per maximum."""
    offsets = torch.cat([starts[:voxel_count], starts.new_tensor([len(order)])])
    result = pt.segment_csr(feats[order], offsets, reduce=reduce_type)
    channels = torch.arange(feats.shape[1], device=feats.device)
    mask = feats.new_zeros(len(feats), (len(channels) + 7) // 8, dtype=torch.uint8)
    if result.argmax is not None:
        bits = (1 << channels % 8).byte()
        mask.index_put_((order[result.argmax].long(), channels // 8), bits, accumulate=True)
    return result.out, mask


@torch.no_grad()
def npu_dynamic_scatter_grad(
    grad_feats: Tensor,
    grad_voxel_feats: Tensor,
    starts: Tensor,
    order: Tensor,
    mask: Tensor,
    reduce_type: Reduction,
    /,
) -> None:
    """Fill `grad_feats` [N,C] with the gradient of `npu_dynamic_scatter`."""
    offsets = torch.cat([starts, starts.new_tensor([len(order)])])
    reduction: Reduction = "mean" if reduce_type == "mean" else "sum"
    # For these reductions, the operator reads only the shape of its source.
    result = pt.segment_csr_grad(grad_voxel_feats, grad_feats, offsets, reduce=reduction)
    grad_feats[order] = result.grad_src
    if reduce_type == "max":
        channels = torch.arange(grad_feats.shape[1], device=mask.device)
        grad_feats.masked_fill_((mask[:, channels // 8] >> channels % 8) & 1 == 0, 0)


@torch.no_grad()
def npu_scatter_mean(
    src: Tensor, index: Tensor, out: Tensor | None, dim: int, dim_size: int | None, /
) -> tuple[Tensor, Tensor]:
    """Return the means and the group sizes."""
    result = pt.scatter_mean(src, index, **resolve_arguments(index, out, dim, dim_size))
    return result.out, result.count


@torch.no_grad()
def npu_scatter_mean_grad(grad_out: Tensor, index: Tensor, count: Tensor, dim: int, /) -> Tensor:
    return pt.scatter_mean_grad(grad_out, index, count, dim=dim % index.ndim).grad_in


@torch.no_grad()
def npu_sparse_conv3d_grad(
    slots: Tensor, offsets: Tensor, features: Tensor, weight: Tensor, grad_out: Tensor, /
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `features` and `weight`, for a strided convolution's rulebook."""
    columns = pt.sparse_inverse_conv3d_img2col(
        grad_out, offsets, slots, kernel_size=tuple(weight.shape[:3])
    ).img2col.view(len(features), *weight.shape[:3], weight.shape[4])
    return (
        torch.einsum("nxyzo,xyzio->ni", columns, weight),
        torch.einsum("ni,nxyzo->xyzio", features, columns),
    )


@torch.no_grad()
def npu_bev_pool_v2(
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    interval_lengths: Tensor,
    interval_starts: Tensor,
    /,
    *grid_shape: int,
) -> Tensor:
    """Return [B,D,H,W,C] for a `grid_shape` of B, D, H, W."""
    bev.check_intervals(ranks_bev, interval_starts, interval_lengths)
    return bev.pool_features(depth, feat, ranks_depth, ranks_feat, ranks_bev, *grid_shape)


@torch.no_grad()
def npu_bev_pool_v2_backward(
    grad_out: Tensor,
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    interval_lengths: Tensor,
    interval_starts: Tensor,
    /,
    *grid_shape: int,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `depth` and `feat`. The intervals only distribute the NPU's work."""
    operands = grad_out.flatten(0, 3), feat.flatten(0, -2), ranks_bev, depth.flatten()
    result = pt.bev_pool_grad(*operands, ranks_depth, ranks_feat)
    assert result.grad_depth is not None
    return result.grad_depth.view_as(depth), result.grad_feat.view_as(feat)


def radius(
    x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, r: float, max_count: int, /
) -> tuple[Tensor, Tensor]:
    """Return the edges, without the original's unused columns, and their number."""
    edges = neighbors.radius(x, y, ptr_x, ptr_y, r, max_count)
    return edges, edges.new_tensor([edges.shape[1]])


@torch.no_grad()
def knn(xyz: Tensor, center_xyz: Tensor, k: int, is_from_knn: bool, /) -> tuple[Tensor, Tensor]:
    """Return the squared distances and indices [B,M,k], for `xyz` [B,3,N] and queries [B,M,3]."""
    return find_nearest_neighbors(xyz.mT, center_xyz, k)


def npu_furthest_point_sampling(xyz: Tensor, workspace: Tensor, num_points: int, /) -> Tensor:
    """Return the indices [B, num_points] into `xyz` [B,3,N]."""
    return sample_furthest_points(xyz.mT, num_points)


def npu_boxes_overlap_bev(
    boxes_a: Tensor,
    boxes_b: Tensor,
    format_flag: int,
    unit_flag: int,
    clockwise: bool,
    mode_flag: int,
    aligned: bool,
    margin: float,
    /,
) -> Tensor:
    """Return the overlaps. The formats are xyxyr, xywhr, xyzxyzr, xyzwhdr; unit 1 is degrees."""
    return box_overlap.compute_overlap(
        boxes_a,
        boxes_b,
        _OVERLAP_MODES[mode_flag],
        has_corners=format_flag in (0, 2),
        in_degrees=unit_flag == 1,
        clockwise=clockwise,
        aligned=aligned,
    )


def _suppress_sorted_boxes(
    suppress: Callable[[Tensor, Tensor, float], Tensor], boxes: Tensor, threshold: float, /
) -> tuple[Tensor, Tensor]:
    """Return the kept indices and their number, for `boxes` sorted by descending score."""
    keep = suppress(boxes, -torch.arange(len(boxes), device=boxes.device), threshold)
    return keep, keep.new_tensor([len(keep)])


nms3d = partial(_suppress_sorted_boxes, box_overlap.nms3d)
nms3d_normal = partial(_suppress_sorted_boxes, box_overlap.nms3d_normal)
