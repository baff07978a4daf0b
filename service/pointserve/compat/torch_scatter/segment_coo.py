"""`torch_scatter.segment_coo`: scatters along the last axis of `index`."""

from torch import Tensor

from pointserve.compat.torch_scatter.conventions import (
    reduce_groups,
    select_in_groups,
    write_output,
)

__all__ = [
    "gather_coo",
    "segment_add_coo",
    "segment_coo",
    "segment_max_coo",
    "segment_mean_coo",
    "segment_min_coo",
    "segment_sum_coo",
]


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the entries that share an index. A given `out` takes part, and is modified."""
    return reduce_groups(src, index, index.dim() - 1, out, dim_size, reduce, "trunc")


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Return each segment's sum."""
    return segment_coo(src, index, out, dim_size, "sum")


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Return each segment's mean. An integer mean is rounded toward zero."""
    return segment_coo(src, index, out, dim_size, "mean")


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return each segment's maximum and its index, as `scatter_max` does."""
    return select_in_groups(src, index, index.dim() - 1, out, dim_size, "max")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return each segment's minimum and its index, as `scatter_min` does."""
    return select_in_groups(src, index, index.dim() - 1, out, dim_size, "min")


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Return, for each entry of `index`, its segment's value in `src`."""
    dim = index.dim() - 1
    if dim == 0:
        return write_output(out, src.index_select(0, index))
    shape = list(src.shape)
    shape[dim] = index.size(dim)
    index = index.reshape(list(index.shape) + [1] * (src.dim() - index.dim())).expand(shape)
    return write_output(out, src.gather(dim, index))


segment_add_coo = segment_sum_coo
