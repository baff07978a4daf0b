# Generated from the operators' declarations by `make generate`. Do not edit.
from collections.abc import Sequence
from typing import Literal, TypedDict, Unpack

from numpy.typing import ArrayLike

from pointserve.core.operator import Request
from pointserve.core.pipeline import PipelineReply, PipelineRequest
from pointserve.core.results import Result
from pointserve.engine import Engine
from pointserve.operators.boxes.declarations import BoxesIou, Nms, PointsInBoxes
from pointserve.operators.glue.declarations import Linear, Out
from pointserve.operators.neighbors.declarations import BallQuery, Knn, Radius, Sampled
from pointserve.operators.roi_pool.declarations import RoiawarePool, RoiawarePoolGrad
from pointserve.operators.scatter.declarations import (
    DynamicScatter,
    DynamicScatterGrad,
    ScatterAdd,
    ScatterGrad,
    ScatterMax,
    ScatterMean,
)
from pointserve.operators.sparse_conv.declarations import (
    Img2col,
    SparseConv,
    SparseConvGrad,
    SparseFeatures,
    SparseRulebook,
)
from pointserve.operators.voxels.declarations import DynamicVoxels, HardVoxels

engine: Engine

class _Options(TypedDict, total=False):
    backend: str
    outputs: Sequence[str] | None
    soc: str | None

def submit(request: Request) -> Result: ...
def submit_pipeline(request: PipelineRequest) -> PipelineReply: ...
def points_in_boxes(
    points: ArrayLike, boxes: ArrayLike, **options: Unpack[_Options]
) -> PointsInBoxes:
    """Find, for each point, the lowest box that holds it, or -1."""

def boxes_iou_bev(a: ArrayLike, b: ArrayLike, **options: Unpack[_Options]) -> BoxesIou:
    """The intersection over union of each pair of boxes, seen from above.

    The rectangles are clipped exactly, in float64, and the result is rounded to the boxes' type. A
    shared edge or a zero area gives 0, and a box against itself gives 1.
    """

def nms3d(
    boxes: ArrayLike, scores: ArrayLike, *, iou_threshold: float, **options: Unpack[_Options]
) -> Nms:
    """Keep boxes greedily by falling score, and list them in that order.

    A box is dropped when its `boxes_iou_bev` with a kept one, in float64, is above the threshold.
    """

def radius(
    x: ArrayLike,
    y: ArrayLike,
    ptr_x: ArrayLike | None = None,
    ptr_y: ArrayLike | None = None,
    batch_x: ArrayLike | None = None,
    batch_y: ArrayLike | None = None,
    *,
    r: float,
    max_num_neighbors: int | None = None,
    **options: Unpack[_Options],
) -> Radius:
    """Find, for each query in `y`, the points of `x` closer than `r`.

    Row 0 of `edges` is the y index and row 1 the x index, sorted by y and then by x. A pair needs
    the same batch and d2 < r * r, where d2 adds the squared differences in dimension order, all in
    the coordinates' type. `max_num_neighbors` keeps the lowest x indices, not the nearest points.

    Batches are given as offsets (`ptr_*`, one more than there are samples), or as one sorted id
    per point (`batch_*`), or not at all. Both sides need them, in one form each.
    """

def ball_query(
    x: ArrayLike,
    y: ArrayLike,
    ptr_x: ArrayLike | None = None,
    ptr_y: ArrayLike | None = None,
    batch_x: ArrayLike | None = None,
    batch_y: ArrayLike | None = None,
    *,
    r: float,
    k: int,
    **options: Unpack[_Options],
) -> BallQuery:
    """`radius` with a cap of `k`, as a table for PointNet++.

    Each row is padded with its first hit, and a row with no hit is all -1. `count` is the number of
    hits, at most `k`.
    """

def knn(
    x: ArrayLike,
    y: ArrayLike,
    ptr_x: ArrayLike | None = None,
    ptr_y: ArrayLike | None = None,
    batch_x: ArrayLike | None = None,
    batch_y: ArrayLike | None = None,
    *,
    k: int,
    **options: Unpack[_Options],
) -> Knn:
    """Find, for each query in `y`, the `k` nearest points of `x`, nearest first.

    Batches and d2 are as in `radius`. Where a sample has fewer than `k` finite points, the row ends
    in -1 and infinity.
    """

