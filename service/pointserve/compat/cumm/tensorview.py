"""`cumm.tensorview`: passes NumPy arrays to and from `spconv.utils`."""

from typing import Any

import torch

__all__ = ["Tensor", "from_numpy"]

KNOWN_DIFFERENCES = {
    "cumm.tensorview.Tensor": "It has only `shape`, `ndim`, `dim`, `cpu` and `numpy(_view)`.",
}


class Tensor:
    """A view of the torch tensor `data`."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data = data
        self.shape, self.ndim = list(data.shape), data.ndim

    def dim(self, axis: int) -> int:
        return self.shape[axis]

    def cpu(self) -> "Tensor":
        return Tensor(self.data.cpu())

    def numpy(self) -> Any:
        """Return a copy as a NumPy array."""
        return self.numpy_view().copy()

    def numpy_view(self) -> Any:
        """Return a NumPy array on the same memory."""
        return self.data.numpy()


def from_numpy(array: Any) -> Tensor:
    return Tensor(torch.from_numpy(array))
