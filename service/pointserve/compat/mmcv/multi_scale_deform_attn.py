"""`mmcv.ops.multi_scale_deform_attn`: the function that mmcv and BEVFormer call on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

import pointserve.torch as pt

__all__ = ["multi_scale_deformable_attn_pytorch"]

KNOWN_DIFFERENCES = {
    "multi_scale_deformable_attn_pytorch": (
        "As in mmcv's CUDA kernel, a location that is NaN gives 0."
    ),
}


def multi_scale_deformable_attn_pytorch(
    value: Tensor,
    value_spatial_shapes: Tensor | Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Return [B,Q,M*C]. The levels are consecutive in `value` [B,S,M,C]."""
    shapes = torch.as_tensor(value_spatial_shapes, device=value.device)
    level_sizes = shapes.prod(1)
    starts = level_sizes.cumsum(0) - level_sizes
    attention = pt.multi_scale_deformable_attn(
        value, shapes, starts, sampling_locations, attention_weights
    )
    return attention.out.to(value.dtype)
