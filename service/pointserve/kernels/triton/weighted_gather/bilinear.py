"""Weighted sums of bilinear samples, and their gradients.

A query is one (b, q, g) of `Samples`, and a slot is one of its (k, l, p). The value map's gradient
lists one term per corner of each sample, and adds the terms sorted by their row.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.arrays import INT32_MAX
from pointserve.core.run import NOT_REQUESTED, Run
from pointserve.kernels.triton.grouping.reduction import Operands, reduce_sorted
from pointserve.kernels.triton.grouping.segments import sort_by_group
from pointserve.kernels.triton.grouping.tiles import (
    BLOCK_SIZE,
    TILE_SIZE,
    choose_channel_block,
    get_block_indices,
    get_channel_grid,
    get_tile_indices,
)
from pointserve.kernels.triton.launch import (
    allocate,
    allocate_flag,
    launch,
    register_kernel,
    reserve,
)
from pointserve.operators.weighted_gather.primitives import bilinear as primitives
from pointserve.operators.weighted_gather.primitives.bilinear import SampleGradients

_CORNER_COUNT = tl.constexpr(4)
# The slots of a query that one step reads.
_LANE_COUNT = 4
_MAP_BLOCK_SIZE = 128


@triton.jit
def _load_maps(map_shapes, map_starts, map_index, mask, row_count):
    """Return each map's first row, height and width, and whether it lies within `row_count`."""
    height = tl.load(map_shapes + 2 * map_index, mask, 0)
    width = tl.load(map_shapes + 2 * map_index + 1, mask, 0)
    start = tl.load(map_starts + map_index, mask, 0).to(tl.int64)
    return start, height, width, (start >= 0) & (start + height.to(tl.int64) * width <= row_count)


@triton.jit(do_not_specialize=["map_count", "row_count"])
def _check_maps_kernel(
    map_starts, map_shapes, flag, map_count, row_count, block_size: tl.constexpr
):
    index = get_block_indices(block_size)
    _, _, _, is_valid = _load_maps(map_shapes, map_starts, index, index < map_count, row_count)
    tl.store(flag, 1, tl.min(is_valid.to(tl.int32)) == 0)


@triton.jit
def _locate_samples(inputs, sizes, layout: tl.constexpr, query, slot, mask):
    """Return the samples' weights, and their cells as `_get_corner` takes them."""
    map_shapes, map_starts, locations, weights = inputs
    query_count, row_count = sizes
    group_count: tl.constexpr = layout[0]
    camera_count: tl.constexpr = layout[1]
    level_count: tl.constexpr = layout[2]
    point_count: tl.constexpr = layout[3]
    location_group_count: tl.constexpr = layout[4]
    location_level_count: tl.constexpr = layout[5]
    interior_only: tl.constexpr = layout[6]

    map_index = slot // point_count
    is_map = map_index < camera_count * level_count
    mask &= is_map
    map_start, height, width, is_map_valid = _load_maps(
        map_shapes, map_starts, map_index, is_map, row_count
    )
    weight = tl.load(weights + query * (camera_count * level_count * point_count) + slot, mask, 0)

    location = query // (group_count // location_group_count) * camera_count * location_level_count
    location += map_index // (level_count // location_level_count)
    location = location * point_count + slot % point_count
    u, v = (
        tl.load(locations + 2 * location, mask, 0),
        tl.load(locations + 2 * location + 1, mask, 0),
    )
    pixel_x, pixel_y = u * width.to(u.dtype) - 0.5, v * height.to(v.dtype) - 0.5
    mask &= is_map_valid & (pixel_x > -1) & (pixel_x < width.to(u.dtype))
    mask &= (pixel_y > -1) & (pixel_y < height.to(v.dtype))
    if interior_only:
        mask &= (u > 0) & (u < 1) & (v > 0) & (v < 1)
    pixel_x, pixel_y = tl.where(mask, pixel_x, 0), tl.where(mask, pixel_y, 0)
    left, top = tl.floor(pixel_x), tl.floor(pixel_y)
    x, y = left.to(tl.int32), top.to(tl.int32)
    row = query // group_count // query_count * row_count + map_start + y.to(tl.int64) * width + x
    row = row * group_count + query % group_count
    return weight, (row, x, y, pixel_x - left, pixel_y - top, width, height, mask)


@triton.jit
def _get_corner(cell, layout: tl.constexpr, corner: tl.constexpr):
    """Return a corner's row of value [B*S*G,C], its two factors, and whether it is in the map."""
    row, x, y, fraction_x, fraction_y, width, height, mask = cell
    step_x: tl.constexpr = corner % 2
    step_y: tl.constexpr = corner // 2
    mask &= (x >= -step_x) & (x < width - step_x) & (y >= -step_y) & (y < height - step_y)
    factor_x = fraction_x if step_x else 1 - fraction_x
    factor_y = fraction_y if step_y else 1 - fraction_y
    return row + (width.to(tl.int64) * step_y + step_x) * layout[0], factor_x, factor_y, mask


