"""Enumerating the outputs that each site reaches.

On one axis, these outputs form an arithmetic progression. Each site has the same number of
candidates, which are the products of the three progressions' terms in ascending order.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.triton.launch import allocate, launch
from pointserve.kernels.triton.sparse_conv.sorting import load_columns
from pointserve.operators.sparse_conv.geometry import Geometry, pad_to_3d

CANDIDATE_BLOCK_SIZE = 256


class Reach(NamedTuple):
    """The `axes` argument of `compute_candidates`, and the number of candidates per site."""

    axes: tuple[tuple[int, ...], ...]
    candidate_count: int
    transposed: bool


def describe_reach(geometry: Geometry, out_shape: tuple[int, ...], transposed: bool) -> Reach:
    axes = []
    for size, kernel, stride, padding, dilation in zip(
        pad_to_3d(out_shape), *geometry, strict=True
    ):
        divisor = math.gcd(stride, dilation)
        term_count = min(size, kernel if transposed else ceil_div(kernel, stride // divisor))
        inverse = pow(stride // divisor, -1, dilation // divisor)
        axes.append((term_count, size, kernel, stride, padding, dilation, divisor, inverse))
    return Reach(tuple(axes), math.prod(axis[0] for axis in axes), transposed)


@triton.jit
def _compute_term(coordinate, term, axis, transposed: tl.constexpr):
    """Return term `term` of the outputs that `coordinate` reaches, its tap, and its validity."""
    _, size, kernel, stride, padding, dilation, divisor, inverse = axis
    coordinate = coordinate.to(tl.int64)
    if transposed:
        origin = coordinate * stride - padding
        tap = (tl.maximum(-origin, 0) + dilation - 1) // dilation + term
        output = origin + tap * dilation
        is_valid = tap < kernel
    else:
        # The solutions of output * stride + tap * dilation = target are `period` outputs apart.
        target, period = coordinate + padding, dilation // divisor
        extent = (tl.zeros_like(coordinate) + kernel - 1) * dilation
        lowest = (tl.maximum(target - extent, 0) + stride - 1) // stride
        residue = (target // divisor % period) * inverse % period
        output = lowest + (residue + period - lowest % period) % period + term * period
        tap = (target - output * stride) // dilation
        is_valid = (target % divisor == 0) & (output * stride <= target)
    return output, tap, is_valid & (coordinate >= 0) & (output < size)


@triton.jit
def compute_candidates(
    columns, site_count, axis0, axis1, axis2, transposed: tl.constexpr, block: tl.constexpr
):
    """Return the index, the output (batch, o0, o1, o2) and the slot of this program's candidates.

    The batch of a candidate that is no output is negative.
    """
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    line = index // axis2[0]
    plane = line // axis1[0]
    site = plane // axis0[0]
    batch, c0, c1, c2 = load_columns(columns, site_count, site, site < site_count)
    o0, tap0, is_valid0 = _compute_term(c0, plane - site * axis0[0], axis0, transposed)
    o1, tap1, is_valid1 = _compute_term(c1, line - plane * axis1[0], axis1, transposed)
    o2, tap2, is_valid2 = _compute_term(c2, index - line * axis2[0], axis2, transposed)
    batch = tl.where((site < site_count) & is_valid0 & is_valid1 & is_valid2, batch, -1)
    slot = ((site * axis0[2] + tap0) * axis1[2] + tap1) * axis2[2] + tap2
    return index, batch, o0, o1, o2, slot


@triton.jit(do_not_specialize=["site_count", "total"])
def _list_candidates_kernel(
    columns,
    rows,
    slots,
    site_count,
    total,
    axis0,
    axis1,
    axis2,
    transposed: tl.constexpr,
    block: tl.constexpr,
):
    index, batch, o0, o1, o2, slot = compute_candidates(
        columns, site_count, axis0, axis1, axis2, transposed, block
    )
    tl.store(rows + index * 4, batch, index < total)
    tl.store(rows + index * 4 + 1, o0, index < total)
    tl.store(rows + index * 4 + 2, o1, index < total)
    tl.store(rows + index * 4 + 3, o2, index < total)
    tl.store(slots + index, slot, index < total)


def list_candidates(run: Run, columns: Tensor, reach: Reach) -> tuple[Tensor, Tensor]:
    """Return each candidate's output [P,4] and slot [P], as `compute_candidates` gives them."""
    site_count, block = columns.shape[1], CANDIDATE_BLOCK_SIZE
    total = site_count * reach.candidate_count
    rows, slots = allocate(run, (total, 4), torch.int32), allocate(run, total, torch.int32)
    arguments = columns, rows, slots, site_count, total, *reach.axes, reach.transposed, block
    launch(run, _list_candidates_kernel, total, block, *arguments)
    return rows, slots
