"""Finding the output sites that the input sites reach."""

from typing import Any

import torch
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.launch import allocate_flag, read_sizes, register_kernel, reserve
from pointserve.kernels.triton.sparse_conv.bitmap import find_outputs_in_bitmap
from pointserve.kernels.triton.sparse_conv.candidates import describe_reach, list_candidates
from pointserve.kernels.triton.sparse_conv.sorting import sort_sites
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.geometry import Geometry
from pointserve.operators.sparse_conv.windows import check_count


class _SortedCandidates:
    """The rows of `list_candidates`, sorted and numbered by output in one synchronization."""

    def __init__(self, run: Run, rows: Tensor) -> None:
        check_count("pairs of an input and an output", len(rows))
        self.columns, self.order, _ = sort_sites(run, rows)
        reserve(run, len(rows), torch.int64, copies=8)
        is_valid = self.columns[0] >= 0
        self.is_first = is_valid.clone()
        self.is_first[1:] &= (self.columns[:, 1:] != self.columns[:, :-1]).any(0)
        self.output_count, self.pair_count = read_sizes(run, self.is_first.sum(), is_valid.sum())

    def gather_outputs(self, axis_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the distinct outputs' indices, columns and order."""
        columns = self.columns.index_select(1, _find_true(self.is_first, self.output_count))
        used_columns = columns if axis_count == 3 else torch.cat([columns[:1], columns[2:]])
        order = torch.arange(self.output_count, dtype=torch.int32, device=columns.device)
        return used_columns.T.clone(memory_format=torch.contiguous_format), columns, order

    def compute_output_index(self) -> Tensor:
        """Return each candidate's output, or -1. Those without an output are sorted first."""
        ranks = self.is_first.cumsum(0, dtype=torch.int32) - 1
        return torch.empty_like(ranks).index_copy_(0, self.order.long(), ranks)


@register_kernel(primitives.compute_output_coordinates)
def compute_output_coordinates(
    run: Run, columns: Tensor, geometry: Geometry, out_shape: tuple[int, ...], transposed: bool
) -> Any:
    reach = describe_reach(geometry, out_shape, transposed)
    if (outputs := find_outputs_in_bitmap(run, columns, reach, out_shape)) is None:
        rows, _ = list_candidates(run, columns, reach)
        outputs = _SortedCandidates(run, rows).gather_outputs(len(out_shape))
    return _wrap_outputs(run, *outputs)


@register_kernel(primitives.list_pairs)
def list_pairs(
    run: Run, indices: Tensor, geometry: Geometry, out_shape: tuple[int, ...], as_slots: bool
) -> Any:
    reserve(run, (4, len(indices)), torch.int32, copies=2)
    batch, *coordinates = indices.unbind(1)
    unit_axes = [torch.zeros_like(batch)] if len(coordinates) == 2 else []
    reach = describe_reach(geometry, out_shape, False)
    rows, slots = list_candidates(run, torch.stack([batch, *unit_axes, *coordinates]), reach)
    candidates = _SortedCandidates(run, rows)
    output_index = candidates.compute_output_index()
    valid = _find_true(output_index >= 0, candidates.pair_count)
    sources = slots.index_select(0, valid) if as_slots else valid // reach.candidate_count
    pairs = primitives.Pairs._make((output_index.index_select(0, valid), sources))
    return *_wrap_outputs(run, *candidates.gather_outputs(len(out_shape))), pairs


def _find_true(mask: Tensor, count: int) -> Tensor:
    """Return the int32 indices of the `count` true elements, without a synchronization."""
    ranks = torch.arange(count, dtype=torch.int32, device=mask.device)
    return torch.searchsorted(mask.cumsum(0, dtype=torch.int32), ranks, right=True, out_int32=True)


def _wrap_outputs(run: Run, indices: Tensor, columns: Tensor, order: Tensor) -> tuple[Any, Any]:
    return indices, primitives.SortedSites._make((columns, order, allocate_flag(run)))
