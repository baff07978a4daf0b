"""`mx_driving.modules.sparse_conv`: convolution layers whose weights are [*kernel, Cin, Cout]."""

import math

from torch import Tensor, nn

from pointserve.compat.spconv.modules import SparseConvTensor, SparseModule, SparseSequential
from pointserve.compat.spconv.pytorch import conv, core
from pointserve.compat.spconv.pytorch.core import PerAxis

__all__ = [
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvolution",
    "SparseInverseConv3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv3d",
]

KNOWN_DIFFERENCES = {
    "The sparse layers": (
        "`dilation` above 1 and `transposed`, which the NPU's kernels ignore, raise "
        "`NotImplementedError`. Submanifold layers that share an `indice_key` must have the same "
        "kernel size. `SparseSequential` has no `fused` or `sparity_dict`."
    ),
}


class SparseConvolution(conv.SparseConvolution):
    """`mode` selects the initialization of the weight: mmcv's, or else spconv 2's."""

    weight_layout = "RSCK"
    mode = "mmcv"

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        fused_bn: bool = False,
        mode: str = "mmcv",
    ) -> None:
        if transposed:
            raise NotImplementedError("transposed is True; mx_driving has no such convolution")
        if max(core.expand_nd(ndim, dilation)) > 1:
            raise NotImplementedError(f"dilation is {dilation}; mx_driving's kernels require 1")
        # The base class calls `reset_parameters`, which reads `mode`.
        self.mode, self.fused_bn = mode, fused_bn
        super().__init__(
            *(ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups),
            *(bias, subm, output_padding, transposed, inverse, indice_key),
        )

    def _is_pointwise(self) -> bool:
        # Unlike in spconv, a strided layer with one tap pads and sorts its sites as any other does.
        return self.subm and max(self.kernel_size) == 1

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.mode != "mmcv":
            bound = (math.prod(self.kernel_size) * self.in_channels) ** -0.5
            nn.init.uniform_(self.weight, -bound, bound)

    def _convolve(
        self, x: core.SparseConvTensor, weight: Tensor, bias: Tensor | None
    ) -> core.SparseConvTensor:
        if not (self.subm or self.inverse) and self.indice_key in x.indice_dict:
            # A strided layer replaces an earlier record of its key.
            x = x.replace_feature(x.features)
            x.indice_dict = {
                key: data for key, data in x.indice_dict.items() if key != self.indice_key
            }
        return super()._convolve(x, weight.to(x.features.dtype), bias)


class _Convolution3d(SparseConvolution):
    """Subclasses may set `subm` or `inverse`."""

    subm = inverse = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        mode: str = "mmcv",
    ) -> None:
        super().__init__(
            *(3, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias),
            subm=self.subm,
            inverse=self.inverse,
            indice_key=indice_key,
            mode=mode,
        )


class SparseConv3d(_Convolution3d):
    """A strided convolution."""


class SubMConv3d(_Convolution3d):
    """A convolution that keeps its input's sites. `stride` and `padding` have no effect."""

    subm = True


class SparseInverseConv3d(_Convolution3d):
    """Restores the input sites of the layer with `indice_key`, whose stride and padding it uses."""

    inverse = True
