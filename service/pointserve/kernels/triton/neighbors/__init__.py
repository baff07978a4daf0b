"""The Triton kernels of neighbor search and sampling."""

from pointserve.kernels.triton.neighbors import batches, knn, radius, sampling, voxel_query

__all__ = ["batches", "knn", "radius", "sampling", "voxel_query"]
