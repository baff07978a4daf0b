"""`mmcv.ops.sparse_pool`. Unlike in spconv 2, `stride` defaults to 1."""

from pointserve.compat.spconv.pytorch import pool
from pointserve.compat.spconv.pytorch.core import PerAxis

__all__ = ["SparseMaxPool", "SparseMaxPool2d", "SparseMaxPool3d"]


class SparseMaxPool(pool.SparseMaxPool):
    shares_indice_dict = True

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        subm: bool = False,
    ) -> None:
        super().__init__(ndim, kernel_size, stride, padding, dilation, subm=subm)


class _FixedRankPool(SparseMaxPool):
    """Subclasses set `ndim`."""

    def __init__(
        self, kernel_size: PerAxis, stride: PerAxis = 1, padding: PerAxis = 0, dilation: PerAxis = 1
    ) -> None:
        super().__init__(self.ndim, kernel_size, stride, padding, dilation)


class SparseMaxPool2d(_FixedRankPool):
    ndim = 2


class SparseMaxPool3d(_FixedRankPool):
    ndim = 3
