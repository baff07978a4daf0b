"""Multi-scale deformable attention. `im2col_step` only splits the batch in mmcv."""

from torch import Tensor

import pointserve.torch as pt


def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    attention = pt.multi_scale_deformable_attn(
        value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    )
    return attention.out.to(value.dtype)


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    levels = value_spatial_shapes, value_level_start_index
    gradients = pt.multi_scale_deformable_attn_grad(
        grad_output, value, *levels, sampling_locations, attention_weights
    )
    grad_value.add_(gradients.grad_value)
    grad_sampling_loc.copy_(gradients.grad_sampling_locations)
    grad_attn_weight.copy_(gradients.grad_attention_weights)
