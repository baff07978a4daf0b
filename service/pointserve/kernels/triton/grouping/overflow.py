"""Exact overflow detection for integer sums, from the sums of the operands' 32-bit halves."""

import torch
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.reduction import reduce_groups
from pointserve.kernels.triton.launch import register_kernel, reserve
from pointserve.operators.grouping import primitives

_HALF_BITS = 32
_LOW_MASK = (1 << _HALF_BITS) - 1


def split_halves(run: Run, integers: Tensor) -> Tensor:
    """Return the high halves and then the low halves along the last axis, as int64."""
    reserve(run, integers.numel(), torch.int64, copies=5)
    signed = integers.to(torch.int64)
    high = signed >> _HALF_BITS
    if integers.dtype == torch.uint64:
        high &= _LOW_MASK
    return torch.cat([high, signed & _LOW_MASK], dim=-1)


def has_overflow(half_sums: Tensor) -> Tensor:
    """Return whether any sum of `split_halves`' results is the sum of a value outside int64."""
    high, low = half_sums.tensor_split(2, dim=-1)
    high = high + (low >> _HALF_BITS)
    return (high != high.to(torch.int32)).any()


@register_kernel(primitives.require_sums_fit)
def require_sums_fit(
    run: Run,
    name: str,
    values: Tensor,
    group_index: Tensor,
    group_count: int,
    initial: Tensor | None = None,
) -> Tensor:
    halves, first = (
        split_halves(run, values),
        None if initial is None else split_halves(run, initial),
    )
    return has_overflow(
        reduce_groups(run, halves, group_index, group_count, "sum", initial=first).values
    )
