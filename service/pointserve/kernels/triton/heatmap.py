"""Heatmaps on a GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.attributes import Triple
from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.tiles import load_index
from pointserve.kernels.triton.launch import allocate_filled, launch, register_kernel
from pointserve.operators.heatmap import primitives

_BLOCK_SIZE = 256
# An object's window is shared by one program per this many pixels of the map, up to the limit.
_PIXELS_PER_PROGRAM = 1 << 14
_MAX_PROGRAMS_PER_OBJECT = 64


@triton.jit
def _clip_window(center, radius, size):
    """Return the first coordinate and the length of the window's part within `size`."""
    start = tl.maximum(center - radius, 0)
    return start, tl.maximum(tl.minimum(center + radius + 1, size) - start, 0)


@triton.jit(do_not_specialize=["class_count", "height", "width"])
def _draw_gaussians_kernel(
    centers, radii, labels, heatmap_bits, class_count, height, width, block_size: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64)
    label, is_drawn = load_index(labels, 1, index, index >= 0, class_count)
    radius = tl.load(radii + index).to(tl.int64)
    center_x, center_y = tl.load(centers + 2 * index), tl.load(centers + 2 * index + 1)
    left, column_count = _clip_window(center_x, radius, width)
    top, row_count = _clip_window(center_y, radius, height)
    pixel_count = tl.where(is_drawn, row_count * column_count, 0)
    diameter = (2 * radius + 1).to(tl.float64)
    start = tl.program_id(1).to(tl.int64) * block_size
    while start < pixel_count:
        pixel = start + tl.arange(0, block_size)
        x, y = left + pixel % column_count, top + pixel // column_count
        dx, dy = (x - center_x).to(tl.float64), (y - center_y).to(tl.float64)
        gaussian = tl.exp(-18 * (dx * dx + dy * dy) / (diameter * diameter)).to(tl.float32)
        # Non-negative floats are ordered as their bits are.
        target = heatmap_bits + (label * height + y) * width + x
        tl.atomic_max(
            target, gaussian.to(tl.int32, bitcast=True), pixel < pixel_count, sem="relaxed"
        )
        start += tl.num_programs(1) * block_size


@register_kernel(primitives.draw_gaussians)
def draw_gaussians(
    run: Run, centers: Tensor, radii: Tensor, labels: Tensor, shape: Triple
) -> Tensor:
    bits = allocate_filled(run, shape, 0, torch.int32)
    program_count = min(shape[1] * shape[2] // _PIXELS_PER_PROGRAM + 1, _MAX_PROGRAMS_PER_OBJECT)
    arguments = (centers, radii, labels, bits, *shape, _BLOCK_SIZE)
    launch(run, _draw_gaussians_kernel, len(centers), 1, *arguments, extra_grid=(program_count,))
    return bits.view(torch.float32)
