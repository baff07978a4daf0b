"""The Triton kernels of the box operators."""

from pointserve.kernels.triton.boxes import constraints, nms, overlap, points

__all__ = ["constraints", "nms", "overlap", "points"]
