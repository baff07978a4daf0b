"""Rulebooks as lists of slots, in torch operations."""

from typing import Any

import torch
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.launch import allocate_filled, register_kernel, reserve
from pointserve.operators.sparse_conv import primitives


@register_kernel(primitives.require_distinct_slots)
def require_distinct_slots(run: Run, name: str, slots: Tensor, ends: Tensor) -> Tensor:
    targets, _ = _locate_slots(run, slots, ends)
    counts = allocate_filled(run, len(slots) + 1, 0, torch.int32)
    return (counts.index_add_(0, targets, torch.ones_like(slots))[:-1] > 1).any()


@register_kernel(primitives.list_slots)
def list_slots(run: Run, pairs: Any, output_count: int, slot_count: int) -> tuple[Tensor, Tensor]:
    group_index = allocate_filled(run, slot_count, 0, torch.int32)
    reserve(run, slot_count, torch.int64, copies=4)
    group_index.index_copy_(0, pairs.sources.long(), pairs.output_index + 1)
    sorted_index, slots = group_index.sort(stable=True)
    groups = torch.arange(output_count + 1, dtype=torch.int32, device=slots.device)
    return torch.searchsorted(sorted_index, groups, right=True, out_int32=True), slots.int()


@register_kernel(primitives.scatter_to_slots, accepts_half=True)
def scatter_to_slots(run: Run, features: Tensor, ends: Tensor, slots: Tensor) -> Tensor:
    row_count, channel_count = features.shape
    targets, rows = _locate_slots(run, slots, ends)
    # An unused slot reads an extra row of zeros.
    sources = allocate_filled(run, len(slots) + 1, row_count, torch.int64)
    reserve(run, (row_count + 1 + len(slots), channel_count), features.dtype)
    padded = torch.cat([features, features.new_zeros(1, channel_count)])
    return padded.index_select(0, sources.index_copy_(0, targets, rows)[:-1])


def _locate_slots(run: Run, slots: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Return `slots`, with len(slots) for each unused or invalid entry, and each entry's group."""
    reserve(run, len(slots), torch.int64, copies=4)
    positions = torch.arange(len(slots), dtype=ends.dtype, device=slots.device)
    rows = torch.searchsorted(ends, positions, right=True) - 1
    is_used = (rows >= 0) & (rows < len(ends) - 1) & (slots >= 0) & (slots < len(slots))
    return torch.where(is_used, slots.long(), len(slots)), rows
