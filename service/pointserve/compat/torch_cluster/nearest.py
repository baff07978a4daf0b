"""`torch_cluster.nearest`."""

import torch
from torch import Tensor

from pointserve.compat.torch_cluster.knn import knn

__all__ = ["nearest"]


def nearest(
    x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """Return, for each point of `x`, the index of the nearest point of `y` in the same sample."""
    if batch_x is None and batch_y is not None:
        batch_x = torch.zeros(len(x), dtype=torch.long, device=x.device)
    if batch_y is None and batch_x is not None:
        batch_y = torch.zeros(len(y), dtype=torch.long, device=y.device)
    indices = knn(y, x, 1, batch_y, batch_x)[1]
    if len(indices) != len(x):
        raise ValueError(
            f"{len(x) - len(indices)} points of x have no nearest point; expected finite "
            "coordinates, and each id of batch_x to occur in batch_y"
        )
    return indices
