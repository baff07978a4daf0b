"""The declared dtype and shape of a tensor that is supplied at each run."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from pointserve.core.arrays import Array, as_array
from pointserve.core.dtypes import Dtype
from pointserve.core.errors import InputError, check_known, quote_value


class TensorType(NamedTuple):
    """A size of -1 in `shape` matches any size."""

    dtype: Dtype
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, name: str, dtype: DTypeLike, shape: Sequence[int]) -> Self:
        try:
            parsed_dtype = as_array(name, np.empty(0, dtype)).dtype
        except TypeError:
            detail = f"the dtype of {name} is {quote_value(dtype)}; expected one such as 'float32'"
            raise InputError(detail, field=name, code="bad_dtype") from None
        if not isinstance(shape, Sequence) or not all(
            isinstance(size, Integral) and size >= -1 for size in shape
        ):
            detail = f"the shape of {name} is {quote_value(shape)}; expected sizes, or -1 for any"
            raise InputError(detail, field=name, code="bad_shape")
        return cls(parsed_dtype, tuple(map(int, shape)))

    def bind(self, name: str, value: object) -> Array:
        """Return `value` as an array of this type. Only a Python number may be rounded."""
        array = as_array(name, value)
        if array.ndim != len(self.shape) or any(
            expected not in (-1, size)
            for expected, size in zip(self.shape, array.shape, strict=True)
        ):
            detail = f"{name} has shape {list(array.shape)}; expected {list(self.shape)}"
            raise InputError(detail, field=name, code="bad_shape")
        if array.dtype == self.dtype:
            return array
        with np.errstate(all="ignore"):
            converted = array.astype(self.dtype)
            is_literal = isinstance(value, list | tuple | int | float)
            if is_literal and (self.dtype.kind == "f" or np.array_equal(converted, array)):
                return converted
        if array.dtype.kind == self.dtype.kind and np.can_cast(array.dtype, self.dtype):
            return converted
        detail = f"{name} has dtype {array.dtype}; expected {self.dtype}"
        raise InputError(detail, field=name, code="bad_dtype")


def bind_declared_inputs(
    types: Mapping[str, TensorType], values: Mapping[str, object]
) -> dict[str, Array]:
    """Check that `values` has exactly the declared inputs, and convert each one."""
    for name in values:
        check_known("input", name, types)
    for name in types:
        if name not in values:
            raise InputError(f"the input {name} is missing", field=name, code="missing")
    return {name: tensor_type.bind(name, values[name]) for name, tensor_type in types.items()}
