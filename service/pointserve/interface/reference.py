"""A reference to a tensor that a pipeline computes when it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partialmethod
from types import EllipsisType
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike


@dataclass(frozen=True, eq=False)
class Reference:
    """A step's output or a declared input. Array expressions on it add glue steps."""

    pipeline: Any = field(repr=False)
    name: str

    __array_ufunc__ = None  # Makes `array + reference` call `__radd__`.

    def _refuse_value_access(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{self.name} has no value or shape until its pipeline runs")

    __array__ = __bool__ = __iter__ = __len__ = _refuse_value_access

    def _apply(self, operator: str, other: object) -> "Reference":
        return getattr(self.pipeline, operator)(self, other).out

    def _apply_reflected(self, operator: str, other: object) -> "Reference":
        return getattr(self.pipeline, operator)(other, self).out

    __add__ = partialmethod(_apply, "add")
    __radd__ = partialmethod(_apply_reflected, "add")
    __sub__ = partialmethod(_apply, "subtract")
    __rsub__ = partialmethod(_apply_reflected, "subtract")
    __mul__ = partialmethod(_apply, "multiply")
    __rmul__ = partialmethod(_apply_reflected, "multiply")
    __truediv__ = partialmethod(_apply, "divide")
    __rtruediv__ = partialmethod(_apply_reflected, "divide")

    def _reduce(
        self, op: str, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
    ) -> "Reference":
        return self.pipeline.reduce(self, op=op, axis=axis, keepdims=keepdims).out

    max = partialmethod(_reduce, "max")
    sum = partialmethod(_reduce, "sum")
    mean = partialmethod(_reduce, "mean")

    def reshape(self, *shape: int | Sequence[int]) -> "Reference":
        sizes = shape[0] if shape and isinstance(shape[0], Sequence) else shape
        return self.pipeline.reshape(self, shape=sizes).out

    def astype(self, dtype: DTypeLike) -> "Reference":
        return self.pipeline.cast(self, dtype=np.dtype(dtype)).out

    def __getitem__(
        self, key: slice | EllipsisType | tuple[slice | EllipsisType, ...]
    ) -> "Reference":
        parts, sliced, first_axis = key if isinstance(key, tuple) else (key,), self, 0
        for position, part in enumerate(parts):
            if part is ... and not first_axis:
                first_axis = -len(parts)  # The axes after it count from the end.
            elif not isinstance(part, slice):
                raise TypeError(
                    f"{self.name} takes only slices and one ... as an index. Write i:i+1 for a "
                    "single position, reshape() to add or drop an axis, and gather() to pick rows"
                )
            elif part != slice(None):
                step = 1 if part.step is None else part.step
                bounds = {"start": part.start, "stop": part.stop, "step": step}
                sliced = self.pipeline.slice(sliced, axis=first_axis + position, **bounds).out
        return sliced
