"""The checks on an index in one parallel pass each. It can be a gradient's largest input."""

import math
from collections.abc import Callable
from typing import Any

from pointserve.core import constraints
from pointserve.core.arrays import Array, to_kernel_array
from pointserve.core.dtypes import INT32, INT64
from pointserve.core.run import Run
from pointserve.core.tiling import MIN_TILE_NS
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import load, store

# The times to read one int32 from memory, and to convert one int64.
_NS_PER_CHECK = 0.1
_NS_PER_CONVERSION = 0.3


@constraints.require_range.register("numba")
def require_range(
    run: Run, name: str, values: Array, low: int, high: int, expected: str = ""
) -> None:
    is_supported = values.dtype == INT32 and values.flags.carray
    if not (is_supported and _check(run, _NS_PER_CHECK, _is_in_range, values.ravel(), low, high)):
        constraints.require_range.run_reference(run, name, values, low, high, expected)


@constraints.require_finite.register("numba")
def require_finite(run: Run, name: str, values: Array) -> None:
    if not _check(run, _NS_PER_CHECK, _are_finite, values.ravel()):
        constraints.require_finite.run_reference(run, name, values)


@constraints.narrow_to_int32.register("numba")
def narrow_to_int32(run: Run, name: str, values: Array) -> Array:
    if not values.flags.c_contiguous:
        return constraints.narrow_to_int32.run_reference(run, name, values)
    out, flat = run.empty(values.shape, INT32), to_kernel_array(values, INT64).ravel()
    if not _check(run, _NS_PER_CONVERSION, _narrow_values, flat, out.ravel()):
        constraints.require_fits(run, name, values, INT32)
    return out


def _check(
    run: Run, ns_per_value: float, is_valid: Callable[..., bool], values: Array, *args: Any
) -> bool:
    """Return whether every tile is valid. A check of one tile is not recorded as a stage."""
    if len(values) * ns_per_value < 2 * MIN_TILE_NS:
        return is_valid(0, len(values), values, *args)
    return all(run.distribute_tasks("check", len(values), ns_per_value, is_valid, values, *args))


@kernel
def _is_in_range(start: int, stop: int, values: Array, low: int, high: int) -> bool:
    if start == stop:
        return True
    minimum = maximum = load(values, start)
    for offset in range(start, stop):
        minimum, maximum = min(minimum, load(values, offset)), max(maximum, load(values, offset))
    return low <= minimum and maximum <= high


@kernel
def _are_finite(start: int, stop: int, values: Array) -> bool:
    is_finite = True
    for offset in range(start, stop):
        is_finite &= math.isfinite(load(values, offset))
    return is_finite


@kernel
def _narrow_values(start: int, stop: int, values: Array, out: Array) -> bool:
    """Copy int64 `values` to the int32 `out`, and return whether all of them fit."""
    bits = 0
    for offset in range(start, stop):
        value = load(values, offset)
        store(out, offset, value)
        bits |= value + (1 << 31)
    return bits >> 32 == 0
