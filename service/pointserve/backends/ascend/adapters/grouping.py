"""Conversion from the group layout of the SDK's `unique_voxel`."""

import numpy as np

from pointserve.core.arrays import Array


def compute_group_indices(starts: Array, order: Array) -> Array:
    """Return each row's group index, or -1.

    `order` lists the ungrouped rows, and then each group's rows in any order. `starts` has each
    group's offset in `order`, without a final offset.
    """
    group_indices = np.empty(len(order), np.int32)
    sizes = np.diff(starts, prepend=0, append=len(order))
    group_indices[order] = np.repeat(np.arange(-1, len(starts), dtype=np.int32), sizes)
    return group_indices
