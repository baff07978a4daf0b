"""Camera-to-BEV operators: mmcv's torch version, `grid_sample`, `embedding_bag` and `index_add_`.

For a gradient, a peer's forward pass is not timed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.agreement import Array, match_outputs
from benchmarks.peers.registry import (
    LazyModule,
    Variant,
    Variants,
    register_peer,
    to_tensors,
    torch,
)

mmcv_attention = LazyModule("mmcv.ops.multi_scale_deform_attn")

_DIFFERENTIABLE_INPUTS = {
    "multi_scale_deformable_attn": ("value", "sampling_locations", "attention_weights"),
    "deformable_aggregation": ("feat", "sampling_locations", "weights"),
    "bev_pool": ("feat", "depth"),
    "three_interpolate": ("features", "weights"),
}


def _prepare(
    forward: Callable[..., Any], names: tuple[str, ...], grad_out: Any = None, **arguments: Any
) -> Variants:
    arguments |= {k: to_tensors(v)[0] for k, v in arguments.items() if isinstance(v, np.ndarray)}
    if grad_out is None:
        yield Variant(partial(forward, **arguments), match_outputs("out"))
        return
    leaves = [arguments[name].requires_grad_() for name in names]
    out, grad = forward(**arguments), torch.from_numpy(grad_out)
    # A location's gradient is discontinuous at a pixel's centre, where rounding selects the side.
    check = match_outputs(*(f"grad_{name}" for name in names), max_mismatch=1e-4)
    yield Variant(lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True), check)


def register_with_gradient(peer_name: str, operator: str) -> Callable[[Any], Any]:
    def register(forward: Any) -> Any:
        prepare = partial(_prepare, forward, _DIFFERENTIABLE_INPUTS[operator])
        register_peer(peer_name, operator, f"{operator}_grad")(prepare)
        return forward

    return register


def _sum_bags(rows: Any, indices: Any, weights: Any, offsets: Any = None) -> Any:
    return torch.nn.functional.embedding_bag(
        indices, rows, offsets, mode="sum", per_sample_weights=weights
    )


def _compute_corners(locations: Any, shapes: Any, starts: Any) -> tuple[Any, Any]:
    """Return the rows and weights of the four corners, on a new last axis."""
    size = shapes.flip(-1)
    pixel = locations * size - 0.5
    origin = pixel.detach().floor()
    cells = origin.int()[..., None] + torch.arange(2, dtype=torch.int32)
    fraction, limit = pixel - origin, size.int()[..., None]
    factors = torch.stack([1 - fraction, fraction], -1) * ((cells >= 0) & (cells < limit))
    x, y = cells.clamp_(min=0).clamp_(max=limit - 1).unbind(-2)
    rows = (starts.int()[..., None] + y * limit[..., 0, :])[..., None] + x[..., None, :]
    return rows.flatten(-2), (factors[..., 1, :, None] * factors[..., 0, None, :]).flatten(-2)


@register_with_gradient("mmcv", "multi_scale_deformable_attn")
def _attend_with_mmcv(
    value: Any, spatial_shapes: Any, sampling_locations: Any, attention_weights: Any, **_: Any
) -> Any:
    attend = mmcv_attention.multi_scale_deformable_attn_pytorch
    return attend(value, spatial_shapes, sampling_locations, attention_weights)


@register_with_gradient("embedding_bag", "multi_scale_deformable_attn")
def _attend_with_bags(
    value: Any,
    spatial_shapes: Any,
    level_start_index: Any,
    sampling_locations: Any,
    attention_weights: Any,
) -> Any:
    _, _, head_count, channel_count = value.shape
    heads, outputs = torch.arange(head_count, dtype=torch.int32).view(-1, 1, 1, 1), []
    for maps, locations, weights in zip(value, sampling_locations, attention_weights, strict=True):
        rows, factors = _compute_corners(
            locations, spatial_shapes[:, None], level_start_index[:, None]
        )
        indices = rows.mul_(head_count).add_(heads).flatten(2).flatten(0, 1)
        bag_weights = (factors * weights[..., None]).view_as(indices)
        outputs.append(_sum_bags(maps.view(-1, channel_count), indices, bag_weights))
    return torch.stack(outputs).view(*attention_weights.shape[:2], -1)


def _is_interior(locations: Any) -> Any:
    return ((locations > 0) & (locations < 1)).all(-1)


@register_with_gradient("embedding_bag", "deformable_aggregation")
def _aggregate_with_bags(
    feat: Any, spatial_shapes: Any, scale_start_index: Any, sampling_locations: Any, weights: Any
) -> Any:
    """Only the locations inside an image are expanded. The batch size is 1."""
    anchor_count, group_count = weights.shape[1], weights.shape[5]
    kept = anchors, _, cameras = torch.nonzero(_is_interior(sampling_locations[0]), as_tuple=True)
    locations = sampling_locations[0][kept][:, None]
    rows, factors = _compute_corners(locations, spatial_shapes[cameras], scale_start_index[cameras])
    groups = torch.arange(group_count, dtype=torch.int32).view(-1, 1, 1, 1)
    bag_weights = factors * weights[0][kept].permute(2, 0, 1)[..., None].contiguous()
    starts = torch.searchsorted(anchors.contiguous(), torch.arange(anchor_count)) * rows[0].numel()
    offsets = (starts + groups.view(-1, 1) * rows.numel()).int().flatten()
    table = feat.view(-1, feat.shape[2] // group_count)
    sums = _sum_bags(table, (rows * group_count + groups).flatten(), bag_weights.flatten(), offsets)
    return sums.view(group_count, anchor_count, -1).transpose(0, 1).reshape(1, anchor_count, -1)


@register_with_gradient("grid_sample", "deformable_aggregation")
def _aggregate_with_grid_sample(
    feat: Any, spatial_shapes: Any, scale_start_index: Any, sampling_locations: Any, weights: Any
) -> Any:
    """The method of mmcv's torch version, one level at a time. All cameras have equal shapes."""
    camera_count, group_count = weights.shape[3], weights.shape[5]
    cameras = feat.view(camera_count, -1, feat.shape[2])
    grid = sampling_locations[0].movedim(2, 0) * 2 - 1
    masked = (weights * _is_interior(sampling_locations)[..., None, None])[0].permute(3, 2, 4, 0, 1)
    total = 0
    for (height, width), start, level_weights in zip(
        spatial_shapes[0].tolist(), scale_start_index[0].tolist(), masked, strict=True
    ):
        maps = (
            cameras[:, start : start + height * width].unflatten(1, (height, width)).movedim(3, 1)
        )
        samples = torch.nn.functional.grid_sample(maps, grid, align_corners=False)
        total = total + (samples.unflatten(1, (group_count, -1)) * level_weights[:, :, None]).sum(
            (0, 4)
        )
    return total.flatten(0, 1).T[None]


