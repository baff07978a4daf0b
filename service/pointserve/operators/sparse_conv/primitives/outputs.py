"""Finding the output sites that the input sites reach."""

from typing import NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.operators.grouping.primitives.keys import pack_columns
from pointserve.operators.sparse_conv.geometry import Geometry, pad_to_3d
from pointserve.operators.sparse_conv.primitives.sorting import (
    SortedSites,
    to_columns,
    wrap_sorted_sites,
)


class Pairs(NamedTuple):
    """The connected (input row, output) pairs, by ascending input row and then by output.

    Pair i has the output `output_index[i]`. `sources[i]` is its input row, or its slot.
    """

    output_index: Array
    sources: Array


def compute_tap_offsets(geometry: Geometry, axis: int) -> Array:
    """Return d * dilation - padding for each tap d along `axis`."""
    return np.arange(geometry.kernel[axis]) * geometry.dilation[axis] - geometry.padding[axis]


@Primitive
def compute_output_coordinates(
    run: Run, columns: Array, geometry: Geometry, out_shape: tuple[int, ...], transposed: bool
) -> tuple[Array, SortedSites]:
    """Return the indices of the outputs that the sites in `columns` reach, in ascending order.

    With `transposed`, site c reaches the outputs c * stride + d * dilation - padding.
    """
    for axis, size in enumerate(pad_to_3d(out_shape)):
        with run.one_tile("emit", columns.shape[1]):
            columns, _, _ = _apply_taps(run, columns, geometry, axis, size, transposed)
            columns = columns[:, np.unique(pack_columns(columns)[0], return_index=True)[1]]
    return wrap_sorted_sites(run, np.ascontiguousarray(columns.T), len(out_shape))


@Primitive
def list_pairs(
    run: Run, indices: Array, geometry: Geometry, out_shape: tuple[int, ...], as_slots: bool
) -> tuple[Array, SortedSites, Pairs]:
    """Return the outputs as `compute_output_coordinates` does, and the pairs that lead to them.

    `indices` may repeat. With `as_slots`, a pair's source is its input row * K + its tap.
    """
    run.reserve((len(indices), 4), np.int32, copies=3)
    columns, sources = to_columns(indices), np.arange(len(indices))
    for axis, size in enumerate(pad_to_3d(out_shape)):
        with run.one_tile("emit", len(sources)):
            columns, site, tap = _apply_taps(run, columns, geometry, axis, size, False)
            sources = sources[site] * geometry.kernel[axis] + tap if as_slots else sources[site]
    run.reserve(len(sources), np.int64, copies=8)
    _, first, index = np.unique(pack_columns(columns)[0], return_index=True, return_inverse=True)
    outputs = wrap_sorted_sites(run, np.ascontiguousarray(columns[:, first].T), len(out_shape))
    return *outputs, Pairs(index.astype(np.int32), sources.astype(np.int32))


def _apply_taps(
    run: Run, columns: Array, geometry: Geometry, axis: int, size: int, transposed: bool
) -> tuple[Array, Array, Array]:
    """Move each site to its outputs along `axis`. Return them, with the site and tap of each."""
    run.reserve((columns.shape[1], geometry.kernel[axis]), np.int64, copies=10)
    coordinates, stride = columns[axis + 1, :, None].astype(np.int64), geometry.stride[axis]
    offsets = compute_tap_offsets(geometry, axis)[::-1]  # Reversed, so that the outputs ascend.
    if transposed:
        outputs, remainder = coordinates * stride + offsets, np.zeros(1)
    else:
        outputs, remainder = np.divmod(coordinates - offsets, stride)
    site, reversed_tap = np.nonzero((remainder == 0) & (outputs >= 0) & (outputs < size))
    columns = columns[:, site]
    columns[axis + 1] = outputs[site, reversed_tap]
    return columns, site, len(offsets) - 1 - reversed_tap
