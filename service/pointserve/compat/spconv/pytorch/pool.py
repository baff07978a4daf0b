"""`spconv.pytorch.pool`: the pooling layers."""

import math
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.placeholders import create_placeholder
from pointserve.compat.spconv.core import ConvAlgo
from pointserve.compat.spconv.pytorch.core import PerAxis, SparseConvTensor
from pointserve.compat.spconv.pytorch.modules import SparseModule
from pointserve.compat.spconv.pytorch.ops import get_conv_output_size
from pointserve.compat.spconv.pytorch.window_layer import WindowLayer

__all__ = [
    "SparseAvgPool",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
]

KNOWN_DIFFERENCES = {
    "SparseGlobalAvgPool": "It returns [B, C]. spconv 2.3.8 returns only the first channel.",
}


class _MaxPoolFunction(torch.autograd.Function):
    """Max pooling in which every tied row gets the gradient, not only the lowest one."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, sites: Tensor, attributes: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        result = pt.sparse_pool3d(features, sites, mode="max", **attributes)
        maxima = result.features.relu_()  # spconv starts each maximum at 0.
        # A private copy, since models modify `indices` in place.
        ctx.save_for_backward(features, maxima, sites.clone())
        ctx.attributes = attributes
        return maxima, result.indices

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        features, maxima, sites = ctx.saved_tensors
        rulebook = pt.sparse_conv3d_rulebook(sites, **ctx.attributes)
        offsets, slots = rulebook.unique_indices_offset, rulebook.sorted_idx_to_former_indices
        rows = slots[offsets[0] :] // math.prod(ctx.attributes["kernel_size"])
        windows = torch.repeat_interleave(offsets.diff())
        gradients = grad_outputs[0][windows].where(features[rows] == maxima[windows], 0)
        return pt.scatter_add(gradients, rows, dim_size=len(features)).out, None, None


class _Pool(WindowLayer):
    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis | None = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        if subm:
            raise NotImplementedError("subm is True; submanifold pooling is not implemented")
        window = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(ndim, *window, subm, indice_key, algo, record_voxel_count, name)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        attributes = self._get_window_attributes(input) | {"kernel_size": tuple(self.kernel_size)}
        features, sites = self._pool(input.features, self._prepare_sites(input), attributes)
        window = self.kernel_size, self.stride, self.padding, self.dilation
        shape = get_conv_output_size(attributes["spatial_shape"], *window)
        return self._build_output(input, features, sites, shape)

    def _pool(self, features: Tensor, sites: Tensor, attributes: dict[str, Any]) -> Any:
        """Return the output features and sites."""
        raise NotImplementedError


class SparseMaxPool(_Pool):
    def _pool(self, features: Tensor, sites: Tensor, attributes: dict[str, Any]) -> Any:
        return _MaxPoolFunction.apply(features, sites, attributes)


class SparseAvgPool(_Pool):
    """Divides by the number of rows in a window, not by its volume."""

    def _pool(self, features: Tensor, sites: Tensor, attributes: dict[str, Any]) -> Any:
        result = pt.sparse_pool3d(features, sites, mode="avg", **attributes)
        return result.features, result.indices


class _FixedRankPool(_Pool):
    """The constructor without `ndim`, which subclasses set. `stride` defaults to `kernel_size`."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(self.ndim, *window, indice_key, False, algo, record_voxel_count, name)


class _GlobalPool(SparseModule):
    """Reduces the rows of each sample, and returns [batch_size, C]."""

    reduction: ClassVar[Literal["scatter_max", "scatter_mean"]]

    def forward(self, input: SparseConvTensor) -> Tensor:
        scatter = getattr(pt, self.reduction)
        return scatter(input.features, input.indices[:, 0], dim_size=input.batch_size).out


class SparseGlobalMaxPool(_GlobalPool):
    reduction = "scatter_max"


class SparseGlobalAvgPool(_GlobalPool):
    reduction = "scatter_mean"


class SparseMaxPool2d(_FixedRankPool, SparseMaxPool):
    ndim = 2


class SparseMaxPool3d(_FixedRankPool, SparseMaxPool):
    ndim = 3


class SparseAvgPool2d(_FixedRankPool, SparseAvgPool):
    ndim = 2


class SparseAvgPool3d(_FixedRankPool, SparseAvgPool):
    ndim = 3


SparseAvgPool1d = create_placeholder("spconv.pytorch.SparseAvgPool1d")
SparseMaxPool1d = create_placeholder("spconv.pytorch.SparseMaxPool1d")
SparseMaxPool4d = create_placeholder("spconv.pytorch.SparseMaxPool4d")
