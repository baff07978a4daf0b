"""The operators on dense tensors, which are NPU kernels for expressions in stock torch."""

import torch
from torch import Tensor
from torch.nn import functional

from pointserve.compat.focal_loss import compute_focal_losses
from pointserve.core.errors import check_known

__all__ = [
    "cal_anchors_heading",
    "grid_sampler2d_v2",
    "grid_sampler3d_v1",
    "hypot",
    "npu_add_relu",
    "npu_batch_matmul",
    "npu_fake_tensor_quant",
    "npu_fake_tensor_quant_inplace",
    "npu_fake_tensor_quant_with_axis",
    "npu_fused_bias_leaky_relu",
    "npu_index_select",
    "npu_max_pool2d",
    "npu_unique",
    "sigmoid_focal_loss",
]

KNOWN_DIFFERENCES = {
    "npu_add_relu": "It never overwrites `x`.",
}


def hypot(x: Tensor, y: Tensor) -> Tensor:
    return torch.hypot(x, y)


def npu_add_relu(x: Tensor, y: Tensor) -> Tensor:
    return (x + y).relu_()


def npu_batch_matmul(projection_mat: Tensor, pts_extend: Tensor) -> Tensor:
    return projection_mat @ pts_extend


def npu_index_select(feature: Tensor, dim: int, index: Tensor) -> Tensor:
    return feature.index_select(dim, index)


def npu_max_pool2d(x: Tensor, kernel_size: int, stride: int, padding: int) -> Tensor:
    return functional.max_pool2d(x, kernel_size, stride, padding)


def npu_unique(input_tensor: Tensor) -> Tensor:
    values: Tensor = torch.unique(input_tensor)
    return values


def npu_fused_bias_leaky_relu(
    x: Tensor, bias: Tensor, negative_slope: float = 0.2, scale: float = 2**0.5
) -> Tensor:
    """Return `scale` * leaky_relu(`x` + `bias`), with `bias` along axis 1."""
    channel_bias = bias.to(x.dtype).reshape(-1, *[1] * (x.ndim - 2))
    return functional.leaky_relu(x + channel_bias, negative_slope) * scale


def grid_sampler2d_v2(
    input_tensor: Tensor,
    grid_tensor: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    return functional.grid_sample(input_tensor, grid_tensor, mode, padding_mode, align_corners)


def grid_sampler3d_v1(
    features: Tensor,
    grid: Tensor,
    interpolation: str = "bilinear",
    padding: str = "zeros",
    align: bool = True,
) -> Tensor:
    return functional.grid_sample(features, grid, interpolation, padding, align)


def sigmoid_focal_loss(
    logit: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the focal loss of `logit` [N,C] for the classes `target` [N]. "mean" divides by N."""
    check_known("reduction", reduction, ("none", "mean", "sum"), "reduction")
    losses = compute_focal_losses(logit, target, weight, gamma, alpha)
    if reduction == "none":
        return losses
    return losses.sum() / len(logit) if reduction == "mean" else losses.sum()


@torch.no_grad()
def npu_fake_tensor_quant(
    inputs: Tensor,
    amax: Tensor,
    num_bits: int = 8,
    is_unsigned: bool = False,
    narrow_range: bool = True,
) -> Tensor:
    """Round `inputs` to the levels of a `num_bits` integer whose maximum represents `amax`."""
    max_level = 2 ** (num_bits - 1 + is_unsigned) - 1
    min_level = -max_level if narrow_range else -max_level - 1
    scale = torch.full_like(amax, max_level) / amax
    return (inputs * scale).round().clamp(min_level, max_level) / scale


@torch.no_grad()
def npu_fake_tensor_quant_inplace(
    inputs: Tensor,
    amax: Tensor,
    num_bits: int = 8,
    is_unsigned: bool = False,
    narrow_range: bool = True,
) -> Tensor:
    return inputs.copy_(npu_fake_tensor_quant(inputs, amax, num_bits, is_unsigned, narrow_range))


def npu_fake_tensor_quant_with_axis(
    inputs: Tensor,
    amax: Tensor,
    axis: int,
    num_bits: int = 8,
    is_unsigned: bool = False,
    narrow_range: bool = True,
) -> Tensor:
    """Return `npu_fake_tensor_quant` with one `amax` per index along `axis`."""
    amax = amax.reshape(-1, *[1] * (inputs.ndim - 1 - axis % inputs.ndim))
    return npu_fake_tensor_quant(inputs, amax, num_bits, is_unsigned, narrow_range)


@torch.no_grad()
def cal_anchors_heading(anchors: Tensor, origin_pos: Tensor | None = None) -> Tensor:
    """Return the heading [B,A,T] of each step of the trajectories `anchors` [B,A,T,2].

    A step that exceeds 0.1 in neither x nor y keeps the previous heading, which is initially 0.
    """
    origins = anchors.new_zeros(len(anchors), 2) if origin_pos is None else origin_pos
    steps = anchors.diff(dim=2, prepend=origins[:, None, None].expand_as(anchors[:, :, :1]))
    headings = functional.pad(torch.atan2(steps[..., 1], steps[..., 0]), (1, 0))
    step_numbers = torch.arange(1, anchors.shape[2] + 1, device=anchors.device)
    return headings.gather(2, (step_numbers * (steps > 0.1).any(3)).cummax(2).values)
