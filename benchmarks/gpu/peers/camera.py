"""Camera-to-BEV operators in plain torch. For a gradient, the forward pass is not timed."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.peers import register_peer
from benchmarks.gpu.peers.scatter import Outputs
from benchmarks.peers import PEERS
from pointserve.operators import OPERATORS

Forward = Callable[..., Tensor]


def _attend_with_grid_sample(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    maps = value.permute(0, 2, 3, 1).flatten(0, 1)
    grids = (2 * sampling_locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    weights = attention_weights.transpose(1, 2).flatten(0, 1)[:, None].unbind(3)
    levels = zip(spatial_shapes.tolist(), level_start_index.tolist(), grids, weights, strict=True)
    total: Any = 0
    for (height, width), start, grid, weight in levels:
        level_map = maps[..., start : start + height * width].unflatten(2, (height, width))
        samples = torch.nn.functional.grid_sample(level_map, grid, align_corners=False)
        total = total + (samples * weight).sum(3)
    return total.view(len(value), -1, total.shape[2]).transpose(1, 2).contiguous()


def _run_forward(forward: Forward, **arguments: Any) -> Outputs:
    return {"out": forward(**arguments)}


@lru_cache(maxsize=1)
def _record_forward(
    forward: Forward, names: tuple[str, ...], **arguments: Any
) -> tuple[Tensor, list[Tensor]]:
    leaves = {name: arguments[name].detach().requires_grad_() for name in names}
    return forward(**arguments | leaves), list(leaves.values())


def _run_backward(
    forward: Forward, names: tuple[str, ...], grad_out: Tensor, **arguments: Any
) -> Outputs:
    out, leaves = _record_forward(forward, names, **arguments)
    gradients = torch.autograd.grad(out, leaves, grad_out, retain_graph=True)
    return {f"grad_{name}": gradient for name, gradient in zip(names, gradients, strict=True)}


def _run_cpu_peer(peer_name: str, operator_name: str, **arguments: Any) -> Any:
    """Run a peer of the CPU benchmark that follows its tensors' device."""
    return next(PEERS[operator_name][peer_name](**arguments)).call()


def _register_with_gradient(
    peer_name: str, operator_name: str, forward: Forward | None = None
) -> None:
    forward = forward or partial(_run_cpu_peer, peer_name, operator_name)
    gradient = OPERATORS[f"{operator_name}_grad"]
    names = tuple(name.removeprefix("grad_") for name in gradient.output_names)
    register_peer(peer_name, operator_name)(partial(_run_forward, forward))
    register_peer(peer_name, gradient.name)(partial(_run_backward, forward, names))


_register_with_gradient("grid_sample", "multi_scale_deformable_attn", _attend_with_grid_sample)
_register_with_gradient("grid_sample", "deformable_aggregation")
_register_with_gradient("index_add_", "bev_pool")
_register_with_gradient("embedding_bag", "three_interpolate")
