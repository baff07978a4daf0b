"""NumPy's own functions, run in tiles of the first axis. Both CPU backends use most of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from pointserve.core.arrays import SHORT_ROW_BYTES, Array, copy_into
from pointserve.core.constraints import Constraint, check_elements
from pointserve.core.dtypes import Dtype
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.core.tiling import choose_numpy_tile_size, choose_tile_size
from pointserve.operators.grouping.primitives import Reduction
from pointserve.operators.grouping.primitives.overflow import check_integer_sums

BinaryOperation = Literal["add", "subtract", "multiply", "divide", "maximum"]

# The time of an element-wise NumPy loop, which memory bandwidth bounds.
_NS_PER_ELEMENT = 0.25
# Below this size, expanding a broadcast operand takes longer than NumPy's overhead per row.
_MIN_EXPANDED_SIZE = 4096


def _choose_rows_per_tile(out: Array) -> int:
    return choose_tile_size(len(out), math.prod(out.shape[1:]) * _NS_PER_ELEMENT)


def fill_in_tiles(run: Run, name: str, out: Array, fill_rows: Callable[[Any], object]) -> Array:
    """Call `fill_rows` with each tile's slice of the first axis of `out`, and return `out`."""
    if out.ndim:
        run.tiles(name, len(out), _choose_rows_per_tile(out), _fill_tile, fill_rows)
    else:
        fill_rows(...)
    return out


def _fill_tile(start: int, stop: int, fill_rows: Callable[[Any], object]) -> None:
    with np.errstate(all="ignore"):  # The error state is thread-local.
        fill_rows(np.s_[start:stop])


@Primitive
def copy_array(run: Run, array: Array, dtype: Dtype, shape: tuple[int, ...] | None = None) -> Array:
    """Return a contiguous copy of the view `array` as `dtype`, broadcast to `shape` if given."""
    out = run.empty(array.shape if shape is None else shape, dtype)
    source = array if shape is None else np.broadcast_to(array, shape)
    return fill_in_tiles(run, "copy", out, lambda rows: copy_into(out[rows], source[rows]))


@Primitive
def reverse_axis(run: Run, array: Array, axis: int) -> Array:
    """Return a contiguous copy of the view `array`, reversed along `axis`."""
    return copy_array(run, np.flip(array, axis), array.dtype)


@Primitive
def concatenate_arrays(run: Run, parts: Sequence[Array], axis: int) -> Array:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    out = run.empty(shape, np.result_type(*parts))
    if axis == 0:
        with run.one_tile("copy", len(out)):
            return np.concatenate(parts, out=out)

    def copy_parts(rows: Any) -> None:
        offset = 0
        for part in parts:
            target = (rows, *(np.s_[:],) * (axis - 1), np.s_[offset : offset + part.shape[axis]])
            copy_into(out[target], part[rows])
            offset += part.shape[axis]

    return fill_in_tiles(run, "copy", out, copy_parts)


@Primitive
def apply_binary_operation(
    run: Run, operation: BinaryOperation, x1: Array, x2: Array, shape: tuple[int, ...], dtype: Dtype
) -> Array:
    """Return the `operation` of `x1` and `x2`, both cast to `dtype` and broadcast to `shape`."""
    ufunc, out = getattr(np, operation), run.reuse_or_allocate(shape, dtype)
    operands = [x if x.ndim else x.astype(dtype) for x in (x1, x2)]
    for operand in operands:
        if _repeats_short_row(operand, shape):
            row_count = min(run.thread_count * _choose_rows_per_tile(out), len(out))
            run.reserve((row_count, *shape[1:]), operand.dtype)

    def get_tile(operand: Array, rows: Any) -> Array:
        if _repeats_short_row(operand, shape):  # With it expanded, NumPy runs one long loop.
            repeated = np.broadcast_to(operand, shape)[rows]
            return copy_into(np.empty(repeated.shape, operand.dtype), repeated)
        return operand[rows] if operand.ndim == out.ndim > 0 and len(operand) > 1 else operand

    def fill_rows(rows: Any) -> None:
        ufunc(*(get_tile(operand, rows) for operand in operands), out=out[rows], dtype=dtype)

    return fill_in_tiles(run, operation, out, fill_rows)


def _repeats_short_row(operand: Array, shape: tuple[int, ...]) -> bool:
    """Return whether `operand` is a short row that is broadcast along the second-last axis."""
    if not operand.ndim or operand.shape[-2:] == shape[-2:]:
        return False
    is_short = 1 < operand.shape[-1] <= SHORT_ROW_BYTES // operand.itemsize
    return is_short and math.prod(shape) >= _MIN_EXPANDED_SIZE


@Primitive
def apply_relu(run: Run, array: Array) -> Array:
    zero = np.zeros((), array.dtype)
    return apply_binary_operation(run, "maximum", array, zero, array.shape, array.dtype)


@Primitive
def reduce_middle_axis(run: Run, array: Array, reduction: Reduction, dtype: Dtype) -> Array:
    """Reduce [outer, length, inner] to [outer, inner] of `dtype`. An integer sum wraps."""
    outer_size, length, inner_size = array.shape
    out = run.empty((outer_size, inner_size), dtype)
    tile_size = choose_numpy_tile_size(length * inner_size)
    row_count = min(run.thread_count * tile_size, outer_size)
    run.reserve((row_count, inner_size), np.float64, copies=2)

    def reduce_rows(rows: Any) -> None:
        if reduction == "max":
            array[rows].max(axis=1, out=out[rows])
        else:
            sums = array[rows].sum(axis=1, dtype=np.float64 if dtype.kind == "f" else dtype)
            out[rows] = sums / length if reduction == "mean" else sums

    run.tiles("reduce", outer_size, tile_size, _fill_tile, reduce_rows)
    return out


@Constraint
def require_axis_sums_fit(run: Run, name: str, array: Array) -> None:
    """Require that each sum of the integers `array` over its middle axis fits int64."""
    check_integer_sums(run, name, [array], lambda x: reduce_middle_axis(run, x, "sum", x.dtype))


@Constraint
def require_representable(run: Run, name: str, values: Array, dtype: Dtype) -> None:
    """Require values that fit the integer `dtype` after truncation."""
    limits = np.iinfo(dtype)

    def is_representable(block: Array) -> Array:
        integral = np.trunc(block, dtype=np.float64) if block.dtype.kind == "f" else block
        return (integral >= limits.min) & (integral < limits.max + 1)

    # The extrema need no temporary array, and NaN fails their comparison.
    low, high = values.min(initial=0).item(), values.max(initial=0).item()
    if not limits.min - 1 < low <= high < limits.max + 1:
        check_elements(name, values, is_representable, f"a value that fits {dtype}")
