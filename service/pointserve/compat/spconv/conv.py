"""`spconv.conv`: the convolution layers of spconv 1.x, whose weights are [*kernel, Cin, Cout]."""

from pointserve.compat.spconv.core import ConvAlgo
from pointserve.compat.spconv.pytorch import conv
from pointserve.compat.spconv.pytorch.core import PerAxis

__all__ = [
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvolution",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SubMConv2d",
    "SubMConv3d",
]

KNOWN_DIFFERENCES = {
    "The layers of spconv 1.x": (
        "Layers that share an `indice_key` must have the same geometry, which spconv 1.x does not "
        "check. A dilated submanifold layer, whose window spconv 1.x does not center, raises "
        "`NotImplementedError`."
    ),
}


class SparseConvolution(conv.SparseConvolution):
    """`fused_bn`, `use_hash` and `algo` select kernels in spconv, and have no effect."""

    weight_layout = "RSCK"
    shares_indice_dict = True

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
        use_hash: bool = False,
        algo: ConvAlgo = ConvAlgo.Native,
    ) -> None:
        super().__init__(
            *(ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups),
            *(bias, subm, output_padding, transposed, inverse, indice_key),
        )
        if subm and not self.conv1x1 and max(self.dilation) > 1:
            raise NotImplementedError(
                f"dilation is {dilation}; a submanifold layer of spconv 1.x or mmcv requires 1"
            )

    def _is_pointwise(self) -> bool:
        # With one tap, spconv 1.x ignores `stride` and `padding`.
        return max(self.kernel_size) == 1


class _ForwardConvolution(SparseConvolution):
    """Subclasses set `ndim`, and may set `subm` or `transposed`."""

    subm = False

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
        use_hash: bool = False,
        algo: ConvAlgo = ConvAlgo.Native,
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
            subm=self.subm,
            transposed=self.transposed,
            indice_key=indice_key,
        )


class _InverseConvolution(SparseConvolution):
    """Subclasses set `ndim`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo = ConvAlgo.Native,
    ) -> None:
        sizes = self.ndim, in_channels, out_channels, kernel_size
        super().__init__(*sizes, bias=bias, inverse=True, indice_key=indice_key)


class SparseConv2d(_ForwardConvolution):
    ndim = 2


class SparseConv3d(_ForwardConvolution):
    ndim = 3


class SparseConvTranspose2d(_ForwardConvolution):
    ndim = 2
    transposed = True


class SparseConvTranspose3d(_ForwardConvolution):
    ndim = 3
    transposed = True


class SubMConv2d(_ForwardConvolution):
    ndim = 2
    subm = True


class SubMConv3d(_ForwardConvolution):
    ndim = 3
    subm = True


class SparseInverseConv2d(_InverseConvolution):
    ndim = 2


class SparseInverseConv3d(_InverseConvolution):
    ndim = 3
