"""The overlaps of pairs of boxes, and the gradient of their IoU."""

import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.boxes.bev_boxes import (
    BEV_BOX_SIZE,
    compute_bev_boxes,
    compute_overlap,
    may_overlap,
)
from pointserve.kernels.triton.boxes.derivatives import differentiate_iou
from pointserve.kernels.triton.device import IS_INTERPRETED
from pointserve.kernels.triton.launch import allocate, allocate_filled, launch, register_kernel
from pointserve.kernels.triton.spatial.common import is_any
from pointserve.operators.boxes.primitives import overlap as primitives

# One pair per thread. A small block skips the clipping more often.
_BLOCK_SIZE = tl.constexpr(4096 if IS_INTERPRETED else 64)
_WARP_COUNT = 2


@register_kernel(primitives.compute_overlaps)
def compute_overlaps(
    run: Run, a: Tensor, b: Tensor, mode: str, is_3d: bool, aligned: bool
) -> Tensor:
    overlaps = allocate(run, len(a) if aligned else (len(a), len(b)), a.dtype)
    launch(
        run,
        _clip_pairs_kernel,
        overlaps.numel(),
        _BLOCK_SIZE.value,
        compute_bev_boxes(run, a, is_3d=is_3d),
        compute_bev_boxes(run, b, is_3d=is_3d),
        overlaps,
        overlaps.numel(),
        None if aligned else len(b),
        mode=mode,
        num_warps=_WARP_COUNT,
    )
    return overlaps


@triton.jit(do_not_specialize=["pair_count", "column_count"])
def _clip_pairs_kernel(
    bev_boxes_a,
    bev_boxes_b,
    overlaps,
    pair_count,
    column_count,
    mode: tl.constexpr,
):
    pairs = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    rows = tl.minimum(pairs, pair_count - 1)
    columns = rows
    if column_count is not None:
        rows, columns = rows // column_count, rows % column_count
    a, b = bev_boxes_a + rows * BEV_BOX_SIZE, bev_boxes_b + columns * BEV_BOX_SIZE
    is_near = may_overlap(a, b)
    values = tl.full([_BLOCK_SIZE], 0, tl.float64)
    if is_any(is_near):
        values = tl.where(is_near, compute_overlap(a, b, mode), 0)
    tl.store(overlaps + pairs, values, pairs < pair_count)


@register_kernel(primitives.compute_iou_gradients)
def compute_iou_gradients(
    run: Run, grad_out: Tensor, a: Tensor, b: Tensor, is_3d: bool
) -> tuple[Tensor, Tensor]:
    grad_a, grad_b = (allocate_filled(run, boxes.shape, 0, boxes.dtype) for boxes in (a, b))
    a, b = (compute_bev_boxes(run, boxes, is_3d=is_3d) for boxes in (a, b))
    for gradient, bev_boxes, others in (grad_a, a, b), (grad_b, b, a):
        launch(
            run,
            _differentiate_pairs_kernel,
            len(grad_out),
            _BLOCK_SIZE.value,
            bev_boxes,
            others,
            grad_out,
            gradient,
            *gradient.shape,
            is_3d=is_3d,
            num_warps=_WARP_COUNT,
        )
    return grad_a, grad_b


@triton.jit(do_not_specialize=["pair_count", "stride"])
def _differentiate_pairs_kernel(
    bev_boxes,
    others,
    grad_out,
    gradient,
    pair_count,
    stride,
    is_3d: tl.constexpr,
):
    pairs = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    rows = tl.minimum(pairs, pair_count - 1)
    a, b = bev_boxes + rows * BEV_BOX_SIZE, others + rows * BEV_BOX_SIZE
    mask = (pairs < pair_count) & may_overlap(a, b)
    derivatives, weights = differentiate_iou(a, b), tl.load(grad_out + rows)
    for column in tl.static_range(7):
        # Columns 2 and 5 are z and dz.
        if is_3d or column % 3 != 2:
            values = derivatives[column]
            tl.store(gradient + rows * stride + column, values * weights, mask & (values != 0))
