"""The focal loss that mmdet's heads call on CUDA tensors. An empty `weight` means none."""

import torch
from torch import Tensor

from pointserve.compat.focal_loss import compute_focal_losses


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    weights = weight if weight.numel() else None
    output.copy_(compute_focal_losses(input, target, weights, gamma, alpha))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Fill `grad_input` with the derivative of each loss with respect to its own logit."""
    logits, weights = input.detach().requires_grad_(), weight if weight.numel() else None
    with torch.enable_grad():
        total = compute_focal_losses(logits, target, weights, gamma, alpha).sum()
    grad_input.copy_(torch.autograd.grad(total, logits)[0])
