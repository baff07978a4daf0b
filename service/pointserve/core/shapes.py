"""Shape patterns such as "N 3|4", and the other checks on shapes."""

import sys
from collections.abc import Container, Sequence

from pointserve.core.arrays import Array
from pointserve.core.errors import InputError

# A dimension's name -> its size, and the tensor that set it.
Sizes = dict[str, tuple[int, str]]


class Shape:
    """Dimensions, separated by spaces.

    Each is a size (`3`), a choice (`3|4`), a minimum (`7+`), or a name that denotes the same
    size throughout a call (`N`). The pattern `...` takes any shape.
    """

    def __init__(self, pattern: str) -> None:
        self.dims = None if pattern == "..." else pattern.split()
        # Each axis, with its name or else with the sizes that it accepts.
        self._axes = [(axis, *_parse_dimension(dim)) for axis, dim in enumerate(self.dims or ())]

    def __str__(self) -> str:
        return "[...]" if self.dims is None else f"[{', '.join(self.dims)}]"

    def check(self, name: str, shape: Sequence[int], sizes: Sizes) -> None:
        if self.dims is None:
            return
        if len(shape) != len(self.dims):
            raise self._build_error(name, shape)
        for axis, dim, valid_sizes in self._axes:
            size = shape[axis]
            if not dim:
                if size not in valid_sizes:
                    raise self._build_error(name, shape)
            elif dim not in sizes:
                sizes[dim] = size, name
            elif size != sizes[dim][0]:
                bound_size, source = sizes[dim]
                raise self._build_error(name, shape, f" with {dim} = {bound_size}, as in {source}")

    def _build_error(self, name: str, shape: Sequence[int], reason: str = "") -> InputError:
        detail = f"{name} has shape {list(shape)}; expected {self}{reason}"
        return InputError(detail, field=name, code="bad_shape")


def _parse_dimension(dim: str) -> tuple[str, Container[int]]:
    if not dim[0].isdigit():
        return dim, ()
    return "", range(int(dim[:-1]), sys.maxsize) if dim[-1] == "+" else {*map(int, dim.split("|"))}


def check_shape(name: str, array: Array, shape: tuple[int, ...], reason: str) -> None:
    if array.shape != shape:
        detail = f"{name} has shape {list(array.shape)}; expected {list(shape)}, {reason}"
        raise InputError(detail, field=name, code="bad_shape")


def resolve_axis(field: str, axis: int, name: str, array: Array) -> int:
    """Return the attribute `field` as a non-negative axis of `array`."""
    if not -array.ndim <= axis < array.ndim:
        detail = f"{field} is {axis}; expected an axis of {name}, which has {array.ndim} dimensions"
        raise InputError(detail, field=field, code="bad_attribute")
    return axis % array.ndim
