"""Sort keys that order points by sample, and then along a Morton curve.

The order affects only the speed of a search, never its result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.device import IS_INTERPRETED
from pointserve.kernels.triton.launch import allocate, launch, reserve
from pointserve.kernels.triton.spatial.common import (
    compute_power_of_two,
    find_sample,
    get_biased_exponent,
)

_BLOCK_SIZE = tl.constexpr(16384 if IS_INTERPRETED else 256)
_CODE_BITS = tl.constexpr(60)
_MAX_AXES = tl.constexpr(4)
_SAMPLED_PAIRS = tl.constexpr(64)


def compute_morton_keys(run: Run, points: Tensor, ptr: Tensor, reference: Tensor) -> Tensor:
    """Return the int64 keys of `points`, on a grid whose cell size follows from `reference`."""
    keys, sample_count = allocate(run, len(points), torch.int64), len(ptr) - 1
    launch(
        run,
        _encode_morton_kernel,
        len(points),
        _BLOCK_SIZE.value,
        points,
        ptr,
        reference,
        keys,
        len(points),
        sample_count,
        len(reference),
        min(63 - (sample_count - 1).bit_length(), _CODE_BITS.value),
        dims=points.shape[1],
        axis_count=min(points.shape[1], _MAX_AXES.value),
    )
    return keys


def sort_by_morton_key(run: Run, points: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted keys and their rows. A sample keeps its range of positions."""
    reserve(run, len(points), torch.int64, copies=4)
    keys, order = compute_morton_keys(run, points, ptr, points).sort(stable=True)
    return keys, order


@triton.jit
def _estimate_scale_exponent(points, point_count, dims: tl.constexpr):
    """Return log2 of the lower quartile of the nonzero coordinate differences in sampled pairs.

    Unlike the extent of the cloud, it is insensitive to outliers, sentinels and duplicates.
    """
    pairs = tl.arange(0, _SAMPLED_PAIRS).to(tl.int64)[:, None]
    axes = tl.arange(0, _MAX_AXES)[None, :]
    first = tl.load(points + pairs * 2654435761 % point_count * dims + axes, axes < dims, other=0)
    rows = (pairs * 2246822519 + 374761393) % point_count
    second = tl.load(points + rows * dims + axes, axes < dims, other=0)
    exponents = get_biased_exponent(tl.abs(first - second).to(tl.float64))
    is_counted = (exponents > 0) & (exponents < 2047)
    quartile_rank = tl.sum(is_counted.to(tl.int32)) // 4
    quartile = 0
    for bit in range(10, -1, -1):
        rank = tl.sum((is_counted & (exponents < quartile + (1 << bit))).to(tl.int32))
        quartile += tl.where(rank <= quartile_rank, 1 << bit, 0)
    return tl.minimum(tl.maximum(quartile - 1023, -900), 900)


@triton.jit(do_not_specialize=["point_count", "sample_count", "reference_count", "kept_bits"])
def _encode_morton_kernel(
    points,
    ptr,
    reference,
    keys,
    point_count,
    sample_count,
    reference_count,
    kept_bits,
    dims: tl.constexpr,
    axis_count: tl.constexpr,
):
    axis_bits: tl.constexpr = _CODE_BITS // axis_count
    rows = tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    axes = tl.arange(0, _MAX_AXES)[None, :]
    mask = (rows < point_count)[:, None] & (axes < dims)
    values = tl.load(points + rows.to(tl.int64)[:, None] * dims + axes, mask, other=0)

    # Half of the bits resolve distances below the typical one. Larger coordinates wrap around.
    exponent = axis_bits // 2 - _estimate_scale_exponent(reference, reference_count, dims)
    scaled = values.to(tl.float64) * compute_power_of_two(exponent)
    cells = tl.where(tl.abs(scaled) < 2.0**62, tl.floor(scaled), -1).to(tl.int64)
    spread = cells & 1
    for bit in tl.static_range(1, axis_bits):
        spread |= ((cells >> bit) & 1) << (bit * axis_count)
    codes = tl.sum(spread << axes, 1) >> (_CODE_BITS - kept_bits)
    samples = find_sample(ptr, sample_count, rows).to(tl.int64)
    tl.store(keys + rows, (samples << kept_bits) | codes, rows < point_count)
