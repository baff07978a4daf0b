"""Furthest point sampling, with one program per sample, and its constraints.

A sample is divided into buckets along the Morton curve. Each bucket's bounding box and furthest
point stay in registers, and a pick updates only the buckets that it may be closer to.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.triton.launch import (
    allocate,
    launch,
    read_sizes,
    register_kernel,
    reserve,
)
from pointserve.kernels.triton.spatial.common import INF, NO_ROW
from pointserve.kernels.triton.spatial.morton import sort_by_morton_key
from pointserve.operators.neighbors.primitives import sampling

BLOCK_SIZE = 1024
MAX_BUCKET_COUNT = 1024
_MIN_BUCKET_COUNT = 128
_WARP_COUNT = 4
# A bucket's box covers the first axes only. The d2 over them is still a lower bound.
_MAX_BOUNDED_AXES = 3


@register_kernel(sampling.require_square_samples)
def require_square_samples(run: Run, distances: Tensor, ptr: Tensor) -> Tensor:
    return (ptr.diff() != distances.shape[1]).any()


@register_kernel(sampling.require_enough_points)
def require_enough_points(
    run: Run, points: Tensor, ptr: Tensor, counts: Tensor | int, allow_repeats: bool
) -> Tensor:
    reserve(run, len(points) + len(ptr), torch.int64, copies=3)
    finite_counts = torch.nn.functional.pad(points.isfinite().all(1).cumsum(0), (1, 0))
    sizes = finite_counts[ptr.clamp(0, len(points))].diff()
    return ((sizes == 0) & (counts > 0) if allow_repeats else sizes < counts).any()


@register_kernel(sampling.require_start_rows)
def require_start_rows(run: Run, start: Tensor, points: Tensor, ptr: Tensor) -> Tensor:
    is_invalid = (start < ptr[:-1]) | (start >= ptr[1:])
    if len(points):
        is_invalid |= ~points[start.clamp(0, len(points) - 1)].isfinite().all(1)
    return (is_invalid & (start != -1)).any()


@register_kernel(sampling.require_finite_picked_rows)
def require_finite_picked_rows(run: Run, distances: Tensor, picks: Tensor) -> Tensor:
    reserve(run, distances.shape, torch.bool)
    return ~distances.isfinite().all(1)[picks].all()


@register_kernel(sampling.sample_furthest_points)
def sample_furthest_points(
    run: Run,
    points: Tensor,
    ptr: Tensor,
    counts: Tensor | int,
    start: Tensor,
    allow_repeats: bool,
    precomputed: bool,
) -> Tensor:
    if not len(start):
        return allocate(run, 0, torch.int32)
    # Reading the sizes also checks the constraints, on which the kernel's indices rely.
    if isinstance(counts, int):
        [max_sample_size], pick_ends = read_sizes(run, ptr.diff().max()), None
        pick_count = counts * len(start)
    else:
        pick_ends = counts.cumsum(0)
        max_sample_size, pick_count = read_sizes(run, ptr.diff().max(), pick_ends[-1])
    picks = allocate(run, pick_count, torch.int32)
    if not pick_count:
        return picks

    block_count = ceil_div(max_sample_size, BLOCK_SIZE)
    reserve(run, len(points), torch.int64, copies=2)
    if precomputed:
        planes, min_d2 = None, points.new_full((len(points),), math.inf)
        order = torch.arange(len(points), device=points.device)
    else:
        reserve(run, points.shape, points.dtype, copies=2)
        _, order = sort_by_morton_key(run, points, ptr)
        planes = points.T[:, order].contiguous()
        min_d2 = torch.where(planes.isfinite().all(0), math.inf, -math.inf).to(points.dtype)
    bucket_count = triton.next_power_of_2(block_count)
    launch(
        run,
        _pick_furthest_kernel,
        len(start),
        1,
        points,
        planes,
        order.int(),
        min_d2,
        ptr,
        start,
        pick_ends,
        picks,
        len(points),
        points.shape[1],
        counts if isinstance(counts, int) else 0,
        ceil_div(block_count, MAX_BUCKET_COUNT) * BLOCK_SIZE,
        allow_repeats=allow_repeats,
        dims=0 if precomputed else points.shape[1],
        bounded_dims=0 if precomputed else min(points.shape[1], _MAX_BOUNDED_AXES),
        bucket_count=min(max(bucket_count, _MIN_BUCKET_COUNT), MAX_BUCKET_COUNT),
        block_size=BLOCK_SIZE,
        num_warps=_WARP_COUNT,
    )
    return picks


@triton.jit
def _find_furthest(d2, rows):
    """Return the largest d2, and the lowest row that has it."""
    max_d2 = tl.max(d2)
    return max_d2, tl.min(tl.where(d2 == max_d2, rows, NO_ROW))


@triton.jit
def _compute_bucket_bounds(
    plane, min_d2, begin, end, bucket_size, bucket_count: tl.constexpr, block_size: tl.constexpr
):
    """Return each bucket's minimum and maximum in `plane`, over its finite points."""
    buckets = tl.arange(0, bucket_count)
    lows = tl.full([bucket_count], INF, plane.dtype.element_ty)
    highs = -lows
    first = begin
    while first < end:
        positions = first + tl.arange(0, block_size)
        is_finite = tl.load(min_d2 + positions, positions < end, 0) > 0
        values = tl.load(plane + positions, is_finite, 0)
        is_current = buckets == (first - begin) // bucket_size
        low, high = tl.where(is_finite, values, INF), tl.where(is_finite, values, -INF)
        lows = tl.where(is_current, tl.minimum(lows, tl.min(low)), lows)
        highs = tl.where(is_current, tl.maximum(highs, tl.max(high)), highs)
        first += block_size
    return lows, highs


