"""`mmcv.ops.sparse_structure`, which is a copy of spconv 1.x."""

from pointserve.compat.spconv.modules import SparseConvTensor

__all__ = ["SparseConvTensor"]
