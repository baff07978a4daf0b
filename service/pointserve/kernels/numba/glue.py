"""The two glue primitives for which NumPy is several times slower than memory bandwidth."""

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.dtypes import FLOAT32, FLOAT64, Dtype
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import (
    WIDE_LANES,
    WIDTH_16,
    load_first_as,
    store_first,
    where,
)
from pointserve.operators.glue import primitives
from pointserve.operators.grouping.primitives import Reduction, reduce_segments

_KERNEL_DTYPES = (FLOAT32, FLOAT64)
_NS_PER_RELU = 0.1
# From this length on, NumPy's vectorized loop over a contiguous run outweighs its overhead per run.
_MIN_NUMPY_RUN_LENGTH = 6


@primitives.apply_relu.register("numba")
def apply_relu(run: Run, array: Array) -> Array:
    if array.dtype not in _KERNEL_DTYPES:
        return primitives.apply_relu.run_reference(run, array)
    out = run.reuse_or_allocate(array.shape, array.dtype)
    arguments = (array.reshape(-1), out.reshape(-1))
    run.distribute_tasks("relu", array.size, _NS_PER_RELU, _clamp_negatives, *arguments)
    return out


@kernel
def _clamp_negatives(start: int, stop: int, values: Array, out: Array) -> None:
    for offset in range(start, stop, WIDE_LANES):
        value = load_first_as(WIDTH_16, values, offset, stop - offset)
        store_first(out, offset, stop - offset, where(value <= 0, 0, value))


@primitives.reduce_middle_axis.register("numba")
def reduce_middle_axis(run: Run, array: Array, reduction: Reduction, dtype: Dtype) -> Array:
    outer_size, length, inner_size = array.shape
    row_count = outer_size * length
    is_numpy_faster = inner_size == 1 and not 1 < length < _MIN_NUMPY_RUN_LENGTH
    is_supported = array.dtype in _KERNEL_DTYPES and array.size and row_count <= INT32_MAX
    if is_numpy_faster or not is_supported:
        return primitives.reduce_middle_axis.run_reference(run, array, reduction, dtype)
    run.reserve(outer_size + 1, np.int32)
    ptr = np.arange(0, row_count + 1, length, dtype=np.int32)
    return reduce_segments(run, array.reshape(row_count, inner_size), ptr, reduction, False).values
