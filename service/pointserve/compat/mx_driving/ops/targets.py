"""CenterPoint's training targets. Boxes are (x, y, z, dx, dy, dz, yaw), then any velocities."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import pointserve.torch as pt

__all__ = ["npu_assign_target_of_single_head", "npu_draw_gaussian_to_heatmap", "npu_gaussian"]


class _Targets(NamedTuple):
    """The first two have one row per box, and the others are padded with 0 to `max_objs` rows."""

    pixels: Tensor
    radii: Tensor
    mask: Tensor
    flat_pixels: Tensor
    encoded_boxes: Tensor


@torch.no_grad()
def npu_gaussian(
    boxes: Tensor,
    out_size_factor: int,
    gaussian_overlap: float,
    min_radius: int,
    voxel_size_x: float,
    voxel_size_y: float,
    pc_range_x: float,
    pc_range_y: float,
    feature_map_size_x: int,
    feature_map_size_y: int,
    norm_bbox: bool = True,
    with_velocity: bool = True,
    flip_angle: bool = False,
    max_objs: int = 500,
) -> _Targets:
    """Return the targets of `boxes`. The mask excludes boxes without area, or outside the map.

    As in the original, the columns of `boxes` decide whether there are velocities.
    """
    boxes = boxes[:max_objs]
    voxel_size = boxes.new_tensor([voxel_size_x, voxel_size_y])
    centers = (
        (boxes[:, :2] - boxes.new_tensor([pc_range_x, pc_range_y])) / voxel_size / out_size_factor
    )
    radii = _compute_radii(
        boxes[:, 3:5] / voxel_size / out_size_factor, gaussian_overlap, min_radius
    )
    map_size = feature_map_size_x, feature_map_size_y
    return _encode_targets(boxes, centers, radii, map_size, norm_bbox, flip_angle, max_objs)


@torch.no_grad()
def npu_assign_target_of_single_head(
    boxes: Tensor,
    cur_class_id: Tensor,
    num_classes: int,
    out_size_factor: int,
    gaussian_overlap: float,
    min_radius: int,
    voxel_size: Sequence[float],
    pc_range: Sequence[float],
    feature_map_size: Sequence[int],
    norm_bbox: bool = True,
    with_velocity: bool = True,
    flip_angle: bool = False,
    max_objs: int = 500,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the heatmap, the encoded boxes, their flat pixels, and the mask.

    A center outside the map is clamped onto it.
    """
    boxes = boxes[:max_objs]
    width, height = map(int, feature_map_size[:2])
    cell_size, origin = (boxes.new_tensor([x, y]) for x, y, *_ in (voxel_size, pc_range))
    centers = (boxes[:, :2] - origin) / cell_size / out_size_factor
    centers = centers.clamp(min=0).minimum(boxes.new_tensor([width, height]) - 0.5)
    radii = _compute_radii(
        boxes[:, 3:5] / cell_size / out_size_factor, gaussian_overlap, min_radius
    )
    targets = _encode_targets(
        boxes, centers, radii, (width, height), norm_bbox, flip_angle, max_objs
    )
    heatmap = npu_draw_gaussian_to_heatmap(
        targets.mask, cur_class_id, targets.pixels.T, radii, width, height, num_classes
    )
    return heatmap, targets.encoded_boxes, targets.flat_pixels, targets.mask


def npu_draw_gaussian_to_heatmap(
    mask: Tensor,
    cur_class_id: Tensor,
    center_int: Tensor,
    radius: Tensor,
    feature_map_size_x: int,
    feature_map_size_y: int,
    num_classes: int,
) -> Tensor:
    """Return the heatmap [classes,Y,X] for `center_int` [2,N]. Class ids start at 1."""
    (rows,) = mask[: len(radius)].nonzero(as_tuple=True)
    shape = int(num_classes), int(feature_map_size_y), int(feature_map_size_x)
    labels = cur_class_id[rows].int() - 1
    return pt.draw_gaussian_to_heatmap(
        center_int.T[rows], radius[rows], labels, shape=shape
    ).heatmap


def _compute_radii(sizes: Tensor, overlap: float, min_radius: int) -> Tensor:
    """Return the int32 radii for the box `sizes` [N,2] in pixels."""
    scaled_sums = overlap * sizes.sum(1)
    roots = (scaled_sums.square() + 4 * overlap * (1 - overlap) * sizes.prod(1)).sqrt()
    return (roots - scaled_sums).nan_to_num().int().clamp(min=min_radius)


def _encode_targets(
    boxes: Tensor,
    centers: Tensor,
    radii: Tensor,
    map_size: tuple[int, int],
    norm_bbox: bool,
    flip_angle: bool,
    max_objs: int,
) -> _Targets:
    pixels, sizes, yaw = centers.int(), boxes[:, 3:6], boxes[:, 6:7]
    is_valid = ((sizes[:, :2] > 0) & (pixels >= 0) & (pixels < pixels.new_tensor(map_size))).all(1)
    angles = (yaw.cos(), yaw.sin()) if flip_angle else (yaw.sin(), yaw.cos())
    columns = (
        centers - pixels,
        boxes[:, 2:3],
        sizes.log() if norm_bbox else sizes,
        *angles,
        boxes[:, 7:],
    )
    flat_pixels = pixels[:, 1].long() * map_size[0] + pixels[:, 0]
    padding = (0, max_objs - len(boxes))
    return _Targets(
        pixels,
        radii,
        pad(is_valid.byte(), padding),
        pad(flat_pixels.where(is_valid, 0), padding),
        pad(torch.cat(columns, 1).where(is_valid[:, None], 0), (0, 0, *padding)),
    )
