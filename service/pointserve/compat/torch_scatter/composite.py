"""`torch_scatter.composite`: functions that combine several scatters."""

import math

from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.torch_scatter.conventions import (
    compact_index,
    compute_group_sizes,
    count_groups,
    write_output,
)
from pointserve.compat.torch_scatter.scatter import scatter, scatter_mean, scatter_sum
from pointserve.compat.torch_scatter.utils import broadcast

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """Return the softmax within each group. It does not depend on `dim_size`."""
    _check_floating_point(src, "scatter_softmax")
    return pt.scatter_softmax(src, compact_index(index, src, dim), dim=dim).out


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """Return the logarithm of the softmax within each group, with `eps` added to its sum."""
    _check_floating_point(src, "scatter_log_softmax")
    index = broadcast(index, src, dim)
    shifted = src - scatter(src.detach(), index, dim, None, dim_size, "max").gather(dim, index)
    sums = scatter_sum(shifted.exp(), index, dim, None, dim_size)
    return shifted - (sums + eps).log().gather(dim, index)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """Return each group's log(sum(exp(src)) + eps). A given `out` is one more term of the sum."""
    _check_floating_point(src, "scatter_logsumexp")
    index = broadcast(index, src, dim)
    if out is not None:
        maxima = out.detach().clone()
    else:
        shape = list(src.shape)
        shape[dim] = count_groups(index) if dim_size is None else dim_size
        maxima = src.new_full(shape, -math.inf)
    scatter(src.detach(), index, dim, maxima, None, "max")
    terms = _exponentiate(src - maxima.gather(dim, index))
    sums = scatter_sum(terms, index, dim, None, maxima.size(dim))
    if out is None:
        return ((sums + eps).log() + maxima).nan_to_num(neginf=0.0)
    return write_output(out, (sums + _exponentiate(out - maxima) + eps).log() + maxima)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Return each group's standard deviation. A given `out` accumulates the squared deviations."""
    if out is not None:
        dim_size = out.size(dim)
    index = broadcast(index, src, dim)
    if not src.is_floating_point():
        src = src.float()
    deviations = src - scatter_mean(src, index, dim, None, dim_size).gather(dim, index)
    sums = scatter_sum(deviations.square(), index, dim, out, dim_size)
    divisors = (compute_group_sizes(src, index, dim, sums.size(dim)) - int(unbiased)).clamp(min=1)
    return (sums / (divisors.to(sums.dtype) + 1e-6)).sqrt()


def _exponentiate(exponents: Tensor) -> Tensor:
    """Return exp(`exponents`), with 0 for NaN, which a group of only -inf produces."""
    return exponents.masked_fill(exponents.isnan(), -math.inf).exp()


def _check_floating_point(src: Tensor, function_name: str) -> None:
    if not src.is_floating_point():
        raise ValueError(f"src has dtype {src.dtype}; {function_name} needs floating point")
