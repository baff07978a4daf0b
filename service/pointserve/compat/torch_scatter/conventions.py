"""torch_scatter's dtypes, sentinels and `out` semantics on top of the scatter operators."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.torch_scatter.utils import broadcast
from pointserve.core.arrays import INT32_MAX

# The maxima or minima, and their int32 indices if those were requested.
type Selection = tuple[Tensor, Tensor | None]


def reduce_groups(
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    dim_size: int | None,
    reduce: str,
    rounding_mode: str = "floor",
) -> Tensor:
    """Return the reduction `reduce` along `dim`. `rounding_mode` applies to an integer mean."""
    if reduce in ("max", "min"):
        return write_output(
            out, _select_along_axis(src, index, dim, out, dim_size, reduce, with_indices=False)[0]
        )
    check_reduction(reduce)
    index = compact_index(index, src, dim)
    dim_size = dim_size if out is None else None
    if reduce == "mean" and src.is_floating_point():
        values = pt.scatter_mean(src, index, out, dim=dim, dim_size=dim_size).out
    else:
        values = pt.scatter_add(src, index, out, dim=dim, dim_size=dim_size).out
        if reduce == "mean":
            sizes = compute_group_sizes(src, index, dim, values.shape[dim])
            values = values.div(sizes.clamp(min=1), rounding_mode=rounding_mode)
    return write_output(out, values.to(src.dtype))


def select_in_groups(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    """Return each group's "max" or "min", and its index along `dim`."""
    values, argmax = _select_along_axis(src, index, dim, out, dim_size, reduce, with_indices=True)
    return write_output(out, values), convert_argmax(argmax, src.shape[dim])


def count_groups(index: Tensor) -> int:
    return int(index.max()) + 1 if index.numel() else 0


def compute_group_sizes(src: Tensor, index: Tensor, dim: int, group_count: int) -> Tensor:
    """Return the int64 group sizes, in a shape that broadcasts against the reduction of `src`."""
    index = _collapse_broadcast_axes(broadcast(index, src, dim), dim)
    return pt.scatter_add(torch.ones_like(index), index, dim=dim, dim_size=group_count).out


def check_reduction(reduce: str) -> None:
    if reduce not in ("sum", "add", "mean", "min", "max"):
        raise ValueError(f'reduce is {reduce!r}; expected "sum", "add", "mean", "min" or "max"')


def compact_index(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """Return `index` without the repetition of `expand`, so that it has one entry per row."""
    if index.shape == (src.shape[dim],):
        return index
    return _collapse_broadcast_axes(broadcast(index, src, dim), dim)


def _collapse_broadcast_axes(index: Tensor, dim: int) -> Tensor:
    is_broadcast = [stride == 0 for stride in index.stride()]
    is_broadcast[dim] = False
    return index[tuple(slice(1 if flag else None) for flag in is_broadcast)]


def select_ignoring_nan(
    select: Callable[[Tensor], Selection],
    src: Tensor,
    reduce: str,
    fill_value: float | None,
) -> Selection:
    """Return `select(src)`, the values and indices of a "max" or "min", as if `src` had no NaN.

    torch_scatter starts from the dtype's finite limit. A group in which no entry beats that limit
    gets `fill_value` and the index -1, unless `fill_value` is None.
    """
    values, argmax = select(src)
    if not src.is_floating_point() or not values.numel():
        return values, argmax
    limit = torch.finfo(src.dtype).max
    # The result is smaller than `src`, so the common case is detected there.
    if all(abs(float(bound)) < limit for bound in torch.aminmax(values.detach())):
        return values, argmax
    sign = 1 if reduce == "max" else -1
    values, argmax = select(src.masked_fill(src.isnan(), -sign * math.inf))
    if fill_value is None:
        return values, argmax
    is_unselected = sign * values <= -limit
    if argmax is not None:
        argmax = argmax.masked_fill(is_unselected, -1)
    return values.masked_fill(is_unselected, fill_value), argmax


def convert_argmax(argmax: Tensor | None, source_size: int) -> Tensor:
    """Return `argmax` as int64, with `source_size` in place of -1."""
    assert argmax is not None
    # Without its sign bit, -1 is the largest int32. This is faster than a masked fill.
    return (argmax & INT32_MAX).clamp_(max=source_size).long()


def write_output(out: Tensor | None, values: Tensor) -> Tensor:
    """Copy `values` into `out` and return it, or return `values` if `out` is None."""
    if out is None:
        return values
    if out.shape != values.shape:
        raise ValueError(f"out has shape {list(out.shape)}; expected {list(values.shape)}")
    return out.copy_(values)


def _select_along_axis(
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    dim_size: int | None,
    reduce: str,
    with_indices: bool,
) -> Selection:
    index = compact_index(index, src, dim)
    dim_size = dim_size if out is None else None

    def select(entries: Tensor) -> Selection:
        return run_selection(entries, index, dim, out, dim_size, reduce, with_indices)

    return select_ignoring_nan(select, src, reduce, 0 if out is None else None)


def run_selection(
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    dim_size: int | None,
    reduce: str,
    with_indices: bool,
) -> Selection:
    """Return the unconverted outputs of the operator `scatter_max` or `scatter_min`."""
    outputs = None if with_indices else ["out"]
    if reduce == "max":
        maxima = pt.scatter_max(src, index, out, dim=dim, dim_size=dim_size, outputs=outputs)
        return maxima.out, maxima.argmax
    minima = pt.scatter_min(src, index, out, dim=dim, dim_size=dim_size, outputs=outputs)
    return minima.out, minima.argmin
