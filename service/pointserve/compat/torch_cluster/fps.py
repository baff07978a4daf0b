"""`torch_cluster.fps`."""

import torch
from torch import Tensor

import pointserve.torch as pt
from pointserve.compat.torch_cluster.conventions import check_batches, to_point_rows

__all__ = ["fps"]


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """Return the global indices of ceil(`ratio` * n) furthest points from each sample of n points.

    `ratio` defaults to 0.5, and may have one entry per sample. `ptr` takes precedence over `batch`.
    """
    if ptr is None and batch is not None:
        check_batches(batch, batch, batch_size)
        offsets, sizes = None, batch.bincount(minlength=batch_size or 0)
    else:
        offsets = torch.as_tensor([0, len(src)] if ptr is None else ptr, device=src.device)
        batch, sizes = None, offsets.diff()
    if not isinstance(ratio, Tensor):
        ratio_dtype = src.dtype if src.is_floating_point() else torch.float32
        ratio = src.new_tensor(0.5 if ratio is None else ratio, dtype=ratio_dtype)
    # The original multiplies in float32, and its rounding decides the count.
    counts = (sizes.float() * ratio).ceil().long()
    start = None
    if random_start:
        local_start = (torch.rand_like(sizes, dtype=torch.float64) * sizes).long()
        start = (sizes.cumsum(0) - sizes + local_start).masked_fill(sizes == 0, -1)
    result = pt.furthest_point_sampling(
        to_point_rows(src), offsets, batch, counts, start, allow_repeats=True
    )
    return result.indices.long()
