"""Folds an inference batch norm into the convolution before it, unless a hook observes them."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from pointserve.torch.tracing import is_tracing

KNOWN_DIFFERENCES = {
    "SparseSequential": (
        "On the CPU and without gradients, a `BatchNorm1d` in eval mode is folded into the "
        "convolution before it, which changes the last bits of the result. A forward hook on "
        "either layer disables that."
    ),
}


def is_unobserved(module: nn.Module, expected_forward: object) -> bool:
    """Return whether calling `module` runs `expected_forward` and nothing else."""
    return getattr(module.forward, "__func__", None) is expected_forward and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def is_foldable(norm: nn.BatchNorm1d, features: Tensor, channel_count: int) -> bool:
    """Return whether `norm` is a fixed affine map of a convolution's output for `features`."""
    return (
        not (is_tracing([features]) or torch.is_grad_enabled() or norm.training)
        and is_unobserved(norm, nn.BatchNorm1d.forward)
        and norm.running_var is not None
        and norm.running_var.shape == (channel_count,)
        # A GPU would spend longer on the small kernels of folding than on the batch norm.
        and features.is_cpu
        and features.dtype is norm.running_var.dtype
        and features.dtype in (torch.float32, torch.float64)
    )


def fold_norm(norm: nn.BatchNorm1d, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return a contiguous `weight` [...,Cout] and a `bias` that include `norm`."""
    mean, variance = norm.running_mean, norm.running_var
    assert mean is not None
    assert variance is not None
    scale = (variance + norm.eps).rsqrt_()
    if norm.weight is not None:
        scale *= norm.weight
    shift = (-mean if bias is None else bias - mean) * scale
    if norm.bias is not None:
        shift += norm.bias
    return torch.mul(weight, scale, out=weight.new_empty(weight.shape)), shift
