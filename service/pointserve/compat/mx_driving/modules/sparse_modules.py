"""`mx_driving.modules.sparse_modules`: the tensor and the containers, as in spconv 1.x."""

from pointserve.compat.spconv.modules import (
    SparseConvTensor,
    SparseModule,
    SparseSequential,
    is_spconv_module,
)
from pointserve.compat.spconv.pytorch.modules import RemoveGrid, ToDense

__all__ = [
    "RemoveGrid",
    "SparseConvTensor",
    "SparseModule",
    "SparseSequential",
    "ToDense",
    "is_spconv_module",
]
