"""The geometry and the `indice_key` bookkeeping that convolutions and pooling layers share."""

from typing import Any, ClassVar

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.spconv.core import ConvAlgo
from pointserve.compat.spconv.pytorch.core import IndiceData, PerAxis, SparseConvTensor, expand_nd
from pointserve.compat.spconv.pytorch.modules import SparseModule

KNOWN_DIFFERENCES = {
    "Row order": (
        "A strided layer returns its sites in ascending order; spconv's order is unspecified. "
        "Sort spconv's rows before comparing. A model that keeps the first k rows, as the ball "
        "query of PV-RCNN does, depends on this order."
    ),
    "Repeated sites": (
        "Strided layers add them, as spconv does. In a submanifold layer, the center tap reads a "
        "row's own features and every other tap reads the lowest row of a site; in spconv, the "
        "rows that a tap connects depend on its direction and on the device."
    ),
    "Sites outside spatial_shape": (
        "A negative coordinate raises `InputError`. So does a coordinate past `spatial_shape` in a "
        "strided layer, while a submanifold layer treats it as any other site."
    ),
    "indice_key": (
        "Kernel maps are shared between all layers on the same `indices`, with or without a key. "
        "They follow the current `indices`, where spconv would reuse a stale map."
    ),
}

_VOXEL_COUNT_BUFFER = "max_num_voxels_during_training"


class WindowLayer(SparseModule):
    """A layer whose output sites read a window of its input sites."""

    # In spconv 1.x, all tensors of a forward pass share one `indice_dict`, and strided layers may
    # share a key.
    shares_indice_dict: ClassVar[bool] = False

    transposed = False

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        subm: bool,
        indice_key: str | None,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        if ndim not in (2, 3):
            raise NotImplementedError(f"ndim is {ndim}; only 2 and 3 are implemented")
        self.ndim, self.subm, self.indice_key = ndim, subm, indice_key
        self.kernel_size, self.stride = expand_nd(ndim, kernel_size), expand_nd(ndim, stride)
        self.padding, self.dilation = expand_nd(ndim, padding), expand_nd(ndim, dilation)
        self.algo = algo or ConvAlgo.Native
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not subm:
            self.register_buffer(_VOXEL_COUNT_BUFFER, torch.zeros(1, dtype=torch.int32))

    def get_max_num_voxels(self) -> Tensor | None:
        return self._buffers.get(_VOXEL_COUNT_BUFFER)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "indice_key")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # The count is optional in a checkpoint.
        if (count := self.get_max_num_voxels()) is not None:
            state_dict = {prefix + _VOXEL_COUNT_BUFFER: torch.zeros_like(count), **state_dict}
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _prepare_sites(self, x: SparseConvTensor) -> Tensor:
        """Return `x.indices` as `Sites`, which `x` keeps so that other layers share its maps."""
        x.indices = pt.Sites(x.indices)
        return x.indices

    def _get_window_attributes(self, x: SparseConvTensor) -> dict[str, Any]:
        """Return the attributes that all strided operators take."""
        return {
            "spatial_shape": tuple(map(int, x.spatial_shape)),
            "stride": tuple(self.stride),
            "padding": tuple(self.padding),
            "dilation": tuple(self.dilation),
            "allow_duplicates": True,
        }

    def _build_output(
        self, x: SparseConvTensor, features: Tensor, indices: Tensor, spatial_shape: list[int]
    ) -> SparseConvTensor:
        """Return the output for the input `x`, with this layer's `indice_key` recorded."""
        output = x.replace_feature(features)
        output.indices, output.spatial_shape = indices, spatial_shape
        if not self.shares_indice_dict:
            output.indice_dict = dict(x.indice_dict)
        if (recorded := x.find_indice_pair(self.indice_key)) is not None:
            self._check_key_reuse(x, recorded)
        elif self.indice_key is not None:
            output.indice_dict[self.indice_key] = IndiceData(
                indices,
                x.indices,
                x.spatial_shape,
                spatial_shape,
                self.subm,
                self.transposed,
                self.kernel_size,
                self.stride,
                self.padding,
                self.dilation,
            )
        if (count := self.get_max_num_voxels()) is not None:
            count.clamp_(min=len(indices))
        return output

    def _check_key_reuse(self, x: SparseConvTensor, recorded: IndiceData) -> None:
        if not (self.subm or self.shares_indice_dict):
            raise ValueError(
                f"indice_key {self.indice_key!r} is already used; "
                "only submanifold layers may share a key"
            )
        self._check_recorded_values(
            subm=(self.subm, recorded.is_subm),
            kernel_size=(self.kernel_size, recorded.ksize),
            dilation=(self.dilation, recorded.dilation),
            spatial_shape=(list(x.spatial_shape), list(recorded.spatial_shape)),
            row_count=(len(x.indices), len(recorded.indices)),
        )
        if not self.subm:
            self._check_recorded_values(
                stride=(self.stride, recorded.stride), padding=(self.padding, recorded.padding)
            )

    def _check_recorded_values(self, **pairs: tuple[object, object]) -> None:
        """Raise unless each value equals that of the first layer with this `indice_key`."""
        for name, (actual, expected) in pairs.items():
            if actual != expected:
                raise ValueError(
                    f"{name} is {actual}; expected {expected}, "
                    f"as recorded under indice_key {self.indice_key!r}"
                )
