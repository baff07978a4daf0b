"""The sparse convolutions and poolings as layers on a `SparseTensor`."""

import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from pointserve.core.errors import InputError
from pointserve.operators.sparse_conv.declarations import sparse_conv_transpose3d, sparse_pool3d
from pointserve.operators.sparse_conv.geometry import Geometry, expand_attribute
from pointserve.torch import functional
from pointserve.torch.checkpoints import ConvolutionWeight
from pointserve.torch.sites import Sites
from pointserve.torch.sparse_tensor import Downsampling, SparseTensor

__all__ = [
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
]

PerAxis = int | Sequence[int]
Sizes = tuple[int, ...]

_ATTRIBUTES = {s.name: s for s in (*sparse_conv_transpose3d.attributes, *sparse_pool3d.attributes)}


class SparseModule(nn.Module):
    """Base class of the modules that take and return a `SparseTensor`, such as a residual block."""


class _SparseLayer(SparseModule):
    """Stores `kernel_size` and the operator's attributes, with one number per spatial axis."""

    axis_count: ClassVar[int]

    def __init__(self, kernel_size: PerAxis, allow_duplicates: bool, **attrs: PerAxis) -> None:
        super().__init__()
        self.kernel_size = self._bind_attribute("kernel_size", kernel_size)
        self.attrs: dict[str, Any] = {n: self._bind_attribute(n, v) for n, v in attrs.items()}
        if allow_duplicates:
            self.attrs["allow_duplicates"] = True

    def extra_repr(self) -> str:
        settings = {"kernel_size": self.kernel_size, **self.attrs}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())

    def _bind_attribute(self, name: str, value: PerAxis) -> Sizes:
        return expand_attribute(name, _ATTRIBUTES[name].bind(value), self.axis_count)

    def _get_spatial_shape(self, x: SparseTensor) -> Sizes:
        # `index` makes a symbolic size constant, as the operators' schemas require.
        sizes = tuple([operator.index(size) for size in x.spatial_shape])
        return expand_attribute("spatial_shape", sizes, self.axis_count)

    def _get_geometry(self) -> tuple[Sizes, Sizes, Sizes, Sizes]:
        return self.kernel_size, self.attrs["stride"], self.attrs["padding"], self.attrs["dilation"]

    def _build_downsampled(self, x: SparseTensor, indices: Sites, result: Any) -> SparseTensor:
        """Return the output of a strided layer, from its input `x` and the operator's `result`."""
        shape, sizes = self._get_spatial_shape(x), self._get_geometry()
        geometry = Geometry.from_attributes(*sizes, axis_count=self.axis_count)
        stack = (*x.downsamplings, Downsampling(indices, shape, *sizes))
        out_shape = geometry.compute_output_shape(shape)
        return x.replace_sites(result.features, result.indices, out_shape, stack)


class _Convolution(_SparseLayer, ConvolutionWeight):
    """`weight` is [*kernel_size, Cin, Cout]. It and `bias` are initialized as in `nn.Conv3d`."""

    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        bias: bool,
        allow_duplicates: bool,
        **attrs: PerAxis,
    ) -> None:
        super().__init__(kernel_size, allow_duplicates, **attrs)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.weight = nn.Parameter(torch.empty(*self.kernel_size, in_channels, out_channels))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(math.prod(self.kernel_size) * self.in_channels, 1) ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}, bias={self.bias is not None}"


class _SubmanifoldConvolution(_Convolution):
    """Calls `subm_conv3d`. The output has the input's sites."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        *,
        dilation: PerAxis = 1,
        bias: bool = True,
        allow_duplicates: bool = False,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, bias, allow_duplicates, dilation=dilation
        )

    def forward(self, x: SparseTensor) -> SparseTensor:
        indices = Sites(x.indices)
        result = functional.subm_conv3d(x.features, indices, self.weight, self.bias, **self.attrs)
        return x.replace_sites(result.features, indices, x.spatial_shape, x.downsamplings)


class _StridedConvolution(_Convolution):
    """Calls `sparse_conv3d`. The output has every site that an input reaches."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        bias: bool = True,
        allow_duplicates: bool = False,
    ) -> None:
        attrs = {"stride": stride, "padding": padding, "dilation": dilation}
        super().__init__(in_channels, out_channels, kernel_size, bias, allow_duplicates, **attrs)

    def forward(self, x: SparseTensor) -> SparseTensor:
        indices, shape = Sites(x.indices), self._get_spatial_shape(x)
        result = functional.sparse_conv3d(
            x.features, indices, self.weight, self.bias, spatial_shape=shape, **self.attrs
        )
        return self._build_downsampled(x, indices, result)


