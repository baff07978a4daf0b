"""`spconv.pytorch.tables`: modules that take or return a list of sparse tensors."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from pointserve.compat.spconv.pytorch.core import SparseConvTensor
from pointserve.compat.spconv.pytorch.functional import sparse_add
from pointserve.compat.spconv.pytorch.modules import SparseModule

__all__ = ["AddTable", "AddTableMisaligned", "ConcatTable", "JoinTable"]


def _get_aligned_features(tensors: Sequence[SparseConvTensor]) -> list[Tensor]:
    shapes = [(x.features.shape[0], x.batch_size, x.spatial_shape) for x in tensors]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"(rows, batch_size, spatial_shape) are {shapes}; expected equal values")
    return [x.features for x in tensors]


class JoinTable(SparseModule):
    """Concatenates the channels of tensors that have the same sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat(_get_aligned_features(input), 1))


class AddTable(SparseModule):
    """Adds tensors that have the same sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        first, *others = _get_aligned_features(input)
        return input[0].replace_feature(sum(others, first))


class AddTableMisaligned(SparseModule):
    """Adds tensors on the union of their sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class ConcatTable(SparseModule):
    """Applies each module to the same input, and returns the list of their outputs."""

    def add(self, module: nn.Module) -> Self:
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]
