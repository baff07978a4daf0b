"""`spconv.pytorch.conv`: the convolution layers."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import pointserve.torch as pt
from pointserve.compat.placeholders import create_placeholder
from pointserve.compat.spconv import constants
from pointserve.compat.spconv.core import ConvAlgo
from pointserve.compat.spconv.pytorch.core import PerAxis, SparseConvTensor, expand_nd
from pointserve.compat.spconv.pytorch.folding import fold_norm, is_foldable, is_unobserved
from pointserve.compat.spconv.pytorch.ops import get_conv_output_size, get_deconv_output_size
from pointserve.compat.spconv.pytorch.window_layer import WindowLayer
from pointserve.compat.spconv.weight_layouts import (
    LAYOUTS,
    arrange_axes,
    convert_weight,
    get_checkpoint_layouts,
)
from pointserve.core.errors import check_known

__all__ = [
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]

KNOWN_DIFFERENCES = {
    "Checkpoints": (
        "`load_state_dict` converts the weights of spconv 1.x, 2.0, 2.1 and mmcv, 1x1x1 kernels "
        "included. A weight whose shape fits several layouts takes the layout of the earlier "
        "weights, or else the layer's own. If neither fits, or a later weight contradicts the "
        "choice, the load fails and asks for `SPCONV_SAVED_WEIGHT_LAYOUT`."
    ),
    "SparseConvolution": (
        "A fused activation (`act_type`), a dilated transposed convolution and the inverse of a "
        "transposed convolution raise `NotImplementedError`. Sums are never accumulated in "
        "float16, whatever `fp32_accum` is."
    ),
}

# mmdet3d replaces `SparseModule._load_from_state_dict` with a function that permutes weights from
# RSCK unless they have this version, and sets `SparseModule._version` to it.
_MMDET3D_VERSION = 2


class SparseConvolution(WindowLayer):
    """A strided, submanifold, transposed or inverse convolution, with `weight_layout`."""

    weight_layout: ClassVar[str] = "KRSC"

    bias: nn.Parameter | None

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
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: object = None,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        is_counted = record_voxel_count and not inverse
        super().__init__(ndim, *window, subm, indice_key, algo, is_counted, name)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.transposed, self.inverse, self.fp32_accum = transposed, inverse, fp32_accum
        self.output_padding = expand_nd(ndim, output_padding)
        if groups != 1:
            raise NotImplementedError(f"groups is {groups}; only 1 is implemented")
        if act_type is not None:
            raise NotImplementedError(f"act_type is {act_type}; only None is implemented")
        if transposed and max(self.dilation) > 1:
            raise NotImplementedError(f"dilation is {dilation}; a transposed layer requires 1")
        self.conv1x1 = self._is_pointwise()
        shape = arrange_axes(self.weight_layout, self.kernel_size, in_channels, out_channels)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        initial_bias = nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        self.register_parameter("bias", initial_bias)
        self.reset_parameters()

    def _is_pointwise(self) -> bool:
        """Return whether the layer is a matrix product that keeps the sites."""
        is_pointwise = max(self.kernel_size) == 1 and (self.subm or max(self.stride) == 1)
        if is_pointwise and not self.subm and any(self.padding):
            raise ValueError(f"padding is {self.padding}; expected 0 for kernel_size and stride 1")
        return is_pointwise

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = (math.prod(self.kernel_size) * self.in_channels) ** -0.5
            nn.init.uniform_(self.bias, -bound, bound)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}, bias={self.bias is not None}"

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        if self.conv1x1:
            # spconv reinterprets the memory as [Cin,Cout] in every layout, without transposing.
            matrix = self.weight.reshape(self.in_channels, self.out_channels)
            return input.replace_feature(nn.functional.linear(input.features, matrix.T, self.bias))
        weight = convert_weight(self.weight, self.weight_layout, "RSCK").contiguous()
        output = self._convolve(input, weight, self.bias)
        return output if add_input is None else output + add_input

    def _forward_folded(self, norm: nn.Module, x: Any) -> SparseConvTensor | None:
        if not (
            isinstance(x, SparseConvTensor)
            and type(norm) is nn.BatchNorm1d
            and is_foldable(norm, x.features, self.out_channels)
            and is_unobserved(self, SparseConvolution.forward)
            and self.weight.dtype is x.features.dtype
            and not self.conv1x1
        ):
            return None
        weight = convert_weight(self.weight, self.weight_layout, "RSCK")
        return self._convolve(x, *fold_norm(norm, weight, self.bias))

    def _convolve(
        self, x: SparseConvTensor, weight: Tensor, bias: Tensor | None
    ) -> SparseConvTensor:
        if self.inverse:
            return self._convolve_inverse(x, weight, bias)
        operands = x.features, self._prepare_sites(x), weight, bias
        if self.subm:
            dilation = tuple(self.dilation)
            features = pt.subm_conv3d(*operands, dilation=dilation, allow_duplicates=True).features
            return self._build_output(x, features, x.indices, x.spatial_shape)
        attributes = self._get_window_attributes(x)
        sizes = attributes["spatial_shape"], self.kernel_size, self.stride, self.padding
        if self.transposed:
            output_padding: Any = tuple(self.output_padding)
            result = pt.sparse_conv_transpose3d(
                *operands, output_padding=output_padding, **attributes
            )
            shape = get_deconv_output_size(*sizes, self.dilation, output_padding)
        else:
            result = pt.sparse_conv3d(*operands, **attributes)
            shape = get_conv_output_size(*sizes, self.dilation)
        return self._build_output(x, result.features, result.indices, shape)

    def _convolve_inverse(
        self, x: SparseConvTensor, weight: Tensor, bias: Tensor | None
    ) -> SparseConvTensor:
        strided = x.find_indice_pair(self.indice_key)
        if strided is None or strided.is_subm:
            keys = [key for key, recorded in x.indice_dict.items() if not recorded.is_subm]
            raise ValueError(
                f"indice_key is {self.indice_key!r}; "
                f"expected the key of an earlier strided layer, one of {keys}"
            )
        if strided.transposed:
            raise NotImplementedError(
                f"indice_key {self.indice_key!r} names a transposed layer, which has no inverse"
            )
        self._check_recorded_values(
            kernel_size=(self.kernel_size, strided.ksize),
            spatial_shape=(list(x.spatial_shape), strided.out_spatial_shape),
            row_count=(len(x.indices), len(strided.out_indices)),
        )
        result = pt.sparse_inverse_conv3d(
            x.features,
            self._prepare_sites(x),
            strided.indices,
            weight,
            bias,
            stride=tuple(strided.stride),
            padding=tuple(strided.padding),
            dilation=tuple(strided.dilation),
            allow_duplicates=True,
        )
        output = x.replace_feature(result.features)
        output.indices, output.spatial_shape = strided.indices, strided.spatial_shape
        return output

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        key, errors = f"{prefix}weight", args[-1]
        if isinstance(saved := state_dict.get(key), Tensor) and (
            layout := self._find_saved_layout(key, saved, local_metadata.get("version"), errors)
        ):
            if not self.conv1x1:
                saved = convert_weight(saved, layout, self.weight_layout)
            # mmengine passes the caller's own dictionary, which must not change.
            state_dict = {**state_dict, key: saved.reshape(self.weight.shape).contiguous()}
            local_metadata = {**local_metadata, "version": _MMDET3D_VERSION}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _find_saved_layout(
        self, key: str, saved: Tensor, version: int | None, errors: list[str]
    ) -> str | None:
        """Return the layout of `saved`, or None if the load must fail."""
        sizes = self.kernel_size, self.in_channels, self.out_channels
        candidates = [name for name in LAYOUTS if arrange_axes(name, *sizes) == saved.shape]
        if declared := constants.SAVED_WEIGHT_LAYOUT:
            check_known("SPCONV_SAVED_WEIGHT_LAYOUT", declared, LAYOUTS, "layout")
            if declared in candidates:
                return declared
        if not candidates:
            return None
        if self.conv1x1 and len(candidates) > 1:
            return candidates[0]  # The layouts of a pointwise weight have the same memory order.
        is_from_mmcv = self._version == _MMDET3D_VERSION != version and "RSCK" in candidates
        default = "RSCK" if is_from_mmcv else self.weight_layout
        return get_checkpoint_layouts(errors).choose_layout(key, candidates, default)


class _StridedConvolution(SparseConvolution):
    """The constructor of the strided and transposed layers. Subclasses set `ndim`."""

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
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self.ndim,
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            bias,
            transposed=self.transposed,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _SubmanifoldConvolution(SparseConvolution):
    """As in spconv, `stride` and `padding` have no effect. Subclasses set `ndim`."""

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
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self.ndim,
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            bias,
            subm=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class _InverseConvolution(SparseConvolution):
    """Restores the input sites of the strided layer with `indice_key`. Subclasses set `ndim`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self.ndim,
            in_channels,
            out_channels,
            kernel_size,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class SparseConv2d(_StridedConvolution):
    ndim = 2