@register_with_gradient("embedding_bag", "bev_pool")
def _pool_with_bags(
    feat: Any, ranks_bev: Any, depth: Any, ranks_depth: Any, ranks_feat: Any, num_cells: int
) -> Any:
    """It needs sorted ranks."""
    counts = torch.bincount(ranks_bev, minlength=num_cells)
    return _sum_bags(
        feat, ranks_feat, depth.index_select(0, ranks_depth), counts.cumsum(0) - counts
    )


@register_with_gradient("index_add_", "bev_pool")
def _pool_with_index_add(
    feat: Any, ranks_bev: Any, depth: Any, ranks_depth: Any, ranks_feat: Any, num_cells: int
) -> Any:
    rows = feat.index_select(0, ranks_feat) * depth.index_select(0, ranks_depth)[:, None]
    return feat.new_zeros(num_cells, feat.shape[1]).index_add_(0, ranks_bev, rows)


@register_with_gradient("embedding_bag", "three_interpolate")
def _interpolate_with_bags(features: Any, indices: Any, weights: Any) -> Any:
    return _sum_bags(features, indices, weights)


@register_with_gradient("index_add_", "three_interpolate")
def _interpolate_with_index_add(features: Any, indices: Any, weights: Any) -> Any:
    targets = torch.arange(len(indices)).repeat_interleave(indices.shape[1])
    rows = features.index_select(0, indices.flatten()) * weights.view(-1, 1)
    return features.new_zeros(len(indices), features.shape[1]).index_add_(0, targets, rows)


@register_peer("NumPy loop", "draw_gaussian_to_heatmap")
def _prepare_heatmap(centers: Array, radii: Array, labels: Array, shape: Any) -> Variants:
    """One window per object, as detectors draw their targets. Centres lie inside the map."""

    def draw_heatmap() -> Array:
        heatmap = np.zeros(shape, np.float32)
        for (x, y), r, label in zip(centers.tolist(), radii.tolist(), labels.tolist(), strict=True):
            profile = np.exp(-18 * (np.arange(-r, r + 1) / (2 * r + 1)) ** 2)
            window = heatmap[label, max(y - r, 0) : y + r + 1, max(x - r, 0) : x + r + 1]
            rows, columns = profile[max(r - y, 0) :], profile[max(r - x, 0) :]
            np.maximum(
                window, np.outer(rows[: len(window)], columns[: window.shape[1]]), out=window
            )
        return heatmap

    yield Variant(draw_heatmap, match_outputs("heatmap"))
