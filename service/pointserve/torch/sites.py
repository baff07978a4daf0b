"""An index tensor that caches the kernel maps built on it."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pointserve.core.prepared import PreparedIndex
from pointserve.torch.tensors import to_array, to_tensor
from pointserve.torch.tracing import is_tracing

__all__ = ["Sites"]


class Sites(Tensor):
    """`indices` [N,4] or [N,3], whose sort order and kernel maps are shared between convolutions.

    It is an ordinary tensor on the same memory, and any result computed from it is a plain tensor.
    The kernel maps are freed with it, and rebuilt if its values have changed.
    """

    # As in `nn.Parameter`: results are plain tensors.
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    # Built on a copy of the values, so that writes to the tensor do not affect it.
    prepared: PreparedIndex | None = None
    # Whether the tensor is the memory of `prepared` itself, which only an autograd node can reach.
    _is_private = False
    # On a GPU, the tensor's version counter when `prepared` was set.
    _prepared_version: int | None = None

    def __new__(cls, indices: Tensor) -> Self:
        if isinstance(indices, cls):
            return indices
        # A traced graph shares kernel maps by tensor identity, and needs no subclass.
        tensor: Any = indices if isinstance(indices, Tensor) else torch.as_tensor(indices)
        return tensor if is_tracing([tensor]) else tensor.as_subclass(cls)

    @classmethod
    def from_prepared(cls, prepared: PreparedIndex, *, copy: bool = True) -> Self:
        """Wrap `prepared`. Without `copy`, nothing may write to the result."""
        tensor = to_tensor(prepared.array)
        if copy and tensor.is_cuda and tensor.is_inference():
            with torch.inference_mode(False):  # Otherwise the copy has no version counter.
                sites = tensor.clone().as_subclass(cls)
        else:
            sites = (tensor.clone() if copy else tensor).as_subclass(cls)
        sites._is_private = not copy
        sites.set_prepared(prepared)
        return sites

    def set_prepared(self, prepared: PreparedIndex) -> None:
        self.prepared = prepared
        if self.is_cuda and not self.is_inference():
            self._prepared_version = self._version

    def get_current_index(self, name: str) -> PreparedIndex | None:
        """Return `prepared`, unless the tensor's values have changed since it was built."""
        if self.prepared is None or self._is_private:
            return self.prepared
        if self._prepared_version is not None:
            # Comparing the values would synchronize with the GPU in every layer.
            is_current = self._version == self._prepared_version
        elif self.is_cuda:
            is_current = torch.equal(to_tensor(self.prepared.array), self)
        else:
            # The version counter would miss writes through NumPy and through `.data`.
            array = self.prepared.array
            is_current = isinstance(array, np.ndarray) and np.array_equal(
                array, to_array(name, self)
            )
        return self.prepared if is_current else None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as a plain tensor, which `torch.load` accepts with `weights_only`."""
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return type(self)(self.clone())
