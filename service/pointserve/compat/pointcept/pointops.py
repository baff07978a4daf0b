"""`pointops`. An `offset` [B] is the end row of each sample, and indices are global and int32."""

import torch
from torch import Tensor
from torch.nn.functional import pad

import pointserve.torch as pt
from pointserve.compat.placeholders import create_placeholder
from pointserve.compat.stacked_batches import gather_rows

__all__ = [
    "aggregation",
    "attention_fusion_step",
    "attention_relation_step",
    "ball_query",
    "ball_query_and_group",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "grouping2",
    "interpolation",
    "interpolation2",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
    "query_and_group",
    "random_ball_query",
    "subtraction",
]

KNOWN_DIFFERENCES = {
    "pointops": "It is provided only if the real one is not installed. Ties go to the lowest row.",
    "interpolation": (
        "In a sample of fewer than `k` points, a missing neighbor adds nothing. The original adds "
        "the last row of `feat`, with a weight of about 1e-5."
    ),
}

# The squared distance of a missing neighbor.
_KNN_PADDING = 1e10


def knn_query(
    nsample: int,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the rows and distances [M, nsample] of the nearest points, padded with -1 and 1e5."""
    if new_xyz is None or new_offset is None:
        new_xyz, new_offset = xyz, offset
    offsets = pad(offset, (1, 0)), pad(new_offset, (1, 0))
    nearest = pt.knn(xyz.detach(), new_xyz.detach(), *offsets, k=nsample)
    return nearest.indices, nearest.dist2.clamp_(max=_KNN_PADDING).sqrt_()


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """Return the rows of each sample's picks, which end at `new_offset`."""
    counts = pad(new_offset, (1, 0)).diff()
    return pt.furthest_point_sampling(
        xyz.detach(), pad(offset, (1, 0)), counts=counts, allow_repeats=True
    ).indices


def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    """Return the rows `idx` [M,k] of `feat`, after their offsets from the query if `with_xyz`."""
    features = gather_rows(feat, idx)
    if not with_xyz:
        return features
    offsets = gather_rows(xyz, idx) - (xyz if new_xyz is None else new_xyz)[:, None]
    return torch.cat([offsets.masked_fill_(idx[..., None] < 0, 0), features], -1)


def grouping2(input: Tensor, idx: Tensor, /) -> Tensor:
    return gather_rows(input, idx)


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `grouping` of the nearest points, or of `idx` if it is given, and the rows."""
    if idx is None:
        if nsample is None or offset is None:
            raise ValueError("nsample and offset are required if idx is None")
        idx, _ = knn_query(nsample, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """Return the mean of the `k` nearest points' `feat`, weighted by inverse distance."""
    rows, distances = knn_query(k, xyz, offset, new_xyz, new_offset)
    weights = (distances + 1e-8).reciprocal()
    return pt.three_interpolate(feat, rows, weights / weights.sum(1, keepdim=True)).out


def offset2batch(offset: Tensor) -> Tensor:
    return torch.repeat_interleave(pad(offset.long(), (1, 0)).diff())


def batch2offset(batch: Tensor) -> Tensor:
    return batch.bincount().cumsum(0).int()


interpolation2 = interpolation

# No model in Pointcept calls these.
aggregation = create_placeholder("pointops.aggregation")
attention_fusion_step = create_placeholder("pointops.attention_fusion_step")
attention_relation_step = create_placeholder("pointops.attention_relation_step")
ball_query = create_placeholder("pointops.ball_query")
ball_query_and_group = create_placeholder("pointops.ball_query_and_group")
query_and_group = create_placeholder("pointops.query_and_group")
random_ball_query = create_placeholder("pointops.random_ball_query")
subtraction = create_placeholder("pointops.subtraction")
