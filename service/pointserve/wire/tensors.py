"""Validation of a tensor's dtype, shape and data, for every format."""

import math
from typing import Any

import numpy as np

from pointserve.core.arrays import INT32_MAX, MAX_DIMS, Array
from pointserve.core.errors import DecodeError, quote_value

_INTEGER_NAMES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in ("float16", "float32", "float64", *_INTEGER_NAMES, "bool")
}
# NumPy recomputes `dtype.name` on each access, which takes microseconds.
_NAMES = {(dtype.kind, dtype.itemsize): name for name, dtype in DTYPES.items()}


def get_dtype_name(array: Array) -> str:
    return _NAMES[array.dtype.kind, array.itemsize]


def parse_dtype(name: str, value: object, known: dict[str, Any] = DTYPES) -> np.dtype[Any]:
    if not isinstance(value, str) or value not in known:
        detail = f"{name} has dtype {quote_value(value)}; expected one of {', '.join(known)}"
        raise DecodeError(detail, field=name)
    return known[value]


def parse_shape(name: str, value: object) -> tuple[int, ...]:
    if (
        not isinstance(value, list)
        or len(value) > MAX_DIMS
        or not all(type(dim) is int and 0 <= dim <= INT32_MAX for dim in value)
        or math.prod(dim or 1 for dim in value) >> 56
    ):
        detail = (
            f"{name} has shape {quote_value(value)}; expected a list of at most {MAX_DIMS} sizes, "
            "each from 0 to 2^31 - 1, whose product is below 2^56"
        )
        raise DecodeError(detail, field=name)
    return tuple(value)


def view_bytes(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], data: Any) -> Array:
    """Return `data` as an array, without a copy."""
    expected_size = math.prod(shape) * dtype.itemsize
    if len(data) != expected_size:
        detail = (
            f"{name} has {len(data)} bytes of data; "
            f"{dtype.name} {list(shape)} needs {expected_size}"
        )
        raise DecodeError(detail, field=name)
    return np.frombuffer(data, dtype).reshape(shape)
