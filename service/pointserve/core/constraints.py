"""Constraints: the checks on a tensor's values. Each error names the first invalid row."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from pointserve.core.arrays import Array, copy_into
from pointserve.core.dtypes import INT32, Dtype
from pointserve.core.errors import InputError
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run

# A block stays in cache between two passes, and bounds the size of temporary arrays.
_BLOCK_ELEMENTS = 1 << 17


class Constraint[**P](Primitive[P, Any]):
    """Decorates a NumPy function that raises InputError for invalid values.

    On the host it runs at once. Another device's kernel returns a flag, nonzero if the constraint
    is violated, which the run reads with its next transfer. If the flag is set, the NumPy function
    runs on copies of the arguments, so the error is the same on every backend. Until then, that
    device's kernels must mask every access whose index comes from unchecked data.
    """

    def __call__(self, run: Run, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if run.trusted:
            return
        if (flag := Primitive.__call__(self, run, *args, **kwargs)) is not None:
            run.defer_constraint(flag, partial(self.run_reference, **kwargs), args)


def raise_at(name: str, values: Array, index: tuple[int, ...], expected: str) -> NoReturn:
    """Raise InputError for the element or row `values[index]`."""
    location = f"{name}[{', '.join(map(str, index))}] (row {index[0]})" if index else name
    raise InputError(f"{location} is {values[index].tolist()}; expected {expected}", field=name)


def raise_at_first(name: str, values: Array, is_invalid: Array, expected: str) -> NoReturn:
    """Raise InputError for the first element or row of `values` at which `is_invalid` is true."""
    raise_at(name, values, _unravel_index(int(np.argmax(is_invalid)), is_invalid.shape), expected)


def check_elements(
    name: str, values: Array, is_valid: Callable[[Array], Array], expected: str
) -> None:
    """Apply the element-wise predicate `is_valid` to `values`, one block at a time."""
    flat = values.reshape(-1)
    for start in range(0, flat.size, _BLOCK_ELEMENTS):
        if not (mask := is_valid(flat[start : start + _BLOCK_ELEMENTS])).all():
            raise_at(
                name, values, _unravel_index(start + int(mask.argmin()), values.shape), expected
            )


def check_rows(name: str, rows: Array, is_valid: Callable[[Array], Array], expected: str) -> None:
    """Apply `is_valid` to blocks of `rows` [N,C]. It returns a mask per row or per element."""
    block_size = max(_BLOCK_ELEMENTS // max(rows.shape[1], 1), 1)
    for start in range(0, len(rows), block_size):
        if not (mask := is_valid(rows[start : start + block_size])).all():
            row, *column = _unravel_index(int(mask.argmin()), mask.shape)
            raise_at(name, rows, (start + row, *column), expected)


def _unravel_index(flat_index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat_index, shape)))


@Constraint
def require_finite(run: Run, name: str, values: Array) -> None:
    check_elements(name, values, np.isfinite, f"a finite {values.dtype} number")


@Constraint
def require_range(
    run: Run, name: str, values: Array, low: int, high: int, expected: str = ""
) -> None:
    """Require integers from `low` to `high`, both included."""
    flat = values.reshape(-1)
    for start in range(0, flat.size, _BLOCK_ELEMENTS):
        block = flat[start : start + _BLOCK_ELEMENTS]
        if int(np.maximum.reduce(block)) > high or int(np.minimum.reduce(block)) < low:
            offset = int(np.argmax((block < low) | (block > high)))
            expected = expected or f"a value from {low} to {high}"
            raise_at(name, values, _unravel_index(start + offset, values.shape), expected)


def require_index(run: Run, name: str, index: Array, size: int) -> None:
    """Require -1 or an index below `size`."""
    require_range(run, name, index, -1, size - 1, f"-1 or an index from 0 to below {size}")


def require_fits(run: Run, name: str, values: Array, dtype: Dtype) -> None:
    """Require integers that the signed integer `dtype` represents."""
    bits = 8 * dtype.itemsize
    limit = 1 << bits - 1
    require_range(run, name, values, -limit, limit - 1, f"a value that fits int{bits}")


@Primitive
def narrow_to_int32(run: Run, name: str, values: Array) -> Array:
    """Return int64 `values` as a new int32 array, which every one of them must fit. Host only."""
    out = run.empty(values.shape, INT32)
    require_fits(run, name, values, INT32)
    return copy_into(out, values)


@Constraint
def require_ascending(run: Run, name: str, values: Array) -> None:
    for start in range(0, len(values) - 1, _BLOCK_ELEMENTS):
        block = values[start : start + _BLOCK_ELEMENTS + 1]
        if (decreases := block[1:] < block[:-1]).any():
            previous = start + int(decreases.argmax())
            expected = f"at least {values[previous]}, since {name} must be sorted"
            raise_at(name, values, (previous + 1,), expected)


@Constraint
def require_exact_in_float64(run: Run, name: str, values: Array) -> None:
    """Require 64-bit integers that convert to float64 without rounding."""

    def is_exact(block: Array) -> Array:
        converted = block.astype(np.float64)
        # The largest integers round up to a value that the integer type cannot represent.
        in_range = converted < float(np.iinfo(block.dtype).max)
        return in_range & (np.where(in_range, converted, 0).astype(block.dtype) == block)

    expected = "an integer that float64 represents exactly, since it is computed in float64"
    check_elements(name, values, is_exact, expected)
