"""The array type, and the conversion of a caller's values to host arrays."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pointserve.core.errors import InputError

if TYPE_CHECKING:
    from pointserve.core.device import Device

# On the host, an ndarray. In a plan it can also be a `DeviceArray`, so a plan uses only the members
# that the two have in common.
Array = NDArray[Any]

INT32_MAX = 2**31 - 1
MAX_DIMS = 16
# Up to this size, NumPy's overhead per row exceeds the time to copy the row.
SHORT_ROW_BYTES = 64


class DeviceArray(ABC):
    """An array in a device's memory. It has ndarray's metadata and views, and no element access."""

    device: Device
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abstractmethod
    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """Return a view with this shape. Raises ValueError if the sizes differ."""

    @abstractmethod
    def transpose(self, axes: Sequence[int]) -> Self:
        """Return a view with the axes permuted."""

    @abstractmethod
    def __getitem__(self, key: Any) -> Self:
        """Return a view. `key` holds integers, slices with positive steps, None and Ellipsis."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def _refuse_host_read(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"an array on {self.device.name} cannot be read on the host")

    __array__ = __bool__ = __int__ = __index__ = __float__ = __iter__ = _refuse_host_read
    __eq__ = __ne__ = _refuse_host_read
    __hash__ = object.__hash__


def as_array(name: str, value: object) -> Array:
    """Convert `value` as `np.asarray` does, and refuse anything but plain numbers."""
    array: Any = value
    if type(value) is not np.ndarray and not isinstance(value, DeviceArray):
        array = _convert_to_ndarray(name, value)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        detail = f"{name} has dtype {array.dtype}; expected numbers of at most 64 bits"
        raise InputError(detail, field=name, code="bad_dtype")
    shape = array.shape
    if shape and (len(shape) > MAX_DIMS or max(shape) > INT32_MAX):
        detail = (
            f"{name} has shape {list(shape)}; "
            f"expected at most {MAX_DIMS} dimensions, each below 2^31"
        )
        raise InputError(detail, field=name, code="bad_shape")
    return array


def _convert_to_ndarray(name: str, value: object) -> Array:
    # NumPy imports `numpy.ma` lazily, and no masked array exists before it does.
    if "numpy.ma" in sys.modules and _has_masked_elements(value, MAX_DIMS):
        detail = f"{name} has masked elements; fill them with filled(), or remove their rows"
        raise InputError(detail, field=name, code="bad_dtype")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array: {error}", field=name, code="bad_dtype") from None
    if isinstance(value, list | tuple) and array.dtype == np.float64:
        _check_list_conversion(name, value, array)
    return array


def _has_masked_elements(value: object, max_depth: int) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, np.ma.MaskedArray) and bool(np.ma.is_masked(value))
    is_nested = max_depth > 0 and not set(map(type, value)) <= {int, float}
    return is_nested and any(_has_masked_elements(item, max_depth - 1) for item in value)


def _check_list_conversion(name: str, values: Sequence[object], array: Array) -> None:
    """Refuse a list whose integers NumPy rounded to float64, as it does beside a float."""
    if (is_large := np.abs(array) >= 2**53).any():
        for value in np.asarray(values, object)[is_large]:
            if isinstance(value, int | np.integer) and int(value) != int(float(value)):
                detail = f"{name} converts to float64, which cannot represent its integer {value}"
                raise InputError(detail, field=name)


def copy_into(out: Array, array: Array) -> Array:
    """Assign `out[...] = array`, for equal shapes.

    A short row is copied as one element, which avoids NumPy's overhead per row on a view such as
    `points[:, :3]`.
    """
    row_bytes = out.shape[-1] * out.itemsize if out.ndim > 1 and out.dtype == array.dtype else 0
    if 0 < row_bytes <= SHORT_ROW_BYTES and out.strides[-1] == array.strides[-1] == out.itemsize:
        out.view(f"V{row_bytes}")[...] = array.view(f"V{row_bytes}")
    else:
        out[...] = array
    return out


def make_contiguous(array: Array, dtype: DTypeLike) -> Array:
    """Return `array` as `dtype` in C order, copying only if necessary."""
    if array.flags.c_contiguous:
        return np.asarray(array, dtype)
    return copy_into(np.empty(array.shape, dtype), array)


def to_kernel_array(array: Array, dtype: DTypeLike) -> Array:
    """Return `array` contiguous, aligned and writable: the type that Numba's kernels take."""
    if array.flags.carray:
        return np.asarray(array, dtype)
    array = make_contiguous(array, dtype)
    flags = array.flags
    if not flags.aligned:
        return array.copy()
    return array if flags.writeable else np.asarray(_WritableAlias(array))


class _WritableAlias:
    """Clears the read-only flag, for which Numba would compile every kernel a second time.

    No kernel writes to an input.
    """

    def __init__(self, owner: Array) -> None:
        self.owner = owner
        self.__array_interface__ = {**owner.__array_interface__, "data": (owner.ctypes.data, False)}
