"""`spconv.pytorch.modules`: the base class and the containers of sparse layers."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from pointserve.compat.spconv.pytorch.core import SparseConvTensor
from pointserve.compat.spconv.pytorch.folding import is_unobserved

__all__ = [
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "ToDense",
    "assign_name_for_sparse_modules",
    "is_spconv_module",
]


class SparseModule(nn.Module):
    """Base class of the modules to which a `SparseSequential` passes the whole sparse tensor."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""

    def _forward_folded(self, norm: nn.Module, x: Any) -> SparseConvTensor | None:
        """Return the result of calling this module and then `norm`, if they can be folded."""
        return None


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name


class SparseSequential(SparseModule):
    """Applies modules in order. An ordinary module gets the features, unless there are no rows."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in args[0].items() if is_named else enumerate(args):
            self.add_module(str(name), module)
        for name, module in kwargs.items():
            if name in self._modules:
                raise ValueError(f"the module name {name!r} is used twice")
            self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, idx: int) -> Any:
        return list(self)[idx]

    def add(self, module: nn.Module, name: str | None = None) -> None:
        if name is None:
            name = str(len(self))
            if name in self._modules:
                raise KeyError(f"the module name {name!r} is used twice")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        modules = list(self)
        while modules:
            module = modules.pop(0)
            is_candidate = modules and isinstance(module, SparseModule)
            if is_candidate and (output := module._forward_folded(modules[0], input)) is not None:
                input = output
                modules.pop(0)
                if modules and is_unobserved(modules[0], nn.ReLU.forward):
                    modules.pop(0)
                    input.features.relu_()  # Nothing else refers to the convolution's output.
            elif is_spconv_module(module) or not isinstance(input, SparseConvTensor):
                input = module(input)
            elif input.indices.shape[0]:
                input = self._update_features(input, module(input.features))
        return input

    def _update_features(self, x: SparseConvTensor, features: Tensor) -> SparseConvTensor:
        return x.replace_feature(features)


class _FeatureMixin:
    """Makes an ordinary module accept a sparse tensor as well."""

    def forward(self, input: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(forward(input.features))
        return forward(input)


class SparseBatchNorm(_FeatureMixin, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_FeatureMixin, nn.SyncBatchNorm):
    pass


class SparseReLU(_FeatureMixin, nn.ReLU):
    pass


class SparseIdentity(_FeatureMixin, nn.Identity):
    pass


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x