@triton.jit(do_not_specialize=["point_count", "stride", "picks_per_sample", "bucket_size"])
def _pick_furthest_kernel(
    points,
    planes,
    order,
    min_d2,
    ptr,
    start,
    pick_ends,
    picks,
    point_count,
    stride,
    picks_per_sample,
    bucket_size,
    allow_repeats: tl.constexpr,
    dims: tl.constexpr,
    bounded_dims: tl.constexpr,
    bucket_count: tl.constexpr,
    block_size: tl.constexpr,
):
    """`min_d2` starts as infinity, and is -infinity for a point that is not a candidate."""
    dtype: tl.constexpr = points.dtype.element_ty
    sample = tl.program_id(0)
    begin, end = tl.load(ptr + sample), tl.load(ptr + sample + 1)
    if pick_ends is None:
        index = sample.to(tl.int64) * picks_per_sample
        stop = index + picks_per_sample
    else:
        index, stop = tl.load(pick_ends + sample - 1, sample > 0, 0), tl.load(pick_ends + sample)
    plane_size = point_count.to(tl.int64)
    lanes, buckets = tl.arange(0, block_size), tl.arange(0, bucket_count)
    bounds = ()
    for axis in tl.static_range(bounded_dims):
        plane = planes + axis * plane_size
        bounds += (  # type: ignore[assignment]
            _compute_bucket_bounds(
                plane, min_d2, begin, end, bucket_size, bucket_count, block_size
            ),
        )

    pick = tl.load(start + sample)
    first = tl.where(pick < 0, begin, end)
    pick = tl.where(pick < 0, NO_ROW, pick)
    while first < end:
        is_finite = tl.load(min_d2 + first + lanes, first + lanes < end, 0) > 0
        pick = tl.minimum(pick, tl.min(tl.load(order + first + lanes, is_finite, NO_ROW)))
        first += block_size

    is_used = buckets < tl.cdiv(end - begin, bucket_size)
    bucket_d2 = tl.where(is_used, INF, -INF).to(dtype)
    # A bucket whose furthest row is the pick is always updated, so the first pick updates all.
    bucket_rows = tl.where(is_used, pick, NO_ROW)
    while index < stop:
        tl.store(picks + index, pick)
        index += 1
        picked_point = points + pick.to(tl.int64) * stride
        gap_d2 = tl.full([bucket_count], -INF if planes is None else 0, dtype)
        for axis in tl.static_range(bounded_dims):
            value = tl.load(picked_point + axis)
            gap = tl.maximum(tl.maximum(bounds[axis][0] - value, value - bounds[axis][1]), 0)
            gap_d2 += gap * gap
        stale_buckets = tl.where((gap_d2 < bucket_d2) | (bucket_rows == pick), buckets, NO_ROW)
        bucket = tl.min(stale_buckets)
        while bucket != NO_ROW:
            is_current = buckets == bucket
            stale_buckets = tl.where(is_current, NO_ROW, stale_buckets)
            bucket_d2 = tl.where(is_current, -INF, bucket_d2)
            bucket_rows = tl.where(is_current, NO_ROW, bucket_rows)
            first = begin + bucket * bucket_size
            bucket_end = first + tl.minimum(bucket_size, end - first)
            while first < bucket_end:
                positions = first + lanes
                mask = positions < end
                rows = tl.load(order + positions, mask, NO_ROW)
                old_d2 = tl.load(min_d2 + positions, mask, -INF)
                if planes is None:
                    d2 = tl.load(picked_point + positions - begin, mask, 0)
                else:
                    d2 = tl.full([block_size], 0, dtype)
                    for dim in range(dims):
                        values = tl.load(planes + dim * plane_size + positions, mask, 0)
                        offsets = values - tl.load(picked_point + dim)
                        d2 += offsets * offsets
                d2 = tl.where(d2 < old_d2, d2, old_d2)
                if not allow_repeats:
                    d2 = tl.where(rows == pick, -INF, d2)
                tl.store(min_d2 + positions, d2, mask)
                max_d2, row = _find_furthest(d2, rows)
                is_further = (max_d2 > bucket_d2) | ((max_d2 == bucket_d2) & (row < bucket_rows))
                bucket_d2 = tl.where(is_current & is_further, max_d2, bucket_d2)
                bucket_rows = tl.where(is_current & is_further, row, bucket_rows)
                first += block_size
            bucket = tl.min(stale_buckets)
        # The next pick reads the values that this one stored.
        tl.debug_barrier()
        _, pick = _find_furthest(bucket_d2, bucket_rows)