class SparseConv3d(_StridedConvolution):
    ndim = 3


class SparseConvTranspose2d(_StridedConvolution):
    ndim = 2
    transposed = True


class SparseConvTranspose3d(_StridedConvolution):
    ndim = 3
    transposed = True


class SubMConv2d(_SubmanifoldConvolution):
    ndim = 2


class SubMConv3d(_SubmanifoldConvolution):
    ndim = 3


class SparseInverseConv2d(_InverseConvolution):
    ndim = 2


class SparseInverseConv3d(_InverseConvolution):
    ndim = 3


SparseConv1d = create_placeholder("spconv.pytorch.SparseConv1d")
SparseConv4d = create_placeholder("spconv.pytorch.SparseConv4d")
SparseConvTranspose1d = create_placeholder("spconv.pytorch.SparseConvTranspose1d")
SparseConvTranspose4d = create_placeholder("spconv.pytorch.SparseConvTranspose4d")
SparseInverseConv1d = create_placeholder("spconv.pytorch.SparseInverseConv1d")
SparseInverseConv4d = create_placeholder("spconv.pytorch.SparseInverseConv4d")
SubMConv1d = create_placeholder("spconv.pytorch.SubMConv1d")
SubMConv4d = create_placeholder("spconv.pytorch.SubMConv4d")
