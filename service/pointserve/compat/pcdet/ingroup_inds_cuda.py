"""The rank of each element within its group, for DSVT."""

from torch import Tensor

import pointserve.torch as pt

__all__ = ["forward"]

KNOWN_DIFFERENCES = {
    "ingroup_inds_cuda.forward": "Ranks follow the row order. The original's order is arbitrary."
}


def forward(group_indices: Tensor, ranks: Tensor, /) -> None:
    """Fill `ranks` [N] with the number of earlier rows that have the same group index."""
    ranks.copy_(pt.unique_voxel(group_indices[:, None], outputs=["rank"]).rank)
