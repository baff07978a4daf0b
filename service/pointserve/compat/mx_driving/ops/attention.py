"""Weighted gathers: deformable attention and aggregation, and their relatives."""

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.padded_batches import to_global_rows

__all__ = [
    "MultiScaleDeformableAttnFunction",
    "assign_score_withk",
    "deformable_aggregation",
    "geometric_kernel_attention",
    "multi_scale_deformable_attn",
    "npu_deformable_aggregation",
    "npu_multi_scale_deformable_attn_function",
]

KNOWN_DIFFERENCES = {
    "assign_score_withk": 'An `aggregate` other than "sum" raises `NotImplementedError`.',
}


def multi_scale_deformable_attn(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Return [B,Q,M*C] in the dtype of `value`, or in float32 under autocast."""
    if torch.is_autocast_enabled(value.device.type):
        value = value.float()
    levels = value_spatial_shapes, value_level_start_index
    samples = sampling_locations.type_as(value), attention_weights.type_as(value)
    return pt.multi_scale_deformable_attn(value, *levels, *samples).out


def npu_multi_scale_deformable_attn_function(
    value: Tensor, shape: Tensor, offset: Tensor, locations: Tensor, weight: Tensor
) -> Tensor:
    return multi_scale_deformable_attn(value, shape, offset, locations, weight)


class MultiScaleDeformableAttnFunction:
    apply = staticmethod(multi_scale_deformable_attn)


def deformable_aggregation(
    mc_ms_feat: Tensor,
    spatial_shape: Tensor,
    scale_start_index: Tensor,
    sampling_location: Tensor,
    weights: Tensor,
) -> Tensor:
    """Return [B,A,C], the weighted samples of Sparse4D."""
    levels = spatial_shape.int(), scale_start_index.int()
    return pt.deformable_aggregation(mc_ms_feat, *levels, sampling_location, weights).out


npu_deformable_aggregation = deformable_aggregation


def geometric_kernel_attention(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Return [B,Q,M*C]. A location is a pixel (x, y), which is clamped to its level."""
    _, key_count, head_count, _ = value.shape
    last_pixels = spatial_shapes.flip(1)[:, None] - 1
    x, y = sampling_locations.long().clamp(min=0).minimum(last_pixels).unbind(-1)
    keys = level_start_index[:, None] + y * spatial_shapes[:, 1:] + x
    heads = torch.arange(head_count, device=value.device)[:, None, None]
    rows = to_global_rows(keys, key_count) * head_count + heads
    out = _sum_weighted_rows(value, rows.flatten(3), attention_weights.flatten(3))
    return out.flatten(2)


def assign_score_withk(
    scores: Tensor,
    point_features: Tensor,
    center_features: Tensor,
    knn_idx: Tensor,
    aggregate: str = "sum",
) -> Tensor:
    """Return [B,C,Q,K]: each neighbor's features minus its center's, summed with `scores`."""
    if aggregate != "sum":
        raise NotImplementedError(f'aggregate is {aggregate!r}; only "sum" is implemented')
    _, point_count, matrix_count, _ = point_features.shape
    matrices = torch.arange(matrix_count, device=scores.device)
    rows = to_global_rows(knn_idx, point_count)[..., None] * matrix_count + matrices
    neighbor_sums = _sum_weighted_rows(point_features, rows, scores)
    center_sums = _sum_weighted_rows(center_features, rows[:, :, :1].expand_as(rows), scores)
    return (neighbor_sums - center_sums).movedim(3, 1).contiguous()


def _sum_weighted_rows(features: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return [...,C] for `rows` [...,k] of the flattened `features`, and `weights` [...,k]."""
    operands = (tensor.flatten(0, -2) for tensor in (features, rows, weights))
    return torch.unflatten(pt.three_interpolate(*operands).out, 0, rows.shape[:-1])
