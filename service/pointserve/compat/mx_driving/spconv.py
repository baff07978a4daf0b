"""`mx_driving.spconv`: an older import path for some of the top-level names."""

from pointserve.compat.mx_driving import (  # noqa: F401
    SparseConv3d,
    SparseConvolution,
    SparseConvTensor,
    SparseInverseConv3d,
    SparseModule,
    SparseSequential,
    SubMConv3d,
)
