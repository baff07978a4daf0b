"""Reductions of the rows that share an index or a voxel."""

from typing import Any, Literal

from torch import Tensor

import pointserve.torch as pt
from pointserve.compat import torch_scatter

__all__ = [
    "dynamic_scatter",
    "graph_softmax",
    "npu_dynamic_scatter",
    "scatter_add",
    "scatter_max",
    "scatter_mean",
]

KNOWN_DIFFERENCES = {
    "dynamic_scatter": (
        "Coordinates from (2048, 2048, 256) upward are kept; the NPU drops them. Of tied maxima, "
        "the lowest row gets the gradient."
    ),
    "scatter_add, scatter_mean": "They never overwrite `out`; on an NPU, that depends on `dim`.",
}

type Reduction = Literal["max", "sum", "mean"]


def scatter_add(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    """Return `out` plus the sums along `dim`."""
    return pt.scatter_add(src, index, **resolve_arguments(index, out, dim, dim_size)).out.to(
        src.dtype
    )


def scatter_mean(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    """Return `out` plus the sums along `dim`, divided by the group sizes."""
    return pt.scatter_mean(src, index, **resolve_arguments(index, out, dim, dim_size)).out


def resolve_arguments(
    index: Tensor, out: Tensor | None, dim: int, dim_size: int | None
) -> dict[str, Any]:
    """Return the keyword arguments of a scatter. A negative `dim` counts the axes of `index`."""
    dim = dim + index.ndim if dim < 0 else dim
    if out is None:
        return {"dim": dim, "dim_size": dim_size}
    return {"dim": dim, "out": out.detach()}


def scatter_max(
    updates: Tensor, indices: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the maxima along axis 0, and their int32 rows: `len(updates)` for an empty group.

    A given `out` takes part and is modified. Unlike in torch_scatter, a row that equals it wins.
    """
    group_count = None if out is None else len(out)
    maxima, argmax = torch_scatter.scatter_max(updates, indices.flatten(), 0, None, group_count)
    if out is None:
        return maxima, argmax.int()
    is_selected = (argmax < len(updates)) & (maxima >= out)
    initial = out.detach().masked_fill(out.isneginf(), 0)
    return out.copy_(maxima.where(is_selected, initial)), argmax.where(
        is_selected, len(updates)
    ).int()


def graph_softmax(src: Tensor, index: Tensor) -> Tensor:
    """Return the softmax over the rows that share an index."""
    return pt.scatter_softmax(src, index).out


def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: Reduction = "max"
) -> tuple[Tensor, Tensor]:
    """Return the features and the coordinates of each voxel, in ascending order."""
    if coors.shape[1:] != (3,):
        raise ValueError(f"coors has shape {list(coors.shape)}; expected [N,3]")
    result = pt.dynamic_scatter(feats, coors, reduce_type=reduce_type)
    return result.voxel_feats, result.voxel_coors


npu_dynamic_scatter = dynamic_scatter
