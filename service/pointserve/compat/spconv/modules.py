"""`spconv.modules`: the tensor and the container of spconv 1.x, whose features are writable."""

from torch import Tensor

from pointserve.compat.spconv.pytorch import core, modules
from pointserve.compat.spconv.pytorch.modules import SparseModule, is_spconv_module

__all__ = ["SparseConvTensor", "SparseModule", "SparseSequential", "is_spconv_module"]


class SparseConvTensor(core.SparseConvTensor):
    def _set_features(self, features: Tensor) -> None:
        self._features = features

    @property
    def sparity(self) -> float:
        """The fraction of the grid's cells that have a site. The spelling is spconv's."""
        return len(self.indices) / self.spatial_size / self.batch_size


class SparseSequential(modules.SparseSequential):
    """An ordinary module replaces the features of its input tensor in place."""

    def _update_features(self, x: core.SparseConvTensor, features: Tensor) -> core.SparseConvTensor:
        x._features = features
        return x
