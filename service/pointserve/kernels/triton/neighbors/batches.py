"""Sample offsets, and their constraint."""

import torch
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.device import DEVICE
from pointserve.kernels.triton.launch import read_sizes, register_kernel, reserve
from pointserve.operators.neighbors.primitives import batches


@register_kernel(batches.require_offset_range)
def require_offset_range(run: Run, name: str, ptr: Tensor, row_count: int) -> Tensor:
    return (ptr[0] != 0) | (ptr[-1] != row_count)


@register_kernel(batches.compute_offsets)
def compute_offsets(run: Run, batch: Tensor | None, row_count: int, sample_count: int) -> Tensor:
    if batch is None:
        if not row_count:
            return torch.zeros(2, dtype=torch.int32, device=DEVICE.torch_device)
        # Unlike `torch.tensor`, this copies nothing from the host.
        stop = row_count + 1
        return torch.arange(0, stop, row_count, dtype=torch.int32, device=DEVICE.torch_device)
    reserve(run, sample_count + 1, torch.int32, copies=2)
    ids = torch.arange(sample_count + 1, dtype=torch.int32, device=batch.device)
    return torch.searchsorted(batch, ids, out_int32=True)


@register_kernel(batches.compute_compact_offsets)
def compute_compact_offsets(run: Run, batch_x: Tensor, batch_y: Tensor) -> tuple[Tensor, Tensor]:
    row_count = len(batch_x) + len(batch_y)
    last_ids = read_sizes(run, *(batch[-1] for batch in (batch_x, batch_y) if len(batch)))
    sample_count = max(last_ids, default=-1) + 1
    # An unused id gives an empty sample, which costs less than a sort unless there are many.
    if sample_count > row_count:
        reserve(run, row_count, torch.int64, copies=3)
        ids = torch.cat([batch_x, batch_y]).sort().values
        batch_x, batch_y = (
            torch.searchsorted(ids, batch, out_int32=True) for batch in (batch_x, batch_y)
        )
        sample_count = row_count
    ptr_x, ptr_y = (
        compute_offsets(run, batch, len(batch), sample_count) for batch in (batch_x, batch_y)
    )
    return ptr_x, ptr_y
