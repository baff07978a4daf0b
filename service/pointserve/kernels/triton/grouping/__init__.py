"""Grouping on a GPU: a stable sort into segments, and reductions in a fixed order."""

from pointserve.kernels.triton.grouping import gather, overflow, reduction, segments, unique

__all__ = ["gather", "overflow", "reduction", "segments", "unique"]
