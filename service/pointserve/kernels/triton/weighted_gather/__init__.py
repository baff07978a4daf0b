"""Weighted sums of rows on a GPU: `terms` for listed rows, and `bilinear` for sampled ones."""

from pointserve.kernels.triton.weighted_gather import bilinear, terms

__all__ = ["bilinear", "terms"]
