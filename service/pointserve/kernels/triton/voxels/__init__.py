"""Voxelization on a GPU."""

from pointserve.kernels.triton.voxels import cells, numbering, packing

__all__ = ["cells", "numbering", "packing"]
