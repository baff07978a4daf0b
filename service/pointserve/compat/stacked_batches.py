"""Batches whose samples are concatenated, and described by their row counts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import pointserve.torch as pt


def compute_stacked_offsets(counts: Tensor) -> Tensor:
    """Return the `ptr` [B+1] of samples that have `counts` [B] rows."""
    return pad(counts.cumsum(0), (1, 0))


def gather_rows(features: Tensor, rows: Tensor) -> Tensor:
    """Return `features[rows]` for floating-point `features` [N, C], with 0 where a row is -1."""
    gathered: Tensor = _GatherRows.apply(features, rows.flatten())
    return gathered.view(*rows.shape, features.shape[1])


def look_up_rows(table: Tensor, indices: Tensor, padding: int) -> Tensor:
    """Return `table[indices]` for an integer `table` [N], with `padding` where an index is -1."""
    return pad(table, (0, 1), value=padding)[indices]


class _GatherRows(torch.autograd.Function):
    """The adjoint of `scatter_add`."""

    @staticmethod
    def forward(context: Any, features: Tensor, rows: Tensor) -> Tensor:
        context.save_for_backward(rows)
        context.row_count = len(features)
        return pt.scatter_add_grad(features, rows).grad_in

    @staticmethod
    def backward(context: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        [rows] = context.saved_tensors
        return pt.scatter_add(grad_out, rows, dim_size=context.row_count).out, None
