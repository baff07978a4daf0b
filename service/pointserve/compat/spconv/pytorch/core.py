"""`spconv.pytorch.core`: the sparse tensor, and the record of an `indice_key`."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from pointserve.compat.spconv.core import ConvAlgo

__all__ = ["ConvAlgo", "IndiceData", "SparseConvTensor", "expand_nd"]

KNOWN_DIFFERENCES = {
    "SparseConvTensor": (
        "`benchmark` and `enable_timer` record nothing, and quantized features are refused. An "
        "entry of `indice_dict` has the sites and the geometry, but no `indice_pairs`."
    ),
}

PerAxis = int | Sequence[int]


def expand_nd(ndim: int, val: Any) -> list[int]:
    """Return `val`, which is one integer or one per axis, as a list of `ndim` integers."""
    sizes = [int(size) for size in val] if isinstance(val, Iterable) else [int(val)] * ndim
    if len(sizes) != ndim:
        raise ValueError(f"{sizes} has {len(sizes)} values; expected 1 or {ndim}")
    return sizes


@dataclass
class IndiceData:
    """The sites and the geometry of the layer that first used an `indice_key`."""

    out_indices: Tensor
    indices: Tensor
    spatial_shape: list[int]
    out_spatial_shape: list[int]
    is_subm: bool
    transposed: bool
    ksize: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]


class SparseConvTensor:
    """`features` [N,C] at the sites `indices` [N, 1 + ndim], whose first column is the batch."""

    is_quantized = False

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        self._features, self.indices = features, indices
        self.spatial_shape = [int(size) for size in spatial_shape]
        self.batch_size = batch_size
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.force_algo = grid, voxel_num, force_algo
        self.benchmark = benchmark
        self.benchmark_record: dict[str, Any] = {}
        # Models copy these two attributes from one tensor to another.
        self.thrust_allocator = self._timer = None
        if indices.shape[1:] != (len(self.spatial_shape) + 1,):
            raise ValueError(
                f"indices has shape {list(indices.shape)}; expected "
                f"[N, {len(self.spatial_shape) + 1}] for spatial_shape {self.spatial_shape}"
            )

    @classmethod
    def from_dense(cls, x: Tensor) -> Self:
        """Return the sites of `x` [B, *spatial_shape, C] that have a nonzero channel."""
        is_active = (x != 0).any(-1)
        return cls(x[is_active], is_active.nonzero().int(), x.shape[1:-1], x.shape[0])

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        self._set_features(features)

    def _set_features(self, features: Tensor) -> None:
        raise ValueError("features is read-only in spconv 2; use x = x.replace_feature(features)")

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def shadow_copy(self) -> Self:
        return copy.copy(self)

    def replace_feature(self, feature: Tensor) -> Self:
        result = self.shadow_copy()
        result._features = feature
        return result

    def select_by_index(self, valid_indices: Tensor) -> Self:
        """Return the rows `valid_indices`, with an empty `indice_dict`."""
        result = self.replace_feature(self.features[valid_indices])
        result.indices, result.indice_dict = self.indices[valid_indices], {}
        return result

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """Return [B, C, *spatial_shape], or [B, *spatial_shape, C], with zeros between sites."""
        shape = [self.batch_size, *self.spatial_shape]
        index: list[Tensor | None] = list(self.indices.long().unbind(1))
        channel_axis = 1 if channels_first else len(shape)
        shape.insert(channel_axis, self.features.shape[1])
        index.insert(channel_axis, None)
        # Assigning through a view would copy the whole grid in the backward pass.
        return torch.ops.aten.index_put_(self.features.new_zeros(shape), index, self.features)

    def minus(self) -> Self:
        return self.replace_feature(-self.features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> Self:
        addend = other if isinstance(other, Tensor) else other.features
        return self.replace_feature(self.features + addend)

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"