@triton.jit(do_not_specialize=["task_count"])
def _sum_samples_kernel(
    value,
    out,
    task_count,
    channel_count,
    inputs,
    sizes,
    layout: tl.constexpr,
    query_block: tl.constexpr,
    lane_count: tl.constexpr,
    channel_block: tl.constexpr,
):
    query, channel = get_tile_indices(query_block, channel_block)
    lane_query, lane_channel = query[:, None, None], channel[None, None, :]
    total = tl.zeros((query_block, lane_count, channel_block), value.dtype.element_ty)
    for first_slot in range(0, layout[1] * layout[2] * layout[3], lane_count):
        slot = first_slot + tl.arange(0, lane_count)[None, :, None]
        is_query = tl.broadcast_to(lane_query < task_count, (query_block, lane_count, 1))
        weight, cell = _locate_samples(inputs, sizes, layout, lane_query, slot, is_query)
        for corner in tl.static_range(_CORNER_COUNT):
            row, factor_x, factor_y, is_inside = _get_corner(cell, layout, corner)
            mask = is_inside & (lane_channel < channel_count)
            features = tl.load(value + row * channel_count + lane_channel, mask, 0)
            factor = tl.where(is_inside, weight * (factor_x * factor_y), 0)
            total = tl.fma(factor, features, total)
    mask = (query[:, None] < task_count) & (channel[None, :] < channel_count)
    tl.store(out + query[:, None] * channel_count + channel[None, :], tl.sum(total, 1), mask)


@triton.jit(do_not_specialize=["task_count"])
def _list_corners_kernel(
    targets, factors, task_count, inputs, sizes, layout: tl.constexpr, block_size: tl.constexpr
):
    slot_count: tl.constexpr = layout[1] * layout[2] * layout[3]
    sample = get_block_indices(block_size)
    mask = sample < task_count
    query, slot = sample // slot_count, sample % slot_count
    weight, cell = _locate_samples(inputs, sizes, layout, query, slot, mask)
    for corner in tl.static_range(_CORNER_COUNT):
        row, factor_x, factor_y, is_inside = _get_corner(cell, layout, corner)
        term = sample * _CORNER_COUNT + corner
        tl.store(targets + term, tl.where(is_inside, row, -1), mask)
        tl.store(factors + term, weight * (factor_x * factor_y), mask)