def furthest_point_sampling(
    points: ArrayLike,
    ptr: ArrayLike | None = None,
    batch: ArrayLike | None = None,
    *,
    num_points: int,
    **options: Unpack[_Options],
) -> Sampled:
    """Pick `num_points` well-spread rows from each sample, exactly.

    It starts at the sample's first finite point, and then takes the row not yet picked whose least
    d2 to the picks is largest. The rows are global, sample by sample, in the order picked. Batches
    are as in `radius`. A sample with fewer finite points than `num_points` is refused.
    """

def roiaware_pool3d(
    rois: ArrayLike,
    pts: ArrayLike,
    pts_feature: ArrayLike,
    *,
    out_size: int | Sequence[int],
    max_pts_per_voxel: int | None = None,
    mode: Literal["max", "avg"] = "max",
    **options: Unpack[_Options],
) -> RoiawarePool:
    """Divide each box into a grid of cells, and pool the features of the points in each.

    A point inside a box goes to cell trunc((lx + dx/2) / (dx/X)), likewise in y, and
    trunc((pz - z) / (dz/Z)), each clamped into range. A cell keeps all its points or, as in mmcv,
    its first `max_pts_per_voxel - 1`. An empty cell gives 0. `argmax`, for "max" only, is the
    winning point's row, or -1.
    """

def roiaware_maxpool3d_grad(
    argmax: ArrayLike, grad_out: ArrayLike, *, npoints: int, **options: Unpack[_Options]
) -> RoiawarePoolGrad:
    """The gradient of `roiaware_pool3d` in mode "max" with respect to `pts_feature`.

    From zero, grad_in[argmax[v, c], c] += grad_out[v, c] over all cells v. An argmax of -1 is
    skipped.
    """

def roiaware_avgpool3d_grad(
    rois: ArrayLike,
    pts: ArrayLike,
    grad_out: ArrayLike,
    *,
    max_pts_per_voxel: int | None = None,
    **options: Unpack[_Options],
) -> RoiawarePoolGrad:
    """The gradient of `roiaware_pool3d` in mode "avg" with respect to `pts_feature`.

    Each point that a cell kept gets that cell's gradient divided by the cell's count.
    """

def dynamic_scatter(
    feats: ArrayLike,
    coors: ArrayLike,
    *,
    reduce_type: Literal["sum", "mean", "max"] = "max",
    return_argmax: bool = False,
    **options: Unpack[_Options],
) -> DynamicScatter:
    """Reduce the features of the points in each voxel.

    `coors` is each point's voxel, with the batch first if it has four columns. Voxels come in
    ascending lexicographic order. A row with a negative coordinate is dropped, and its
    `point_to_voxel` is -1. `argmax` holds point rows, and comes only for "max" with
    `return_argmax`.
    """

def dynamic_scatter_grad(
    grad_voxel_feats: ArrayLike,
    point_to_voxel: ArrayLike,
    argmax: ArrayLike | None = None,
    *,
    reduce_type: Literal["sum", "mean", "max"] = "max",
    **options: Unpack[_Options],
) -> DynamicScatterGrad:
    """The gradient of `dynamic_scatter` with respect to `feats`.

    "sum" copies a voxel's gradient to its points, and "mean" divides it by their number. "max"
    gives it all to `argmax`, which it needs. Dropped rows get 0.
    """

def scatter_mean(
    src: ArrayLike,
    index: ArrayLike,
    out: ArrayLike | None = None,
    *,
    dim: int = 0,
    dim_size: int | None = None,
    **options: Unpack[_Options],
) -> ScatterMean:
    """Average the entries of `src` that share an index, along `dim`.

    `index` has the shape of the leading dimensions of `src` and is broadcast over the rest. It may
    also be 1-D, for any `dim`, or end in dimensions of size 1. An index of -1 is skipped.

    The result is the shape of `src` with M at `dim`, where M is the size of `out`, else `dim_size`,
    else max(index) + 1. It is sum / max(count, 1). A given `out` is added to the sum, is not
    counted, and is not modified. `count` has the shape of `index` with M at `dim`, or [M] for a
    1-D index.
    """

