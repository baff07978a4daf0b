"""Grouping in Numba."""

from pointserve.kernels.numba.grouping import argmax, gather, members, reduce, segments, unique

__all__ = ["argmax", "gather", "members", "reduce", "segments", "unique"]
