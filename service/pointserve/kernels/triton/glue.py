"""Glue on a GPU, as torch's element-wise operations and reductions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pointserve.core.dtypes import Dtype
from pointserve.core.run import Run
from pointserve.kernels.triton.device import NUMPY_DTYPES, TORCH_DTYPES
from pointserve.kernels.triton.grouping.gather import view_as_signed
from pointserve.kernels.triton.grouping.overflow import has_overflow, split_halves
from pointserve.kernels.triton.launch import allocate, register_kernel, reserve
from pointserve.operators.glue import primitives
from pointserve.operators.grouping.primitives import Reduction

_INT64_MIN = -(2**63)
# The bits of a float64's significand that float32 does not have.
_EXTRA_SIGNIFICAND_MASK = (1 << 29) - 1


def _copy_into(out: Tensor, source: Tensor) -> Tensor:
    """Copy `source` into `out`, broadcast, and rounded once."""
    if source.dtype == torch.float64 and out.dtype == torch.float16:
        # torch converts through float32. Rounding that step to odd prevents double rounding.
        bits, mask = source.view(torch.int64), _EXTRA_SIGNIFICAND_MASK
        source = ((bits | ((bits & mask) + mask)) & ~mask).view(torch.float64)
    return out.copy_(source)


def _convert(run: Run, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    return _copy_into(allocate(run, tensor.shape, dtype), tensor)


@register_kernel(primitives.copy_array)
def copy_array(
    run: Run, array: Tensor, dtype: Dtype, shape: tuple[int, ...] | None = None
) -> Tensor:
    out = allocate(run, array.shape if shape is None else shape, TORCH_DTYPES[dtype])
    return _copy_into(out, array)


@register_kernel(primitives.reverse_axis)
def reverse_axis(run: Run, array: Tensor, axis: int) -> Tensor:
    reserve(run, array.shape, array.dtype, copies=2)
    return view_as_signed(array).flip(axis).contiguous().view(array.dtype)


@register_kernel(primitives.concatenate_arrays)
def concatenate_arrays(run: Run, parts: Sequence[Tensor], axis: int) -> Tensor:
    lengths = [part.shape[axis] for part in parts]
    shape = (*parts[0].shape[:axis], sum(lengths), *parts[0].shape[axis + 1 :])
    dtype = np.result_type(*(NUMPY_DTYPES[part.dtype] for part in parts))
    out = allocate(run, shape, TORCH_DTYPES[dtype])
    for target, part in zip(out.split(lengths, axis), parts, strict=True):
        target.copy_(part)
    return out


@register_kernel(primitives.apply_binary_operation)
def apply_binary_operation(
    run: Run,
    operation: primitives.BinaryOperation,
    x1: Tensor,
    x2: Tensor,
    shape: tuple[int, ...],
    dtype: Dtype,
) -> Tensor:
    target = out = allocate(run, shape, TORCH_DTYPES[dtype])
    x1, x2 = _convert(run, x1, out.dtype), _convert(run, x2, out.dtype)
    if (
        dtype.kind == "u"
    ):  # torch has no arithmetic on most of these, and signed integers wrap alike.
        x1, x2, target = map(view_as_signed, (x1, x2, out))
    getattr(torch, operation)(x1, x2, out=target)
    return out


@register_kernel(primitives.apply_relu)
def apply_relu(run: Run, array: Tensor) -> Tensor:
    out = allocate(run, array.shape, array.dtype)
    return torch.clamp_min(array, 0, out=out) if array.dtype.is_signed else out.copy_(array)


@register_kernel(primitives.reduce_middle_axis)
def reduce_middle_axis(run: Run, array: Tensor, reduction: Reduction, dtype: Dtype) -> Tensor:
    out = allocate(run, (array.shape[0], array.shape[2]), TORCH_DTYPES[dtype])
    if reduction != "max":
        sums = _convert(run, array, torch.float64 if dtype.kind == "f" else torch.int64).sum(1)
        # With a Python scalar as the divisor, torch would multiply by its reciprocal.
        return _copy_into(
            out, sums if reduction == "sum" else sums / sums.new_full((), array.shape[1])
        )
    if dtype.kind != "u":
        return torch.amax(array, 1, out=out)
    # Inverting the sign bit maps the order of unsigned integers to that of signed ones.
    return out.copy_((_convert(run, array, torch.int64) ^ _INT64_MIN).amax(1) ^ _INT64_MIN)


@register_kernel(primitives.require_axis_sums_fit)
def require_axis_sums_fit(run: Run, name: str, array: Tensor) -> Tensor:
    return has_overflow(split_halves(run, array).sum(1))


@register_kernel(primitives.require_representable)
def require_representable(run: Run, name: str, values: Tensor, dtype: Dtype) -> Tensor:
    limits = np.iinfo(dtype)
    if values.is_floating_point():
        integral = _convert(run, values, torch.float64).trunc()
        return ~((integral >= float(limits.min)) & (integral < float(limits.max + 1))).all()
    # A uint64 that does not fit int64 becomes negative.
    integers = _convert(run, values, torch.int64)
    low = 0 if values.dtype == torch.uint64 else limits.min
    return ((integers < low) | (integers > min(limits.max, ~_INT64_MIN))).any()
