"""The kernels of the core's constraints. Each returns a flag that is nonzero on a violation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core import constraints
from pointserve.core.run import Run
from pointserve.kernels.triton.launch import allocate_flag, launch, register_kernel

_BLOCK_SIZE = 2048


@triton.jit(do_not_specialize=["count", "low", "high"])
def _check_range_kernel(values, flag, count, low, high, block_size: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * block_size + tl.arange(0, block_size)
    block = tl.load(values + offsets, offsets < count, other=0).to(tl.int64)
    is_invalid = (offsets < count) & ((block < low) | (block > high))
    tl.store(flag, 1, tl.max(is_invalid.to(tl.int32), 0) > 0)


@triton.jit(do_not_specialize=["count"])
def _check_finite_kernel(values, flag, count, block_size: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * block_size + tl.arange(0, block_size)
    is_finite = tl.abs(tl.load(values + offsets, offsets < count, other=0)) < float("inf")
    tl.store(flag, 1, tl.min(is_finite.to(tl.int32), 0) == 0)


@register_kernel(constraints.require_finite)
def require_finite(run: Run, name: str, values: Tensor) -> Tensor | None:
    return _launch_check(run, _check_finite_kernel, values) if values.is_floating_point() else None


@register_kernel(constraints.require_range)
def require_range(
    run: Run, name: str, values: Tensor, low: int, high: int, expected: str = ""
) -> Tensor | None:
    if values.dtype is torch.uint64:
        low = max(low, 0)  # The kernel reads a value of 2^63 or more as negative.
    return _launch_check(run, _check_range_kernel, values, low, min(high, 2**63 - 1))


@register_kernel(constraints.require_ascending)
def require_ascending(run: Run, name: str, values: Tensor) -> Tensor:
    return (values[1:] < values[:-1]).any()


@register_kernel(constraints.require_exact_in_float64)
def require_exact_in_float64(run: Run, name: str, values: Tensor) -> Tensor:
    converted = values.double()
    # The largest integers round up to a value that the integer type cannot represent.
    in_range = converted < float(torch.iinfo(values.dtype).max)
    restored = torch.where(in_range, converted, 0).to(values.dtype)
    return (restored.view(torch.int64) != values.view(torch.int64)).any()


def _launch_check(run: Run, kernel: object, values: Tensor, *args: int) -> Tensor | None:
    if not (count := values.numel()):
        return None
    flag = allocate_flag(run)
    launch(run, kernel, count, _BLOCK_SIZE, values.contiguous(), flag, count, *args, _BLOCK_SIZE)
    return flag
