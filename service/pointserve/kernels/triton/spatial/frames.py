"""The local frames of boxes, and the point-in-box test."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.launch import allocate, launch
from pointserve.kernels.triton.spatial.common import decode_float, encode_float

_BLOCK_SIZE = 128
# A frame is the center's x, y and z, the three half sizes, and the cosine and sine of the yaw.
_FRAME_SIZE = tl.constexpr(8)
# Enlarges a bounding box by more than the rounding errors of `locate_points`.
_EXTENT_FACTOR = tl.constexpr(1 + 2**-16)


def compute_frames(run: Run, boxes: Tensor, margin: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the frames [B,8] of `boxes`, and the finite corners [B,3] of their bounding boxes."""
    frames = allocate(run, (len(boxes), _FRAME_SIZE.value), boxes.dtype)
    lows, highs = (allocate(run, (len(boxes), 3), boxes.dtype) for _ in range(2))
    launch(
        run,
        _compute_frames_kernel,
        len(boxes),
        _BLOCK_SIZE,
        boxes.contiguous(),
        frames,
        lows,
        highs,
        len(boxes),
        boxes.shape[1],
        encode_float(margin),
        encode_float(torch.finfo(boxes.dtype).max),
        block_size=_BLOCK_SIZE,
    )
    return frames, lows, highs


@triton.jit(do_not_specialize=["box_count", "stride", "margin_bits", "max_value_bits"])
def _compute_frames_kernel(
    boxes,
    frames,
    lows,
    highs,
    box_count,
    stride,
    margin_bits,
    max_value_bits,
    block_size: tl.constexpr,
):
    dtype: tl.constexpr = boxes.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * block_size + tl.arange(0, block_size)
    mask = rows < box_count
    box, frame = boxes + tl.minimum(rows, box_count - 1) * stride, frames + rows * _FRAME_SIZE
    margin, max_value = decode_float(margin_bits, dtype), decode_float(max_value_bits, dtype)
    half_x, half_y = tl.load(box + 3) * 0.5 + margin, tl.load(box + 4) * 0.5 + margin
    half_z = tl.load(box + 5) * 0.5
    yaw = tl.load(box + 6).to(tl.float64)
    centers = (tl.load(box), tl.load(box + 1), tl.load(box + 2) + half_z)
    half_sizes, extents = (half_x, half_y, half_z), (half_x + half_y, half_x + half_y, half_z)
    for axis in tl.static_range(3):
        tl.store(frame + axis, centers[axis], mask)
        tl.store(frame + 3 + axis, half_sizes[axis], mask)
        extent = extents[axis] * _EXTENT_FACTOR
        tl.store(lows + rows * 3 + axis, tl.maximum(centers[axis] - extent, -max_value), mask)
        tl.store(highs + rows * 3 + axis, tl.minimum(centers[axis] + extent, max_value), mask)
    tl.store(frame + 6, tl.cos(yaw).to(dtype), mask)
    tl.store(frame + 7, tl.sin(yaw).to(dtype), mask)


@triton.jit
def locate_points(frames, boxes, point):
    """Return whether points are inside `boxes`, and their x and y from the boxes' lower corners."""
    frame = frames + boxes.to(tl.int64) * _FRAME_SIZE
    offset_x, offset_y = tl.load(point) - tl.load(frame), tl.load(point + 1) - tl.load(frame + 1)
    local_z = tl.load(point + 2) - tl.load(frame + 2)
    half_x, half_y, half_z = tl.load(frame + 3), tl.load(frame + 4), tl.load(frame + 5)
    cos, sin = tl.load(frame + 6), tl.load(frame + 7)
    local_x, local_y = offset_x * cos + offset_y * sin, offset_y * cos - offset_x * sin
    is_inside = (tl.abs(local_x) < half_x) & (tl.abs(local_y) < half_y)
    return is_inside & (tl.abs(local_z) <= half_z), local_x + half_x, local_y + half_y
