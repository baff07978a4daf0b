"""`voxel_query`: a scan of the sorted sites that skips, by binary search, those out of range."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.arrays import INT32_MAX
from pointserve.core.attributes import Triple
from pointserve.core.run import Run
from pointserve.kernels.triton.device import IS_INTERPRETED
from pointserve.kernels.triton.launch import allocate, launch, register_kernel
from pointserve.kernels.triton.neighbors.radius import pad_table
from pointserve.kernels.triton.spatial.common import (
    INF,
    decode_squared_radius,
    encode_float,
    is_any,
)
from pointserve.operators.neighbors.primitives import search

# One query per thread of a warp.
_BLOCK_SIZE = tl.constexpr(512 if IS_INTERPRETED else 32)


@register_kernel(search.find_voxel_neighbors)
def find_voxel_neighbors(
    run: Run, clouds: tuple[Tensor, ...], max_range: Triple, r: float, k: int
) -> tuple[Tensor, Tensor]:
    x, sorted_sites, order, y, y_sites = (tensor.contiguous() for tensor in clouds)
    table, counts = allocate(run, (len(y), k), torch.int32), allocate(run, len(y), torch.int32)
    launch(
        run,
        _scan_sites_kernel,
        len(y),
        _BLOCK_SIZE.value,
        x,
        sorted_sites,
        order,
        y,
        y_sites,
        table,
        counts,
        len(x),
        len(y),
        k,
        encode_float(r),
        *(min(limit, 2 * INT32_MAX + 2) for limit in max_range),
        num_warps=1,
    )
    return pad_table(run, table, counts), counts


@triton.jit
def _load_sites(sites, site_count, positions, mask):
    stride = site_count.to(tl.int64)
    site = sites + positions
    return (
        tl.load(site, mask, 0).to(tl.int64),
        tl.load(site + stride, mask, 0).to(tl.int64),
        tl.load(site + 2 * stride, mask, 0).to(tl.int64),
        tl.load(site + 3 * stride, mask, 0).to(tl.int64),
    )


@triton.jit
def _find_lower_bound(sites, site_count, low, mask, batch, z, y, x):
    """Return the first position from `low` on whose site is at least (batch, z, y, x)."""
    high = tl.where(mask, site_count, low)
    while is_any(low < high):
        middle = low + ((high - low) >> 1)
        is_open = low < high
        site_batch, site_z, site_y, site_x = _load_sites(sites, site_count, middle, is_open)
        is_less = tl.where(site_y == y, site_x < x, site_y < y)
        is_less = tl.where(site_z == z, is_less, site_z < z)
        is_less = tl.where(site_batch == batch, is_less, site_batch < batch) & is_open
        low, high = tl.where(is_less, middle + 1, low), tl.where(is_less, high, middle)
    return low


@triton.jit(
    do_not_specialize=[
        "site_count",
        "query_count",
        "max_count",
        "radius_bits",
        "range_z",
        "range_y",
        "range_x",
    ]
)
def _scan_sites_kernel(
    points,
    sites,
    order,
    queries,
    query_sites,
    table,
    counts,
    site_count,
    query_count,
    max_count,
    radius_bits,
    range_z,
    range_y,
    range_x,
):
    rows = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    mask = rows < query_count
    max_d2 = decode_squared_radius(radius_bits, points.dtype.element_ty)
    batch = tl.load(query_sites + rows * 4, mask, 0).to(tl.int64)
    z = tl.load(query_sites + rows * 4 + 1, mask, 0).to(tl.int64)
    y = tl.load(query_sites + rows * 4 + 2, mask, 0).to(tl.int64)
    x = tl.load(query_sites + rows * 4 + 3, mask, 0).to(tl.int64)
    next_z, next_y = z - range_z, y - range_y
    position = tl.full([_BLOCK_SIZE], 0, tl.int32)
    count = position
    is_active = mask
    while is_any(is_active):
        position = _find_lower_bound(
            sites, site_count, position, is_active, batch, next_z, next_y, x - range_x
        )
        # Read the run of sites in range. The site after it determines the next target.
        is_scanning = is_active
        while is_any(is_scanning):
            is_active &= (position < site_count) & (count < max_count)
            site_batch, site_z, site_y, site_x = _load_sites(sites, site_count, position, is_active)
            is_active &= (site_batch == batch) & (site_z <= z + range_z)
            is_scanning &= is_active & (tl.abs(site_y - y) <= range_y)
            is_scanning &= tl.abs(site_x - x) <= range_x
            next_y = tl.maximum(site_y + (site_x > x + range_x).to(tl.int64), y - range_y)
            is_past = next_y > y + range_y
            next_z, next_y = site_z + is_past.to(tl.int64), tl.where(is_past, y - range_y, next_y)

            row = tl.load(order + position, is_scanning, 0)
            is_hit = is_scanning
            d2 = tl.full([_BLOCK_SIZE], 0, points.dtype.element_ty)
            for axis in tl.static_range(3):
                value = tl.load(points + row.to(tl.int64) * 3 + axis, is_scanning, 0)
                center = tl.load(queries + rows * 3 + axis, mask, 0)
                is_hit &= (tl.abs(value) < INF) & (tl.abs(center) < INF)
                d2 += (value - center) * (value - center)
            is_hit &= d2 <= max_d2
            tl.store(table + rows * max_count + count, row, is_hit)
            count += is_hit.to(tl.int32)
            position += is_scanning.to(tl.int32)
        # The site at `position` is below the target. Skipping it ends the loop on any input.
        position += is_active.to(tl.int32)
    tl.store(counts + rows, count, mask)