def scatter_mean_grad(
    grad_out: ArrayLike,
    index: ArrayLike,
    count: ArrayLike,
    *,
    dim: int = 0,
    **options: Unpack[_Options],
) -> ScatterGrad:
    """The gradient of `scatter_mean` with respect to `src`.

    Each entry gets its group's gradient divided by max(count, 1), or 0 where its index is -1.
    """

def scatter_add(
    src: ArrayLike,
    index: ArrayLike,
    out: ArrayLike | None = None,
    *,
    dim: int = 0,
    dim_size: int | None = None,
    **options: Unpack[_Options],
) -> ScatterAdd:
    """Add the entries of `src` that share an index, along `dim`.

    `index`, `out` and the result's shape are as in `scatter_mean`. The gradient is a gather:
    `scatter_mean_grad` with a `count` of ones.
    """

def scatter_max(
    src: ArrayLike,
    index: ArrayLike,
    *,
    dim: int = 0,
    dim_size: int | None = None,
    **options: Unpack[_Options],
) -> ScatterMax:
    """The largest of the entries of `src` that share an index, along `dim`.

    `index` and the result's shape are as in `scatter_mean`. `argmax` is the winner's position along
    `dim`. An empty group gives 0 and -1.
    """

def scatter_max_grad(
    grad_out: ArrayLike, argmax: ArrayLike, *, dim: int = 0, size: int, **options: Unpack[_Options]
) -> ScatterGrad:
    """The gradient of `scatter_max` with respect to `src`, which has `size` entries along `dim`."""

def sparse_conv3d_rulebook(
    indices: ArrayLike,
    *,
    spatial_shape: int | Sequence[int],
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    **options: Unpack[_Options],
) -> SparseRulebook:
    """List the outputs of a strided convolution, and the (site, tap) slots that feed each.

    Slot i*K + t is site i through tap t. `sorted_idx_to_former_indices` lists the slots grouped by
    output row, the unused slots first, ascending within a group. `unique_indices_offset` holds the
    groups' boundaries, so its entry 0 is the number of unused slots.
    """

def sparse_inverse_conv3d_img2col(
    features: ArrayLike,
    unique_indices_offset: ArrayLike,
    sorted_idx_to_former_indices: ArrayLike,
    *,
    kernel_size: int | Sequence[int],
    **options: Unpack[_Options],
) -> Img2col:
    """Spread coarse features over the slots of a rulebook.

    Row m of `features` is copied to each slot of group m in a zeroed [N*K, C] buffer, which is
    returned as [N, K*C]. A slot that is used twice is refused.
    """

def sparse_conv3d(
    features: ArrayLike,
    indices: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    spatial_shape: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    **options: Unpack[_Options],
) -> SparseConv:
    """A dense 3-D convolution, at the sites that some input reaches, in ascending order."""

def sparse_conv3d_grad(
    grad_out: ArrayLike,
    features: ArrayLike,
    indices: ArrayLike,
    weight: ArrayLike,
    *,
    spatial_shape: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    **options: Unpack[_Options],
) -> SparseConvGrad:
    """The gradients of `sparse_conv3d`. Only those that `outputs` names are computed."""

def subm_conv3d(
    features: ArrayLike,
    indices: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    dilation: int | Sequence[int] = 1,
    **options: Unpack[_Options],
) -> SparseFeatures:
    """A submanifold convolution: its outputs are at the input sites, in their order.

    Site c gets `bias` plus, for each tap d, the features at c + (d - k // 2) * dilation times
    weight[d]. The kernel must be odd on every axis.
    """

def subm_conv3d_grad(
    grad_out: ArrayLike,
    features: ArrayLike,
    indices: ArrayLike,
    weight: ArrayLike,
    *,
    dilation: int | Sequence[int] = 1,
    **options: Unpack[_Options],
) -> SparseConvGrad:
    """The gradients of `subm_conv3d`. Only those that `outputs` names are computed."""

def sparse_inverse_conv3d(
    features: ArrayLike,
    indices: ArrayLike,
    out_indices: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int],
    padding: int | Sequence[int],
    dilation: int | Sequence[int] = 1,
    **options: Unpack[_Options],
) -> SparseFeatures:
    """Undo the geometry of a strided convolution: from its coarse sites back to the fine ones.

    `features` sit on the coarse `indices`, and `out_indices` are the fine sites to restore, in the
    order wanted. Each gets `bias` plus features[m] @ weight[t] for every tap t through which it
    reaches a coarse site m. That equals a dense transposed convolution at those sites.
    """

