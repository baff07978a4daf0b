"""Constraints on the values of boxes."""

import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.launch import allocate_flag, launch, register_kernel
from pointserve.kernels.triton.spatial.common import INF, is_any
from pointserve.operators.boxes.primitives import constraints

_BLOCK_SIZE = 128


@register_kernel(constraints.require_valid_boxes)
def require_valid_boxes(run: Run, name: str, boxes: Tensor) -> Tensor:
    return _check_columns(run, boxes, 7)


@register_kernel(constraints.require_finite_centers)
def require_finite_centers(run: Run, name: str, boxes: Tensor) -> Tensor:
    return _check_columns(run, boxes, 2)


def _check_columns(run: Run, boxes: Tensor, column_count: int) -> Tensor:
    flag = allocate_flag(run)
    arguments = boxes.contiguous(), flag, len(boxes), boxes.shape[1], column_count
    launch(run, _check_boxes_kernel, len(boxes), _BLOCK_SIZE, *arguments, block_size=_BLOCK_SIZE)
    return flag


@triton.jit(do_not_specialize=["box_count", "stride", "column_count"])
def _check_boxes_kernel(boxes, flag, box_count, stride, column_count, block_size: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * block_size + tl.arange(0, block_size)[:, None]
    columns = tl.arange(0, 8)[None, :]
    mask = (rows < box_count) & (columns < column_count)
    values = tl.load(boxes + rows * stride + columns, mask, other=0)
    is_size = (columns >= 3) & (columns < 6)
    tl.store(flag, 1, is_any(~(tl.abs(values) < INF) | (is_size & (values < 0))))
