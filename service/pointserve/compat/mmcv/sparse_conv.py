"""`mmcv.ops.sparse_conv`: the layers of spconv 1.x, whose weights are [*kernel, Cin, Cout]."""

import math
from types import ModuleType

from torch import Tensor

from pointserve.compat.placeholders import create_placeholder
from pointserve.compat.spconv import conv
from pointserve.compat.spconv.conv import (
    SparseConv2d,
    SparseConv3d,
    SparseConvolution,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseInverseConv2d,
    SparseInverseConv3d,
)
from pointserve.compat.spconv.pytorch.core import IndiceData, SparseConvTensor

__all__ = [
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvolution",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]

KNOWN_DIFFERENCES = {
    "The sparse layers": (
        "They have the differences of the layers of spconv 1.x, except that submanifold layers "
        "with different kernels may share an `indice_key`, as in Cylinder3D: as in mmcv, they all "
        "use the first layer's window. `SparseSequential` has no `fused` or `sparity_dict`."
    ),
}


class _SharedWindowConvolution(SparseConvolution):
    """Applies its first taps to the window of the first layer with the same `indice_key`."""

    def _convolve(
        self, x: SparseConvTensor, weight: Tensor, bias: Tensor | None
    ) -> SparseConvTensor:
        recorded = x.find_indice_pair(self.indice_key)
        if recorded is not None and recorded.ksize != self.kernel_size:
            tap_count = math.prod(recorded.ksize)
            if tap_count > math.prod(self.kernel_size):
                raise ValueError(
                    f"kernel_size is {self.kernel_size}; expected at least the {tap_count} taps "
                    f"of {recorded.ksize}, as recorded under indice_key {self.indice_key!r}"
                )
            weight = weight.flatten(0, -3)[:tap_count].unflatten(0, recorded.ksize)  # type: ignore[no-untyped-call]
        return super()._convolve(x, weight, bias)

    def _check_key_reuse(self, x: SparseConvTensor, recorded: IndiceData) -> None:
        self._check_recorded_values(
            subm=(True, recorded.is_subm), row_count=(len(x.indices), len(recorded.indices))
        )


class SubMConv2d(_SharedWindowConvolution, conv.SubMConv2d):
    pass


class SubMConv3d(_SharedWindowConvolution, conv.SubMConv3d):
    pass


SparseConv4d = create_placeholder("mmcv.ops.sparse_conv.SparseConv4d")
SubMConv4d = create_placeholder("mmcv.ops.sparse_conv.SubMConv4d")


def patch_module(module: ModuleType) -> None:
    """Replace the layers in `module`, and in mmengine's registry, from which configs build them."""
    for name in __all__:
        layer = globals()[name]
        setattr(module, name, layer)
        if layer is not SparseConvolution:
            module.MODELS.register_module(name, force=True, module=layer)