@triton.jit(do_not_specialize=["task_count"])
def _differentiate_samples_kernel(
    value,
    grad_out,
    grad_locations,
    grad_weights,
    task_count,
    channel_count,
    inputs,
    sizes,
    layout: tl.constexpr,
    sample_block: tl.constexpr,
    channel_block: tl.constexpr,
):
    slot_count: tl.constexpr = layout[1] * layout[2] * layout[3]
    sample = get_block_indices(sample_block)[:, None]
    is_sample = sample < task_count
    query, slot = sample // slot_count, sample % slot_count
    weight, cell = _locate_samples(inputs, sizes, layout, query, slot, is_sample)
    sampled = tl.zeros((sample_block, channel_block), value.dtype.element_ty)
    slope_x, slope_y = sampled, sampled
    for start in range(0, channel_count, channel_block):
        channel = start + tl.arange(0, channel_block)[None, :]
        is_channel = channel < channel_count
        grad = tl.load(grad_out + query * channel_count + channel, is_sample & is_channel, 0)
        for corner in tl.static_range(_CORNER_COUNT):
            row, factor_x, factor_y, is_inside = _get_corner(cell, layout, corner)
            features = tl.load(value + row * channel_count + channel, is_inside & is_channel, 0)
            product = tl.where(is_inside, features * grad, 0)
            sampled = tl.fma(factor_x * factor_y, product, sampled)
            slope_x = tl.fma(factor_y if corner % 2 else -factor_y, product, slope_x)
            slope_y = tl.fma(factor_x if corner // 2 else -factor_x, product, slope_y)
    _, _, _, _, _, width, height, is_inside = cell
    weight = tl.where(is_inside & (width > 0) & (height > 0), weight, 0)
    grad_u = weight * width.to(weight.dtype) * tl.sum(slope_x, 1, keep_dims=True)
    grad_v = weight * height.to(weight.dtype) * tl.sum(slope_y, 1, keep_dims=True)
    tl.store(grad_weights + sample, tl.sum(sampled, 1, keep_dims=True), is_sample)
    tl.store(grad_locations + 2 * sample, grad_u, is_sample)
    tl.store(grad_locations + 2 * sample + 1, grad_v, is_sample)


def _get_sample_arguments(run: Run, value: Tensor, samples: Any) -> tuple[Any, ...]:
    """Return the `inputs`, `sizes` and `layout` of `_locate_samples`."""
    _, query_count, *counts = samples.weights.shape
    _, _, location_group_count, _, location_level_count, _, _ = samples.locations.shape
    inputs = tuple(
        tensor
        if tensor.is_contiguous()
        else allocate(run, tensor.shape, tensor.dtype).copy_(tensor)
        for tensor in samples[:4]
    )
    layout = (*counts, location_group_count, location_level_count, samples.interior_only)
    return inputs, (query_count, value.shape[1]), layout


@register_kernel(primitives.sum_samples)
def sum_samples(run: Run, value: Tensor, samples: Any) -> Tensor:
    query_shape, channel_count = samples.weights.shape[:3], value.shape[3]
    out = allocate(run, (*query_shape, channel_count), value.dtype)
    if not samples.weights.numel():
        return out.zero_()
    task_count, channel_block = math.prod(query_shape), choose_channel_block(channel_count)
    query_block = TILE_SIZE // (_LANE_COUNT * max(channel_block, 8))
    launch(
        run,
        _sum_samples_kernel,
        task_count,
        query_block,
        *(value, out, task_count, channel_count),
        *_get_sample_arguments(run, value, samples),
        *(query_block, _LANE_COUNT, channel_block),
        extra_grid=get_channel_grid(channel_count, channel_block),
    )
    return out


def _compute_value_gradient(
    run: Run, value: Tensor, samples: Any, grad_out: Tensor, arguments: tuple[Any, ...]
) -> Tensor:
    sample_count, row_count = samples.weights.numel(), math.prod(value.shape[:3])
    term_count = _CORNER_COUNT.value * sample_count
    targets = allocate(run, term_count, torch.int32 if row_count < INT32_MAX else torch.int64)
    factors = allocate(run, term_count, value.dtype)
    outputs = (targets, factors, sample_count)
    launch(run, _list_corners_kernel, sample_count, BLOCK_SIZE, *outputs, *arguments, BLOCK_SIZE)
    terms_per_query = _CORNER_COUNT.value * max(math.prod(samples.weights.shape[3:]), 1)
    operands = Operands(row_divisor=terms_per_query, weights=factors)
    segments = sort_by_group(run, targets, row_count)
    return reduce_sorted(run, grad_out.flatten(0, 2), segments, "sum", operands).values.view_as(
        value
    )


def _compute_location_and_weight_gradients(
    run: Run, value: Tensor, samples: Any, grad_out: Tensor, arguments: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    shape, sample_count = samples.weights.shape, samples.weights.numel()
    grad_locations = allocate(run, (*shape, 2), value.dtype)
    grad_weights = allocate(run, shape, value.dtype)
    channel_count = value.shape[3]
    channel_block = choose_channel_block(channel_count)
    sample_block = TILE_SIZE // max(channel_block, 8)
    launch(
        run,
        _differentiate_samples_kernel,
        sample_count,
        sample_block,
        *(value, grad_out, grad_locations, grad_weights, sample_count, channel_count),
        *arguments,
        *(sample_block, channel_block),
    )
    if grad_locations.shape != samples.locations.shape:
        reserve(run, samples.locations.shape, value.dtype)
        axes = [axis for axis in range(6) if shape[axis] != samples.locations.shape[axis]]
        grad_locations = grad_locations.sum(axes, keepdim=True)
    return (
        _match_layout(run, grad_locations, samples.locations),
        _match_layout(run, grad_weights, samples.weights),
    )


def _match_layout(run: Run, tensor: Tensor, view: Tensor) -> Tensor:
    """Return the contiguous `tensor` with the axis order in memory of `view`."""
    if view.is_contiguous():
        return tensor
    reserve(run, view.shape, view.dtype)
    return torch.empty_like(view).copy_(tensor)


@register_kernel(primitives.compute_sample_gradients)
def compute_sample_gradients(
    run: Run, value: Tensor, samples: Any, grad_out: Tensor, for_value: bool, for_samples: bool
) -> SampleGradients:
    arguments = (run, value, samples, grad_out, _get_sample_arguments(run, value, samples))
    grad_value = grad_locations = grad_weights = NOT_REQUESTED
    if for_value:
        grad_value = _compute_value_gradient(*arguments)
    if for_samples:
        grad_locations, grad_weights = _compute_location_and_weight_gradients(*arguments)
    return SampleGradients(grad_value, grad_locations, grad_weights)


@register_kernel(primitives.require_maps_within)
def require_maps_within(
    run: Run, name: str, map_starts: Tensor, map_shapes: Tensor, row_count: int
) -> Tensor:
    flag, map_count = allocate_flag(run), map_starts.numel()
    arguments = (map_starts, map_shapes, flag, map_count, row_count, _MAP_BLOCK_SIZE)
    launch(run, _check_maps_kernel, map_count, _MAP_BLOCK_SIZE, *arguments)
    return flag
