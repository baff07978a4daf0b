"""Weighted gathers in Numba."""

from pointserve.kernels.numba.weighted_gather import bilinear, terms

__all__ = ["bilinear", "terms"]
