"""Scatters and their gradients: torch_scatter, plain torch, and NumPy's `take`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.agreement import Array, compute_row_keys, match_outputs
from benchmarks.peers.registry import (
    LazyModule,
    Variant,
    Variants,
    register_peer,
    to_tensors,
    torch,
)

torch_scatter = LazyModule("torch_scatter")

# Takes rows, their group index and the group count, and returns one row per group.
Reduce = Callable[[Any, Any, int], Any]


def _index_add(src: Any, index: Any, size: int) -> Any:
    return src.new_zeros(size, src.shape[1]).index_add_(0, index, src)


def _scatter_add(src: Any, index: Any, size: int) -> Any:
    return src.new_zeros(size, src.shape[1]).scatter_add_(0, index[:, None].expand_as(src), src)


def _scatter_mean(add: Reduce, src: Any, index: Any, size: int) -> Any:
    return add(src, index, size).div_(torch.bincount(index, minlength=size).clamp_(min=1)[:, None])


def reduce_max(src: Any, index: Any, size: int) -> Any:
    lowest = src.new_full((size, src.shape[1]), -np.inf)
    return lowest.scatter_reduce_(0, index[:, None].expand_as(src), src, "amax")


def _run_torch_scatter(reduction: str, src: Any, index: Any, size: int) -> Any:
    return torch_scatter.scatter(src, index, 0, dim_size=size, reduce=reduction)


REDUCERS: dict[str, dict[str, list[Reduce]]] = {
    "torch": {
        "sum": [_index_add, _scatter_add],
        "mean": [partial(_scatter_mean, _index_add), partial(_scatter_mean, _scatter_add)],
        "max": [reduce_max],
    },
    "torch_scatter": {
        reduction: [partial(_run_torch_scatter, reduction)] for reduction in ("sum", "mean", "max")
    },
}


def _prepare_scatter(reducers: list[Reduce], src: Array, index: Array, dim_size: int) -> Variants:
    rows, groups = to_tensors(src, index)
    for reduce in reducers:
        yield Variant(partial(reduce, rows, groups, dim_size), match_outputs("out"))


def _prepare_dynamic_scatter(
    library: str, feats: Array, coors: Array, reduce_type: str
) -> Variants:
    # `unique` is far slower on rows than on keys, whose computation is not timed.
    src, keys = to_tensors(feats, compute_row_keys(coors))

    def run_peer(reduce: Reduce) -> tuple[Any, Any]:
        voxels, index = torch.unique(keys, return_inverse=True)
        return reduce(src, index, len(voxels)), index

    for reduce in REDUCERS[library][reduce_type]:
        yield Variant(partial(run_peer, reduce), match_outputs("voxel_feats", "point_to_voxel"))


for _library, _reducers in REDUCERS.items():
    register_peer(_library, "scatter_add")(partial(_prepare_scatter, _reducers["sum"]))
    register_peer(_library, "scatter_mean")(partial(_prepare_scatter, _reducers["mean"]))
    register_peer(_library, "dynamic_scatter")(partial(_prepare_dynamic_scatter, _library))


@register_peer("torch_scatter", "scatter_max")
def _prepare_scatter_max(src: Array, index: Array, dim_size: int) -> Variants:
    run_peer = partial(torch_scatter.scatter_max, *to_tensors(src, index), 0, dim_size=dim_size)
    yield Variant(run_peer, match_outputs("out", "argmax"))


@register_peer("torch_scatter", "scatter_min")
def _prepare_scatter_min(src: Array, index: Array, dim_size: int) -> Variants:
    run_peer = partial(torch_scatter.scatter_min, *to_tensors(src, index), 0, dim_size=dim_size)
    yield Variant(run_peer, match_outputs("out", "argmin"))


@register_peer("torch_scatter", "scatter_softmax")
def _prepare_softmax(src: Array, index: Array) -> Variants:
    run_peer = partial(torch_scatter.scatter_softmax, *to_tensors(src, index), 0)
    yield Variant(run_peer, match_outputs("out"))


def _compute_gradient(out: Any, source: Any, grad: Any) -> Any:
    return torch.autograd.grad(out, source, grad, retain_graph=True)[0]


@register_peer("torch_scatter", "scatter_softmax_grad")
def _prepare_softmax_grad(grad_out: Array, out: Array, index: Array) -> Variants:
    grad, logits, groups = to_tensors(grad_out, np.log(out), index)
    softmax = torch_scatter.scatter_softmax(logits.requires_grad_(), groups, 0)
    yield Variant(partial(_compute_gradient, softmax, logits, grad), match_outputs("grad_in"))


@register_peer("torch_scatter", "segment_csr")
def _prepare_segment_csr(src: Array, ptr: Array, reduce: str) -> Variants:
    run_peer = partial(torch_scatter.segment_csr, *to_tensors(src, ptr), reduce=reduce)
    yield Variant(run_peer, match_outputs("out"))


@register_peer("torch_scatter", "segment_csr_grad")
def _prepare_segment_csr_grad(grad_out: Array, src: Array, ptr: Array, reduce: str) -> Variants:
    grad, rows, offsets = to_tensors(grad_out, src, ptr)
    out = torch_scatter.segment_csr(rows.requires_grad_(), offsets, reduce=reduce)
    yield Variant(partial(_compute_gradient, out, rows, grad), match_outputs("grad_src"))


@register_peer("torch", "unique_voxel")
def _prepare_unique(coors: Array) -> Variants:
    """The peer gets packed keys, whose computation is not timed, and computes no `rank`."""
    [keys] = to_tensors(compute_row_keys(coors))
    yield Variant(
        lambda: torch.unique(keys, return_inverse=True, return_counts=True)[1:],
        match_outputs("point_to_voxel", "count"),
    )


@register_peer("torch", "scatter_add_grad")
def _prepare_add_grad(grad_out: Array, index: Array) -> Variants:
    grad, groups = to_tensors(grad_out, index)
    yield Variant(partial(grad.index_select, 0, groups), match_outputs("grad_in"))


@register_peer("torch", "scatter_out_grad")
def _prepare_out_grad(grad_out: Array, argmax: Array) -> Variants:
    grad, rows = to_tensors(grad_out, argmax)
    yield Variant(lambda: grad.masked_fill(rows >= 0, 0), match_outputs("grad_in"))


def _reshape_per_row(count: Any, grad: Any) -> Any:
    return count.reshape(-1, *[1] * (grad.ndim - 1))


@register_peer("torch", "scatter_mean_grad")
def _prepare_torch_mean_grad(
    grad_out: Array, index: Array, count: Array, name: str = "grad_in"
) -> Variants:
    grad, rows, sizes = to_tensors(grad_out, index, _reshape_per_row(count, grad_out))
    yield Variant(lambda: (grad / sizes.clamp(min=1)).index_select(0, rows), match_outputs(name))
    yield Variant(lambda: (grad / sizes.clamp(min=1))[rows], match_outputs(name))


@register_peer("NumPy take", "scatter_mean_grad")
def _prepare_take_mean_grad(
    grad_out: Array, index: Array, count: Array, name: str = "grad_in"
) -> Variants:
    rows, sizes = index.astype(np.intp), _reshape_per_row(count, grad_out)
    yield Variant(lambda: (grad_out / np.maximum(sizes, 1)).take(rows, axis=0), match_outputs(name))


@register_peer("torch", "scatter_max_grad")
def _prepare_max_grad(grad_out: Array, argmax: Array, size: int, name: str = "grad_in") -> Variants:
    grad, rows = to_tensors(grad_out, argmax)
    yield Variant(
        lambda: grad.new_zeros(size, grad.shape[1]).scatter_(0, rows, grad), match_outputs(name)
    )


@register_peer("torch", "dynamic_scatter_grad")
def _prepare_dynamic_scatter_grad(
    grad_voxel_feats: Array, point_to_voxel: Array, reduce_type: str, argmax: Any = None
) -> Variants:
    if reduce_type == "max":
        return _prepare_max_grad(grad_voxel_feats, argmax, len(point_to_voxel), "grad_feats")
    count = np.bincount(point_to_voxel).astype(grad_voxel_feats.dtype)
    return _prepare_torch_mean_grad(grad_voxel_feats, point_to_voxel, count, "grad_feats")


@register_peer("torch", "roiaware_maxpool3d_grad")
def _prepare_roi_max_grad(argmax: Array, grad_out: Array, npoints: int) -> Variants:
    """The index conversion is timed, since each call needs it. Row 0 receives the empty cells."""
    channels = grad_out.shape[-1]
    grad, rows = (torch.from_numpy(a).view(-1, channels) for a in (grad_out, argmax))
    yield Variant(
        lambda: grad.new_zeros(npoints + 1, channels).scatter_add_(0, rows.long().add_(1), grad)[
            1:
        ],
        match_outputs("grad_in"),
    )
