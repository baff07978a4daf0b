"""Neighbor search and sampling in Numba."""

from pointserve.kernels.numba.neighbors import (
    constraints,
    knn,
    knn_grad,
    radius,
    sampling,
    voxel_query,
)

__all__ = ["constraints", "knn", "knn_grad", "radius", "sampling", "voxel_query"]
