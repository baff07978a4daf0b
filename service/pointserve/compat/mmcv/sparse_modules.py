"""`mmcv.ops.sparse_modules`, which is a copy of spconv 1.x."""

from pointserve.compat.spconv.modules import SparseModule, SparseSequential
from pointserve.compat.spconv.pytorch.modules import RemoveGrid, ToDense

__all__ = ["RemoveGrid", "SparseModule", "SparseSequential", "ToDense"]
