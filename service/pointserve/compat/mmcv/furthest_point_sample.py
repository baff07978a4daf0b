"""`mmcv.ops.furthest_point_sample`. The original allocates CUDA tensors."""

from torch import Tensor

from pointserve.compat.padded_batches import sample_furthest_points

__all__ = ["FurthestPointSampling", "furthest_point_sample"]

KNOWN_DIFFERENCES = {
    "furthest_point_sample, furthest_point_sample_with_dist": (
        "Of equally distant points, the lowest row is picked; in mmcv the choice depends on the "
        "CUDA block size. A point that is not finite is never picked."
    ),
}


def furthest_point_sample(points_xyz: Tensor, num_points: int) -> Tensor:
    """Return int32 indices [B, num_points] of `points_xyz` [B,N,3]."""
    return sample_furthest_points(points_xyz, num_points)


class FurthestPointSampling:
    apply = staticmethod(furthest_point_sample)
