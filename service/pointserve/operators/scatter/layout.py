"""How an index tensor is broadcast against the tensor that it scatters."""

import math
from collections.abc import Sequence

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.errors import InputError, LimitError
from pointserve.core.run import Run
from pointserve.core.shapes import resolve_axis
from pointserve.operators.glue.primitives import copy_array
from pointserve.operators.grouping.primitives import compute_group_sizes
from pointserve.operators.scatter.primitives import get_group_index


def with_size[T](shape: Sequence[T], dim: int, size: T) -> tuple[T, ...]:
    """Return `shape` with `size` at `dim`, which may be negative."""
    return (*shape[:dim], size, *shape[dim:][1:])


class IndexLayout:
    """Views a tensor as [outer, length, inner, channels], and its index as the first three axes.

    `length` is the scattered axis, `inner` the later axes along which the index varies, and
    `channels` the remaining ones. An index that is the same for all of `outer` is not expanded.
    """

    def __init__(
        self,
        name: str,
        tensor: Array,
        index: Array,
        dim: int,
        length: int | None = None,
        index_name: str = "index",
    ) -> None:
        """`length` replaces the size at `dim` if `tensor` has the shape of a scatter's result."""
        self.dim = dim = resolve_axis("dim", dim, name, tensor)
        shape = tensor.shape if length is None else with_size(tensor.shape, dim, length)
        self.shape, self.index_shape = shape, index.shape
        aligned = (1,) * dim + index.shape if index.ndim == 1 else index.shape
        leading_shape = shape[: len(aligned)]
        if not dim < len(aligned) <= len(shape) or not (
            aligned == leading_shape or _can_broadcast(aligned, leading_shape, dim)
        ):
            raise InputError(
                f"{index_name} has shape {list(index.shape)}; expected [{shape[dim]}], or the "
                f"first {dim + 1} or more dimensions of {list(shape)}, to match {name} at dim "
                f"{dim}; any other dimension may be 1",
                field=index_name,
                code="bad_shape",
            )
        while len(aligned) > dim + 1 and aligned[-1] == 1:
            aligned = aligned[:-1]
        # The index's shape, with one axis per axis of the tensor, up to the channels.
        self._aligned_shape = aligned
        self.outer_size = math.prod(shape[:dim])
        self.inner_size = math.prod(shape[dim + 1 : len(aligned)])
        self.channel_count = math.prod(shape[len(aligned) :])
        # Whether the index is repeated along an axis other than the channels.
        self.is_broadcast = aligned != shape[: len(aligned)]

    def with_size(self, size: int) -> tuple[int, ...]:
        return with_size(self.shape, self.dim, size)

    def get_count_shape(self, group_count: int) -> tuple[int, ...]:
        return with_size(self.index_shape, min(self.dim, len(self.index_shape) - 1), group_count)

    def split_axes(self, tensor: Array) -> Array:
        """Return `tensor`, of any size at `dim`, as [outer, size, inner, channels]."""
        size = tensor.shape[self.dim]
        return tensor.reshape(self.outer_size, size, self.inner_size, self.channel_count)

    def expand_index(self, run: Run, index: Array) -> Array:
        """Return the index, or a count, as [outer or 1, size, inner]."""
        dim, size = self.dim, index.shape[min(self.dim, index.ndim - 1)]
        if not self.is_broadcast:
            return index.reshape(self.outer_size, size, self.inner_size)
        aligned = with_size(self._aligned_shape, dim, size)
        outer_shape = aligned[:dim] if math.prod(aligned[:dim]) == 1 else self.shape[:dim]
        expanded = (*outer_shape, size, *self.shape[dim + 1 : len(aligned)])
        if aligned != expanded:
            index = copy_array(run, index.reshape(aligned), index.dtype, expanded)
        return index.reshape(math.prod(outer_shape), size, self.inner_size)

    def flatten_groups(self, run: Run, index: Array, group_count: int) -> tuple[Array, int]:
        """Return the group index and the group count of the tensor as a list of rows."""
        self.check_row_count(group_count)
        index = self.expand_index(run, index)
        group_index = get_group_index(run, index, self.outer_size, group_count)
        return group_index, self.outer_size * group_count * self.inner_size

    def count_entries(self, run: Run, index: Array, group_count: int) -> Array:
        """Return the flat group sizes of `index` before it is broadcast."""
        outer_size = math.prod(self._aligned_shape[: self.dim])
        inner_size = math.prod(self._aligned_shape[self.dim + 1 :])
        _check_row_count(outer_size * group_count * inner_size)
        index = index.reshape(outer_size, self.shape[self.dim], inner_size)
        group_index = get_group_index(run, index, outer_size, group_count)
        return compute_group_sizes(run, group_index, outer_size * group_count * inner_size)

    def check_row_count(self, group_count: int) -> None:
        _check_row_count(self.outer_size * max(self.shape[self.dim], group_count) * self.inner_size)


def _can_broadcast(index_shape: Sequence[int], shape: Sequence[int], dim: int) -> bool:
    sizes = zip(index_shape, shape, strict=True)
    return index_shape[dim] == shape[dim] and all(size in (1, full) for size, full in sizes)


def _check_row_count(row_count: int) -> None:
    if row_count > INT32_MAX:
        raise LimitError(f"the call would index {row_count:,} rows; the limit is {INT32_MAX:,}")
