"""Index tensors that carry data structures derived from them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from pointserve.core.arrays import Array

if TYPE_CHECKING:
    from pointserve.core.run import Run


class PreparedIndex:
    """An index tensor with derived data, such as its sort order, that later calls reuse.

    It is accepted wherever its array is. An input annotated with a subclass is converted to it.
    """

    def __init__(self, run: Run, array: Array, name: str) -> None:
        self.array = array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.array)

    @property
    def nbytes(self) -> int:
        """The size of the derived data."""
        return 0

    @property
    def dependencies(self) -> list[PreparedIndex]:
        """The other prepared indices that this one keeps alive."""
        return []


def get_array(value: Array | PreparedIndex) -> Array:
    return value.array if isinstance(value, PreparedIndex) else value