class _InverseConvolution(_Convolution):
    """Calls `sparse_inverse_conv3d`. The output has the input sites of the matching strided layer.

    That is the last strided layer that is not yet inverted. It supplies the stride, padding and
    dilation, and must have the same `kernel_size`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        *,
        bias: bool = True,
        allow_duplicates: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias, allow_duplicates)

    def forward(self, x: SparseTensor) -> SparseTensor:
        if not x.downsamplings:
            detail = (
                f"{type(self).__name__} requires x to be the output of a "
                f"SparseConv{self.axis_count}d or a pooling layer; x has no saved input sites"
            )
            raise InputError(detail, field="x")
        level = x.downsamplings[-1]
        if level.kernel_size != self.kernel_size:
            detail = (
                f"kernel_size is {self.kernel_size}; "
                f"expected {level.kernel_size}, as in the matching strided layer"
            )
            raise InputError(detail, field="kernel_size", code="bad_attribute")
        result = functional.sparse_inverse_conv3d(
            x.features,
            x.indices,
            level.indices,
            self.weight,
            self.bias,
            stride=level.stride,
            padding=level.padding,
            dilation=level.dilation,
            **self.attrs,
        )
        stack = x.downsamplings[:-1]
        return x.replace_sites(result.features, level.indices, level.spatial_shape, stack)


class _TransposedConvolution(_Convolution):
    """Calls `sparse_conv_transpose3d`. The output has every site that an input reaches."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        output_padding: PerAxis = 0,
        bias: bool = True,
        allow_duplicates: bool = False,
    ) -> None:
        attrs = dict(
            stride=stride, padding=padding, dilation=dilation, output_padding=output_padding
        )
        super().__init__(in_channels, out_channels, kernel_size, bias, allow_duplicates, **attrs)

    def forward(self, x: SparseTensor) -> SparseTensor:
        shape = self._get_spatial_shape(x)
        result = functional.sparse_conv_transpose3d(
            x.features, x.indices, self.weight, self.bias, spatial_shape=shape, **self.attrs
        )
        geometry = Geometry.from_attributes(*self._get_geometry(), axis_count=self.axis_count)
        out_shape = geometry.compute_transposed_shape(shape, self.attrs["output_padding"])
        # The output is on another grid, so no earlier strided layer can be inverted from it.
        return x.replace_sites(result.features, result.indices, out_shape, ())


class _Pooling(_SparseLayer):
    """Calls `sparse_pool3d`. `stride` defaults to `kernel_size`."""

    mode: ClassVar[Literal["max", "avg"]]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        allow_duplicates: bool = False,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(
            kernel_size, allow_duplicates, stride=stride, padding=padding, dilation=dilation
        )

    def forward(self, x: SparseTensor) -> SparseTensor:
        indices = Sites(x.indices)
        result = functional.sparse_pool3d(
            x.features,
            indices,
            spatial_shape=self._get_spatial_shape(x),
            kernel_size=self.kernel_size,
            mode=self.mode,
            **self.attrs,
        )
        return self._build_downsampled(x, indices, result)


class SubMConv2d(_SubmanifoldConvolution):
    """A submanifold convolution on 2-D sites."""

    axis_count = 2


class SubMConv3d(_SubmanifoldConvolution):
    """A submanifold convolution on 3-D sites."""

    axis_count = 3


class SparseConv2d(_StridedConvolution):
    """A strided sparse convolution on 2-D sites."""

    axis_count = 2


class SparseConv3d(_StridedConvolution):
    """A strided sparse convolution on 3-D sites."""

    axis_count = 3


class SparseInverseConv2d(_InverseConvolution):
    """The inverse of the last strided layer on 2-D sites."""

    axis_count = 2


class SparseInverseConv3d(_InverseConvolution):
    """The inverse of the last strided layer on 3-D sites."""

    axis_count = 3


class SparseConvTranspose2d(_TransposedConvolution):
    """A transposed sparse convolution on 2-D sites."""

    axis_count = 2


class SparseConvTranspose3d(_TransposedConvolution):
    """A transposed sparse convolution on 3-D sites."""

    axis_count = 3


class SparseMaxPool2d(_Pooling):
    """Max pooling on 2-D sites."""

    axis_count = 2
    mode = "max"


class SparseMaxPool3d(_Pooling):
    """Max pooling on 3-D sites."""

    axis_count = 3
    mode = "max"


class SparseAvgPool2d(_Pooling):
    """Average pooling on 2-D sites."""

    axis_count = 2
    mode = "avg"


class SparseAvgPool3d(_Pooling):
    """Average pooling on 3-D sites."""

    axis_count = 3
    mode = "avg"


class SparseSequential(nn.Sequential, SparseModule):
    """Passes the sparse tensor to each `SparseModule`, and only its features to any other layer."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        for layer in self:
            if isinstance(layer, SparseModule):
                x = layer(x)
                continue
            if isinstance(layer, nn.BatchNorm1d) and torch.compiler.is_compiling():
                # Batch norm branches on the row count, which a tracer may not know.
                torch._check(x.features.shape[0] > int(layer.training))
            x = x.replace_feature(layer(x.features))
        return x
