"""`mmcv.ops.knn`. The original selects a CUDA device."""

from torch import Tensor

from pointserve.compat.padded_batches import find_nearest_neighbors

__all__ = ["KNN", "knn"]

KNOWN_DIFFERENCES = {
    "knn": "Equally distant points are in ascending order, and `k` may be 100 or more.",
}


def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """Return int32 indices [B,k,M]. The points are [B,3,N] if `transposed`, and else [B,N,3]."""
    points, queries = xyz.detach(), (xyz if center_xyz is None else center_xyz).detach()
    if transposed:
        points, queries = points.mT, queries.mT
    _, indices = find_nearest_neighbors(points, queries, k)
    return indices.mT.contiguous()


class KNN:
    apply = staticmethod(knn)
