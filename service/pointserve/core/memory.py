"""The memory budget of one request."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from pointserve.core.device import ShapeLike
from pointserve.core.errors import LimitError

MIB = 1 << 20


class MemoryBudget:
    """Counts the bytes of every array that an operator allocates until it returns."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    @property
    def available(self) -> int:
        return self.limit - self.used

    def set_used(self, size: int) -> None:
        """Set the bytes in use. In a budget that requests share, an increase can block."""
        self.used = size

    def check_available(self, size: int, description: str) -> None:
        """Raise LimitError if `size` more bytes would exceed the limit."""
        if self.used + size > self.limit:
            self._raise_limit_error(size, description)

    def check_allocation(self, shape: ShapeLike, dtype: DTypeLike, copies: int = 1) -> int:
        """Raise LimitError if these arrays would exceed the limit, and else return their bytes."""
        dims: Any = shape if type(shape) is tuple or type(shape) is list else (shape,)
        size = np.dtype(dtype).itemsize * copies
        # An empty axis counts as 1, since loops over the other axes still take time.
        for dim in dims:
            size *= int(dim) or 1
        if self.used + size > self.limit:
            remark = "" if all(dims) else ", where an empty axis counts as 1,"
            self._raise_limit_error(size, f"an array of shape {list(map(int, dims))}{remark}")
        return size

    def _raise_limit_error(self, size: int, description: str) -> NoReturn:
        raise LimitError(
            f"{description} would bring this call to {(self.used + size) / MIB:,.0f} MiB of "
            f"memory; the limit is {self.limit / MIB:,.0f} MiB",
            code="memory_limit",
        )
