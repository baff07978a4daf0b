"""`torch_scatter.scatter`. A given `out` takes part in the reduction, and is modified."""

from torch import Tensor

from pointserve.compat.torch_scatter.conventions import (
    count_groups,
    reduce_groups,
    select_in_groups,
)
from pointserve.compat.torch_scatter.utils import broadcast

__all__ = [
    "scatter",
    "scatter_add",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_sum",
]


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the entries of `src` that share an index along `dim`."""
    if reduce == "mul":
        return scatter_mul(src, index, dim, out, dim_size)
    return reduce_groups(src, index, dim, out, dim_size, reduce)


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Return each group's sum."""
    return reduce_groups(src, index, dim, out, dim_size, "sum")


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Return each group's product, which is 1 for an empty group."""
    index = broadcast(index, src, dim)
    if out is None:
        shape = list(src.shape)
        shape[dim] = count_groups(index) if dim_size is None else dim_size
        out = src.new_ones(shape)
    return out.scatter_reduce_(dim, index, src, "prod")


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Return each group's mean. An integer mean is rounded down."""
    return reduce_groups(src, index, dim, out, dim_size, "mean")


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each group's maximum and its index, which is `src.size(dim)` for an empty group."""
    return select_in_groups(src, index, dim, out, dim_size, "max")


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each group's minimum and its index, which is `src.size(dim)` for an empty group."""
    return select_in_groups(src, index, dim, out, dim_size, "min")


scatter_add = scatter_sum
