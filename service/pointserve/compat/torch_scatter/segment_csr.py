"""`torch_scatter.segment_csr`: segments between the offsets on the last axis of `indptr`."""

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.torch_scatter.conventions import (
    Selection,
    check_reduction,
    compact_index,
    convert_argmax,
    reduce_groups,
    run_selection,
    select_ignoring_nan,
    write_output,
)
from pointserve.compat.torch_scatter.segment_coo import gather_coo
from pointserve.compat.torch_scatter.utils import broadcast

__all__ = [
    "gather_csr",
    "segment_add_csr",
    "segment_csr",
    "segment_max_csr",
    "segment_mean_csr",
    "segment_min_csr",
    "segment_sum_csr",
]


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce each segment of `src`. An empty segment gives 0. A given `out` is overwritten."""
    return write_output(out, _reduce_segments(src, indptr, reduce))


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Return each segment's sum."""
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Return each segment's mean. An integer mean is rounded toward zero."""
    return segment_csr(src, indptr, out, "mean")


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each segment's maximum and its index, as `scatter_max` does."""
    return _select_with_indices(src, indptr, out, "max")


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each segment's minimum and its index, as `scatter_min` does."""
    return _select_with_indices(src, indptr, out, "min")


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeat each segment's value in `src` over that segment's entries."""
    dim = indptr.dim() - 1
    if out is not None:
        entry_count = out.size(dim)
    else:
        entry_count = int(indptr.max()) if indptr.numel() > 0 else 0
    if src.size(dim) != _count_segments(indptr):
        raise ValueError(
            f"src has size {src.size(dim)} at axis {dim}; expected {_count_segments(indptr)}, "
            "the number of segments in indptr"
        )
    index = _expand_offsets(indptr, entry_count)
    if not index.numel() or index.min() >= 0:
        return gather_coo(src, index, out)
    values = gather_coo(src, index.clamp(min=0))
    is_inside = broadcast(index >= 0, values, dim)
    if out is None:
        return values.masked_fill(~is_inside, 0)
    return write_output(out, values.where(is_inside, out))


segment_add_csr = segment_sum_csr


def _reduce_segments(src: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    check_reduction(reduce)
    if reduce in ("max", "min"):
        return _select_in_segments(src, indptr, reduce, with_indices=False)[0]
    if _is_offset_vector(indptr) and src.is_floating_point():
        return pt.segment_csr(src, indptr, reduce="mean" if reduce == "mean" else "sum").out
    dim = indptr.dim() - 1
    index = _expand_offsets(indptr, src.shape[dim])
    return reduce_groups(src, index, dim, None, _count_segments(indptr), reduce, "trunc")


def _select_with_indices(
    src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str
) -> tuple[Tensor, Tensor]:
    values, argmax = _select_in_segments(src, indptr, reduce, with_indices=True)
    return write_output(out, values), convert_argmax(argmax, src.shape[indptr.dim() - 1])


def _select_in_segments(src: Tensor, indptr: Tensor, reduce: str, with_indices: bool) -> Selection:
    def select(entries: Tensor) -> Selection:
        if _is_offset_vector(indptr):
            result = pt.segment_csr(
                entries,
                indptr,
                reduce="max" if is_max else "min",
                outputs=None if with_indices else ["out"],
            )
            return result.out, result.argmax
        dim = indptr.dim() - 1
        index = compact_index(_expand_offsets(indptr, src.shape[dim]), src, dim)
        return run_selection(
            entries, index, dim, None, _count_segments(indptr), reduce, with_indices
        )

    is_max = reduce == "max"
    # Unlike a scatter, a non-empty segment keeps the initial value: the dtype's finite limit.
    limit = torch.finfo(src.dtype).max if src.is_floating_point() else 0
    return select_ignoring_nan(select, src, reduce, -limit if is_max else limit)


def _is_offset_vector(indptr: Tensor) -> bool:
    return indptr.dim() == 1 and len(indptr) > 0


def _count_segments(indptr: Tensor) -> int:
    return max(indptr.size(-1) - 1, 0)


def _expand_offsets(indptr: Tensor, entry_count: int) -> Tensor:
    """Return the segment of each of `entry_count` entries, or -1 outside every segment."""
    if ((indptr < 0) | (indptr > entry_count)).any() or (indptr.diff() < 0).any():
        raise ValueError(f"indptr must be non-decreasing offsets from 0 to {entry_count}")
    # An entry's segment is the number of offsets up to it, minus 1.
    counts = indptr.new_zeros(*indptr.shape[:-1], entry_count + 1)
    counts.scatter_add_(-1, indptr.long(), torch.ones_like(indptr))
    index = counts[..., :-1].cumsum(-1).sub_(1)
    return index.masked_fill_(index == _count_segments(indptr), -1)