def sparse_inverse_conv3d_grad(
    grad_out: ArrayLike,
    features: ArrayLike,
    indices: ArrayLike,
    out_indices: ArrayLike,
    weight: ArrayLike,
    *,
    stride: int | Sequence[int],
    padding: int | Sequence[int],
    dilation: int | Sequence[int] = 1,
    **options: Unpack[_Options],
) -> SparseConvGrad:
    """The gradients of `sparse_inverse_conv3d`. Only those that `outputs` names are computed."""

def dynamic_voxelize(
    points: ArrayLike,
    batch: ArrayLike | None = None,
    *,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    **options: Unpack[_Options],
) -> DynamicVoxels:
    """Find each point's voxel, as (z, y, x), or as (batch, z, y, x) if `batch` is given.

    `voxel_size` is (x, y, z) and `coors_range` is (xmin, ymin, zmin, xmax, ymax, zmax). The grid
    has floor((max - min) / size + 0.5) cells per axis, and a point's cell is
    floor((p - min) / size), all in the points' type. A point outside the grid gets a row of -1.
    `batch` is one id per point, in any order, or a single id for all.
    """

def hard_voxelize(
    points: ArrayLike,
    batch: ArrayLike | None = None,
    *,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int,
    max_voxels: int,
    **options: Unpack[_Options],
) -> HardVoxels:
    """Collect the first `max_points` points of each voxel, padded with zeros.

    Cells and `coors` are those of `dynamic_voxelize`. Voxels come in order of first appearance, and
    their points in input order. Once a sample has `max_voxels` voxels no new one opens, and the
    open ones keep filling.
    """

def gather(a: ArrayLike, indices: ArrayLike, **options: Unpack[_Options]) -> Out:
    """Take rows of `a`: `a[indices]`, with zeros where an index is -1."""

def concat(
    x1: ArrayLike,
    x2: ArrayLike,
    x3: ArrayLike | None = None,
    x4: ArrayLike | None = None,
    *,
    axis: int = 0,
    **options: Unpack[_Options],
) -> Out:
    """Join two to four tensors along `axis`."""

def slice(
    a: ArrayLike,
    *,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
    axis: int = 0,
    **options: Unpack[_Options],
) -> Out:
    """Take `start:stop:step` along `axis`."""

def reshape(a: ArrayLike, *, shape: int | Sequence[int], **options: Unpack[_Options]) -> Out:
    """Give `a` another shape. One size may be -1, for whatever is left."""

def cast(
    a: ArrayLike,
    *,
    dtype: Literal[
        "bool",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "float16",
        "float32",
        "float64",
    ],
    **options: Unpack[_Options],
) -> Out:
    """Convert to `dtype`. A value that an integer type cannot hold is refused, never wrapped."""

def add(x1: ArrayLike, x2: ArrayLike, **options: Unpack[_Options]) -> Out:
    """`x1 + x2`, broadcast. A single number takes the other side's type where it can."""

def subtract(x1: ArrayLike, x2: ArrayLike, **options: Unpack[_Options]) -> Out:
    """`x1 - x2`, broadcast as in `add`."""

def multiply(x1: ArrayLike, x2: ArrayLike, **options: Unpack[_Options]) -> Out:
    """`x1 * x2`, broadcast as in `add`."""

def divide(x1: ArrayLike, x2: ArrayLike, **options: Unpack[_Options]) -> Out:
    """`x1 / x2`, broadcast as in `add`."""

def relu(x: ArrayLike, **options: Unpack[_Options]) -> Out:
    """`maximum(x, 0)`."""

def linear(
    x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, **options: Unpack[_Options]
) -> Linear:
    """`x @ weight + bias`, over the last axis of `x`. torch's weight is the transpose of this."""

def reduce(
    a: ArrayLike,
    *,
    op: Literal["sum", "mean", "max"] = "max",
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    **options: Unpack[_Options],
) -> Out:
    """The maximum, sum or mean along one axis, several, or all. Floats are added in float64."""
