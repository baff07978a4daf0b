"""`torch_scatter.utils`."""

from torch import Tensor

__all__ = ["broadcast"]


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expand `src` to the shape of `other`, aligned at `dim` if it is 1-D, and else at axis 0."""
    leading_count = dim % other.dim() if src.dim() == 1 else 0
    trailing_count = other.dim() - leading_count - src.dim()
    shape = [1] * leading_count + list(src.shape) + [1] * trailing_count
    return src.reshape(shape).expand_as(other)
