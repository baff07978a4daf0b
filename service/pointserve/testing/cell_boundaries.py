"""The grid cells that rounding can assign a point to."""

from itertools import product
from typing import NamedTuple, Self

import numpy as np

from pointserve.core.arrays import Array


class CellRanges(NamedTuple):
    """The lowest and highest possible cell per point and axis. -1 and `grid_shape` are outside."""

    low: Array
    high: Array
    grid_shape: Array

    @classmethod
    def from_positions(cls, positions: Array, error: Array, grid_shape: Array) -> Self:
        """Build the ranges from `positions` [N,3] and their maximum `error`, both in cell units."""
        low, high = (
            np.clip(np.nan_to_num(np.floor(bound), nan=-1), -1, grid_shape).astype(int)
            for bound in (positions - error, positions + error)
        )
        return cls(low, high, grid_shape)

    @property
    def may_be_inside(self) -> Array:
        return np.all((self.high >= 0) & (self.low < self.grid_shape), axis=1)

    @property
    def may_be_outside(self) -> Array:
        return np.any((self.low < 0) | (self.high >= self.grid_shape), axis=1)

    @property
    def is_on_boundary(self) -> Array:
        return self.may_be_inside & (self.low != self.high).any(axis=1)

    def contains(self, cells: Array) -> Array:
        """Return whether each point can be assigned to its row of `cells`."""
        return np.all((self.low <= cells) & (cells <= self.high), axis=1) & self._is_in_grid(cells)

    def find_boundary_cells(self) -> tuple[Array, Array]:
        """Return the point index and the cell of each pair of a boundary point and its cell."""
        rows = np.flatnonzero(self.is_on_boundary)
        corners = [
            np.column_stack([rows, np.where(is_upper, self.high[rows], self.low[rows])])
            for is_upper in product((False, True), repeat=3)
        ]
        pairs = np.unique(np.concatenate(corners), axis=0)
        pairs = pairs[self._is_in_grid(pairs[:, 1:])]
        return pairs[:, 0], pairs[:, 1:]

    def _is_in_grid(self, cells: Array) -> Array:
        return np.all((cells >= 0) & (cells < self.grid_shape), axis=1)
