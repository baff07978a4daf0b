"""Scatters along an axis on a GPU, in terms of the grouping kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.gather import clear_ungrouped_rows, gather_groups
from pointserve.kernels.triton.grouping.reduction import (
    ReducedTensors,
    reduce_groups,
    reduce_sorted,
)
from pointserve.kernels.triton.grouping.segments import sort_by_group
from pointserve.kernels.triton.grouping.tiles import BLOCK_SIZE, get_block_indices, load_index
from pointserve.kernels.triton.grouping.unique import sort_unique_rows
from pointserve.kernels.triton.launch import allocate, launch, register_kernel, reserve
from pointserve.operators.grouping.primitives import Reduction, ReductionWithMin
from pointserve.operators.scatter import primitives


@register_kernel(primitives.reduce_by_coordinates, accepts_half=True)
def reduce_by_coordinates(
    run: Run, values: Tensor, coors: Tensor, reduction: Reduction, with_argmax: bool
) -> tuple[Tensor, Tensor, ReducedTensors]:
    unique_coors, group_index, segments = sort_unique_rows(run, coors)
    reduced = reduce_sorted(run, values, segments, reduction, with_argmax=with_argmax)
    return unique_coors, group_index, reduced


@register_kernel(primitives.find_max_index)
def find_max_index(run: Run, index: Tensor) -> Tensor:
    return index.amax() if index.numel() else index.new_full((), -1)


@triton.jit(do_not_specialize=["row_count", "index_count", "group_count", "length", "inner_size"])
def _flatten_index_kernel(
    index, out, row_count, index_count, group_count, length, inner_size, block_size: tl.constexpr
):
    row = get_block_indices(block_size)
    group, is_member = load_index(index, 1, row % index_count, row < row_count, group_count)
    flat_index = (row // inner_size // length * group_count + group) * inner_size + row % inner_size
    tl.store(out + row, tl.where(is_member, flat_index, -1), row < row_count)


@register_kernel(primitives.flatten_index)
def flatten_index(run: Run, index: Tensor, outer_size: int, group_count: int) -> Tensor:
    _, length, inner_size = index.shape
    row_count = outer_size * length * inner_size
    out = allocate(run, row_count, torch.int32)
    arguments = (index.contiguous(), out, row_count, index.numel(), group_count, length, inner_size)
    launch(run, _flatten_index_kernel, row_count, BLOCK_SIZE, *arguments, block_size=BLOCK_SIZE)
    return out


def _get_group_index(run: Run, index: Tensor, outer_size: int, group_count: int) -> Tensor:
    if outer_size == index.shape[2] == 1:
        return index.reshape(-1)
    return flatten_index(run, index, outer_size, group_count)


@register_kernel(primitives.reduce_along_axis, accepts_half=True)
def reduce_along_axis(
    run: Run,
    values: Tensor,
    index: Tensor,
    group_count: int,
    reduction: ReductionWithMin,
    initial: Tensor | None,
    with_argmax: bool,
) -> ReducedTensors:
    outer_size, length, inner_size, _ = values.shape
    out, sizes, argmax = reduce_groups(
        run,
        values.flatten(0, 2),
        _get_group_index(run, index, outer_size, group_count),
        outer_size * group_count * inner_size,
        reduction,
        initial=None if initial is None else initial.flatten(0, 2),
        with_argmax=with_argmax,
    )
    if argmax is not None and outer_size * inner_size > 1:
        reserve(run, argmax.shape, torch.int32, copies=3)
        argmax = torch.where(argmax < 0, argmax, argmax // inner_size % max(length, 1))
    return ReducedTensors(out, sizes, argmax)


@register_kernel(primitives.gather_along_axis, accepts_half=True)
def gather_along_axis(run: Run, values: Tensor, index: Tensor, sizes: Tensor | None) -> Tensor:
    outer_size, group_count, _, _ = values.shape
    if sizes is not None and len(sizes) != outer_size:
        sizes = allocate(run, values.shape[:3], sizes.dtype).copy_(sizes)
    group_index = _get_group_index(run, index, outer_size, group_count)
    return gather_groups(run, values.flatten(0, 2), group_index, sizes)


@register_kernel(primitives.compute_initial_gradient)
def compute_initial_gradient(
    run: Run, grad: Tensor, sizes: Tensor | None, argmax: Tensor | None
) -> Tensor:
    reserve(run, grad.shape, grad.dtype, copies=2)
    if sizes is not None:
        return grad / sizes.clamp_min(1)[..., None]
    assert argmax is not None
    return grad.masked_fill(argmax != -1, 0)


@register_kernel(primitives.compute_softmax)
def compute_softmax(run: Run, values: Tensor, group_index: Tensor, group_count: int) -> Tensor:
    segments = sort_by_group(run, group_index, group_count)
    out = gather_groups(run, reduce_sorted(run, values, segments, "max").values, group_index)
    torch.sub(values, out, out=out).exp_()
    out /= gather_groups(run, reduce_sorted(run, out, segments, "sum").values, group_index)
    return clear_ungrouped_rows(run, out, group_index)


@register_kernel(primitives.compute_softmax_gradient)
def compute_softmax_gradient(
    run: Run, grad: Tensor, softmax: Tensor, group_index: Tensor, group_count: int
) -> Tensor:
    out = torch.mul(softmax, grad, out=allocate(run, grad.shape, grad.dtype))
    sums = reduce_groups(run, out, group_index, group_count, "sum").values
    torch.sub(grad, gather_groups(run, sums, group_index), out=out).mul_(softmax)
    return clear_ungrouped_rows(run, out, group_index)
