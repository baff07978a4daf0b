"""The scatters in plain torch. Its float sums use atomics, unless determinism is requested."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.peers import Peer, register_peer

Outputs = Mapping[str, Tensor]


@lru_cache(maxsize=1)
def to_int64(index: Tensor) -> Tensor:
    """Convert an index outside the timed calls, since a torch program would hold it as int64."""
    return index.long()


def _reduce_rows(src: Tensor, index: Tensor, group_count: int, reduction: str) -> Tensor:
    out = src.new_zeros(group_count, src.shape[1])
    if reduction == "sum":
        return out.index_add_(0, index, src)
    if reduction == "mean":
        count = src.new_zeros(group_count).index_add_(0, index, src.new_ones(len(index)))
        return out.index_add_(0, index, src).div_(count.clamp_min_(1)[:, None])
    expanded = index[:, None].expand_as(src)
    return out.scatter_reduce_(0, expanded, src, f"a{reduction}", include_self=False)


def _run_scatter(reduction: str, src: Tensor, index: Tensor, dim_size: int) -> Outputs:
    """Unlike our operators, this computes no argmax."""
    return {"out": _reduce_rows(src, to_int64(index), dim_size, reduction)}


def _run_deterministically(peer: Peer, **arguments: Any) -> Outputs:
    torch.use_deterministic_algorithms(True)
    try:
        return peer(**arguments)
    finally:
        torch.use_deterministic_algorithms(False)


for _name, _reduction in {"add": "sum", "mean": "mean", "max": "max", "min": "min"}.items():
    _peer = register_peer("torch", f"scatter_{_name}")(partial(_run_scatter, _reduction))
    if _reduction in ("sum", "mean"):
        _deterministic_peer = partial(_run_deterministically, _peer)
        register_peer("deterministic torch", f"scatter_{_name}")(_deterministic_peer)


def pack_coordinates(coors: Tensor) -> Tensor:
    """Return one key per row, with 15 bits per column: `unique` is much slower on rows."""
    shifts = torch.arange(15 * (coors.shape[1] - 1), -1, -15, device=coors.device)
    return (coors << shifts).sum(1)


def _find_unique_voxels(coors: Tensor) -> dict[str, Tensor]:
    keys, inverse, count = pack_coordinates(coors).unique(return_inverse=True, return_counts=True)
    voxel_coors = coors.new_empty(len(keys), coors.shape[1]).index_copy_(0, inverse, coors)
    return {"voxel_coors": voxel_coors, "point_to_voxel": inverse, "count": count}


def rank_within_groups(index: Tensor, count: Tensor) -> Tensor:
    sorted_index, order = index.sort(stable=True)
    ranks = torch.arange(len(index), device=index.device) - (count.cumsum(0) - count)[sorted_index]
    return torch.empty_like(ranks).index_copy_(0, order, ranks)


@register_peer("torch", "unique_voxel")
def _run_unique_voxel(coors: Tensor) -> Outputs:
    voxels = _find_unique_voxels(coors)
    return {**voxels, "rank": rank_within_groups(voxels["point_to_voxel"], voxels["count"])}


@register_peer("torch", "dynamic_scatter")
def _run_dynamic_scatter(feats: Tensor, coors: Tensor, reduce_type: str) -> Outputs:
    voxels = _find_unique_voxels(coors)
    groups = voxels["point_to_voxel"], len(voxels["count"])
    return {**voxels, "voxel_feats": _reduce_rows(feats, *groups, reduce_type)}


@register_peer("torch", "scatter_add_grad")
@register_peer("torch", "scatter_mean_grad")
def _run_gather(grad_out: Tensor, index: Tensor, count: Tensor | None = None) -> Outputs:
    if count is not None:
        grad_out = grad_out / count.clamp_min(1).view(-1, *[1] * (grad_out.ndim - 1))
    return {"grad_in": grad_out.index_select(0, index)}


@register_peer("torch", "scatter_max_grad")
def _run_scatter_max_grad(grad_out: Tensor, argmax: Tensor, size: int) -> Outputs:
    grad_in = grad_out.new_zeros(size, grad_out.shape[1])
    return {"grad_in": grad_in.scatter_(0, to_int64(argmax), grad_out)}


@register_peer("torch", "scatter_softmax")
def _run_scatter_softmax(src: Tensor, index: Tensor) -> Outputs:
    index = to_int64(index)
    group_count = int(index.max()) + 1
    exponentials = (src - _reduce_rows(src, index, group_count, "max")[index]).exp_()
    return {"out": exponentials / _reduce_rows(exponentials, index, group_count, "sum")[index]}


@register_peer("torch", "segment_csr")
def _run_segment_csr(src: Tensor, ptr: Tensor, reduce: str) -> Outputs:
    return {"out": torch.segment_reduce(src, reduce, offsets=ptr)}
