"""The Numba kernels of the box operators."""

from pointserve.kernels.numba.boxes import circle_nms, constraints, nms, overlap, points

__all__ = ["circle_nms", "constraints", "nms", "overlap", "points"]
