# Generated from the operators' declarations by `make generate`. Do not edit.
from collections.abc import Sequence
from typing import Literal, Unpack

from numpy.typing import ArrayLike
from torch import Tensor

from pointserve.core.results import BackendChoice, Tiling, Timing
from pointserve.ops import _Options

class _TensorResult:
    backend: BackendChoice
    tiling: Tiling
    timing: Timing
    outputs: dict[str, Tensor]
    def __getattr__(self, output: str) -> Tensor: ...

def points_in_boxes(
    points: ArrayLike,
    boxes: ArrayLike,
    ptr_points: ArrayLike | None = None,
    ptr_boxes: ArrayLike | None = None,
    batch_points: ArrayLike | None = None,
    batch_boxes: ArrayLike | None = None,
    *,
    margin: float = 0,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Find, for each point, the lowest box that contains it, or -1.

    With batches, given as in `radius`, a point is tested only against the boxes of its sample, and
    `box_index` is still a row of `boxes`. `margin` is added to dx/2 and dy/2.
    """

def points_in_boxes_all(
    points: ArrayLike,
    boxes: ArrayLike,
    ptr_points: ArrayLike | None = None,
    ptr_boxes: ArrayLike | None = None,
    batch_points: ArrayLike | None = None,
    batch_boxes: ArrayLike | None = None,
    *,
    margin: float = 0,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Find, for each point, every box that contains it.

    Row 0 of `edges` is the point and row 1 the box, sorted by point and then by box. Batches and
    `margin` are as in `points_in_boxes`.
    """

def roipoint_pool3d(
    points: ArrayLike,
    boxes: ArrayLike,
    ptr_points: ArrayLike | None = None,
    ptr_boxes: ArrayLike | None = None,
    batch_points: ArrayLike | None = None,
    batch_boxes: ArrayLike | None = None,
    *,
    num_sampled_points: int,
    margin: float = 0,
    **options: Unpack[_Options],
) -> _TensorResult:
    """List, for each box, the lowest k = `num_sampled_points` rows of the points inside it.

    `count` is the number of distinct rows listed, at most k. Slot j >= count repeats slot
    j % count, and an empty box has -1 in every slot. `gather` turns `indices` into features.
    Batches and `margin` are as in `points_in_boxes`.
    """

def boxes_iou_bev(
    a: ArrayLike,
    b: ArrayLike,
    *,
    mode: Literal["iou", "iof", "overlap"] = "iou",
    aligned: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the intersection over union of each pair of boxes in bird's-eye view.

    `iou` is [A,B]. With `aligned` it is [A], and pairs row i of `a` with row i of `b`. With I the
    intersection area, `mode` "iou" divides I by the union, "iof" divides it by the area of `a`, and
    "overlap" returns I. The rectangles are clipped exactly, in float64, and the result is rounded
    to the dtype of the boxes. A shared edge or a zero area gives 0, and equal boxes an IoU of 1.
    """

def boxes_iou3d(
    a: ArrayLike,
    b: ArrayLike,
    *,
    mode: Literal["iou", "iof", "overlap"] = "iou",
    aligned: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the intersection over union of the volumes of each pair of boxes.

    The intersection is that of `boxes_iou_bev` times the overlap of the ranges from z to z + dz.
    `mode`, `aligned` and the shape of `iou` are as in `boxes_iou_bev`.
    """

def boxes_iou_bev_grad(
    grad_out: ArrayLike, a: ArrayLike, b: ArrayLike, **options: Unpack[_Options]
) -> _TensorResult:
    """Compute the gradients of `boxes_iou_bev` with `aligned` and mode "iou".

    They have the shapes of `a` and `b`, with 0 for z, dz and any further columns. A side that
    coincides with a side of the other box counts half, so equal boxes get 0. So do boxes without
    an intersection.
    """

def boxes_iou3d_grad(
    grad_out: ArrayLike, a: ArrayLike, b: ArrayLike, **options: Unpack[_Options]
) -> _TensorResult:
    """Compute the gradients of `boxes_iou3d` with `aligned` and mode "iou".

    As in `boxes_iou_bev_grad`, a face that coincides with a face of the other box counts half.
    """

def nms3d(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    iou_threshold: float,
    rotated: bool = True,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Keep boxes greedily by descending score, and list their rows in that order.

    A box is suppressed if its `boxes_iou_bev` with a kept box, in float64, is above
    `iou_threshold`. If `rotated` is false, every yaw is taken as 0.
    """

def circle_nms(
    boxes: ArrayLike, scores: ArrayLike, *, dist2_threshold: float, **options: Unpack[_Options]
) -> _TensorResult:
    """Keep boxes greedily by descending score, suppressing those near a kept box's center.

    A box is suppressed if its squared distance in x and y from a kept box is at most
    `dist2_threshold`, both in the dtype of `boxes`. Only the first two columns are read.
    """

def draw_gaussian_to_heatmap(
    centers: ArrayLike,
    radii: ArrayLike,
    labels: ArrayLike,
    *,
    shape: Sequence[int],
    **options: Unpack[_Options],
) -> _TensorResult:
    """Draw CenterPoint's float32 training targets: one Gaussian per object, at its (x, y).

    `shape` is (classes, H, W). Pixel [label, y, x] is the maximum of 0 and of
    exp(-18 * (ex^2 + ey^2) / (2 * r + 1)^2) over the objects whose offsets ex and ey from it are
    at most r. A centre may lie outside the map, and a label of -1 skips its object.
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
) -> _TensorResult:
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
    min_radius: float = 0,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Return the first `k` hits of `radius` for each query, as a table for PointNet++.

    Each row is padded with its first hit, and a row with no hit is all -1. `count` is the number of
    hits, at most `k`. A hit also needs d2 >= min_radius * min_radius, or d2 == 0.
    """

def voxel_query(
    x: ArrayLike,
    x_sites: ArrayLike,
    y: ArrayLike,
    y_sites: ArrayLike,
    *,
    max_range: int | Sequence[int],
    r: float,
    k: int,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Find, for each query in `y`, up to `k` points of `x` in nearby voxels, for Voxel R-CNN.

    A site is (batch, z, y, x). The sites of the query's batch within `max_range` (z, y, x) of its
    site are visited in ascending order, and the first `k` with d2 <= r * r are kept. Rows are
    padded as in `ball_query`. `x_sites` must be distinct and non-negative; `y_sites` need not be.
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
) -> _TensorResult:
    """Find, for each query in `y`, the `k` nearest points of `x`, nearest first.

    Batches and d2 are as in `radius`. Where a sample has fewer than `k` finite points, the row ends
    in -1 and infinity.
    """

def knn_grad(
    grad_out: ArrayLike, x: ArrayLike, y: ArrayLike, indices: ArrayLike, **options: Unpack[_Options]
) -> _TensorResult:
    """Compute the gradients of `knn`'s `dist2` with respect to `x` and `y`.

    For i = indices[q, j], 2 * grad_out[q, j] * (x[i] - y[q]) is added to `grad_x[i]` and subtracted
    from `grad_y[q]`. An index of -1 is skipped.
    """

def furthest_point_sampling(
    points: ArrayLike,
    ptr: ArrayLike | None = None,
    batch: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    start: ArrayLike | None = None,
    *,
    num_points: int | None = None,
    allow_repeats: bool = False,
    precomputed: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Pick `num_points` well-spread rows from each sample, or `counts[b]` from sample b, exactly.

    The first pick is the row `start[b]`; if that is absent or -1, it is the sample's first finite
    point. Each further pick is the unpicked row whose minimum d2 to the picks is largest. The rows
    are global, sample by sample, in the order picked. Batches and d2 are as in `radius`.

    A sample with fewer finite points than picks is refused, unless `allow_repeats` is set: picked
    rows then stay candidates, so the surplus picks are the sample's first finite point.

    With `precomputed`, each sample is a square matrix: `points[i, j]` is the d2 from row i to the
    j-th row of its sample. Only the picked rows are read, and they must be finite.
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
) -> _TensorResult:
    """Divide each box into a grid of cells, and pool the features of the points in each.

    A point inside a box goes to cell trunc((lx + dx/2) / (dx/X)), likewise in y, and
    trunc((pz - z) / (dz/Z)), each clamped into range. A cell keeps all its points or, as in mmcv,
    its first `max_pts_per_voxel - 1`. An empty cell gives 0. `argmax`, for "max" only, is the
    row of the maximum, or -1. In mode "max", integer features keep their dtype.
    """

def roiaware_maxpool3d_grad(
    argmax: ArrayLike, grad_out: ArrayLike, *, npoints: int, **options: Unpack[_Options]
) -> _TensorResult:
    """Compute the gradient of `roiaware_pool3d` in mode "max" with respect to `pts_feature`.

    Starting from 0, grad_in[argmax[v, c], c] += grad_out[v, c] over all cells v. An argmax of -1
    is skipped.
    """

def roiaware_avgpool3d_grad(
    rois: ArrayLike,
    pts: ArrayLike,
    grad_out: ArrayLike,
    *,
    max_pts_per_voxel: int | None = None,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradient of `roiaware_pool3d` in mode "avg" with respect to `pts_feature`.

    Each point that a cell keeps receives the cell's gradient divided by its point count.
    """

def dynamic_scatter(
    feats: ArrayLike,
    coors: ArrayLike,
    *,
    reduce_type: Literal["sum", "mean", "max"] = "max",
    return_argmax: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Reduce the features of the points in each voxel.

    `coors` is each point's voxel, with the batch first if it has four columns. Voxels are in
    ascending lexicographic order. A row with a negative coordinate is dropped, and its
    `point_to_voxel` is -1. `argmax` holds point rows, and is returned only for "max" with
    `return_argmax`.
    """

def dynamic_scatter_grad(
    grad_voxel_feats: ArrayLike,
    point_to_voxel: ArrayLike,
    argmax: ArrayLike | None = None,
    *,
    reduce_type: Literal["sum", "mean", "max"] = "max",
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradient of `dynamic_scatter` with respect to `feats`.

    "sum" copies a voxel's gradient to its points, and "mean" divides it by their count. "max"
    requires `argmax`, and routes the gradient to that row. Dropped rows get 0.
    """

def unique_voxel(coors: ArrayLike, **options: Unpack[_Options]) -> _TensorResult:
    """Find the unique rows of `coors`: `dynamic_scatter` without features.

    `rank` is the number of earlier rows in the same voxel. A row with a negative coordinate is
    dropped, and its `point_to_voxel` and `rank` are -1.
    """

def scatter_mean(
    src: ArrayLike,
    index: ArrayLike,
    out: ArrayLike | None = None,
    *,
    dim: int = 0,
    dim_size: int | None = None,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Average the entries of `src` that share an index, along `dim`.

    `index` matches the leading dimensions of `src`, at least up to `dim`. It is broadcast over the
    remaining ones, and along any dimension of size 1 other than `dim`. It may also be 1-D, for any
    `dim`. An index of -1 is skipped.

    The result has the shape of `src` with M at `dim`. M is the size of `out` or `dim_size`, which
    must agree, or else max(index) + 1. The result is sum / max(count, 1). A given `out` is added to
    the sum, is not counted, and is not modified. `count` has the shape of `index` with M at `dim`,
    or [M] for a 1-D index.
    """

def scatter_mean_grad(
    grad_out: ArrayLike,
    index: ArrayLike,
    count: ArrayLike,
    *,
    dim: int = 0,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradient of `scatter_mean` with respect to `src`.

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
) -> _TensorResult:
    """Add the entries of `src` that share an index, along `dim`.

    `index`, `out` and the result's shape are as in `scatter_mean`.
    """

def scatter_add_grad(
    grad_out: ArrayLike, index: ArrayLike, *, dim: int = 0, **options: Unpack[_Options]
) -> _TensorResult:
    """Compute the gradient of `scatter_add` with respect to `src`.

    Each entry gets its group's gradient, or 0 where its index is -1.
    """

def scatter_max(
    src: ArrayLike,
    index: ArrayLike,
    out: ArrayLike | None = None,
    *,
    dim: int = 0,
    dim_size: int | None = None,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Take the maximum of the entries of `src` that share an index, along `dim`.

    `index` and the result's shape are as in `scatter_mean`. `argmax` is the maximum's index along
    `dim`. An empty group gives 0 and -1. A given `out` is each group's initial value, and is not
    modified. Where no entry exceeds it, it is the result and `argmax` is -1.
    """

def scatter_min(
    src: ArrayLike,
    index: ArrayLike,
    out: ArrayLike | None = None,
    *,
    dim: int = 0,
    dim_size: int | None = None,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Take the minimum of the entries of `src` that share an index, along `dim`.

    It mirrors `scatter_max`. Its gradient is `scatter_max_grad`, with `argmin` as `argmax`.
    """

def scatter_max_grad(
    grad_out: ArrayLike, argmax: ArrayLike, *, dim: int = 0, size: int, **options: Unpack[_Options]
) -> _TensorResult:
    """Compute the gradient of `scatter_max` with respect to `src`.

    `size` is the size of `src` at `dim`.
    """

def scatter_out_grad(
    grad_out: ArrayLike,
    count: ArrayLike | None = None,
    argmax: ArrayLike | None = None,
    *,
    dim: int = 0,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradient of a scatter with respect to its input `out`.

    With the `count` of `scatter_mean`, it is `grad_out` / max(count, 1). With the `argmax` of
    `scatter_max` or `scatter_min`, it is `grad_out` where that is -1, and 0 elsewhere. Give exactly
    one of the two. For `scatter_add`, the gradient is `grad_out` itself.
    """

def scatter_softmax(
    src: ArrayLike, index: ArrayLike, *, dim: int = 0, **options: Unpack[_Options]
) -> _TensorResult:
    """Compute the softmax over the entries of `src` that share an index, along `dim`.

    The result has the shape of `src`: exp(src - the group's maximum), over the group's sum of
    these. `index` is as in `scatter_mean`, and an index of -1 gives 0. A group that has a NaN or
    +inf, or only -inf, gives NaN.
    """

def scatter_softmax_grad(
    grad_out: ArrayLike,
    out: ArrayLike,
    index: ArrayLike,
    *,
    dim: int = 0,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradient of `scatter_softmax` with respect to `src`, from its result `out`.

    It is out * (grad_out - the group's sum of out * grad_out), or 0 where the index is -1.
    """

def segment_csr(
    src: ArrayLike,
    ptr: ArrayLike,
    *,
    reduce: Literal["sum", "mean", "max", "min"] = "sum",
    **options: Unpack[_Options],
) -> _TensorResult:
    """Reduce each segment of rows, `src[ptr[j]:ptr[j + 1]]`.

    `ptr` must not decrease, and rows outside every segment are ignored. `argmax` holds the selected
    rows, and is returned only for "max" and "min". An empty segment gives 0 and -1.
    """

def segment_csr_grad(
    grad_out: ArrayLike,
    src: ArrayLike,
    ptr: ArrayLike,
    *,
    reduce: Literal["sum", "mean", "max", "min"] = "sum",
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradient of `segment_csr` with respect to `src`.

    Rows outside every segment get 0. For "max" and "min" it recomputes `argmax`; with a saved one,
    `scatter_max_grad` is faster.
    """

def sparse_conv3d_rulebook(
    indices: ArrayLike,
    *,
    spatial_shape: int | Sequence[int],
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    allow_duplicates: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """List the outputs of a strided convolution, and the (site, tap) slots that each reads.

    Slot i*K + t is row i through tap t. `sorted_idx_to_former_indices` lists the slots grouped by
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
) -> _TensorResult:
    """Copy coarse features to the slots of a rulebook.

    Row m of `features` is copied to each slot of group m in a zeroed [N*K, C] buffer, which is
    returned as [N, K*C]. A slot that is used twice is refused. For 2-D sites, give
    `kernel_size` as two numbers.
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
    allow_duplicates: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute a dense convolution at the sites that some input reaches, in ascending order.

    `weight` is [k0,k1,k2,Cin,Cout], or [k0,k1,Cin,Cout] for 2-D sites. With `allow_duplicates`,
    the rows of a repeated site are added.
    """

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
    allow_duplicates: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradients of `sparse_conv3d` that `outputs` requests."""

def subm_conv3d(
    features: ArrayLike,
    indices: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    dilation: int | Sequence[int] = 1,
    allow_duplicates: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute a submanifold convolution, whose outputs are at the input sites, in their order.

    Site c gets `bias` plus, for each tap d, the features at c + (d - k // 2) * dilation times
    weight[d]. `weight` is as in `sparse_conv3d`, and odd on every kernel axis. With
    `allow_duplicates`, the center tap reads a row's own features, and every other tap reads the
    lowest row of a site.
    """

def subm_conv3d_grad(
    grad_out: ArrayLike,
    features: ArrayLike,
    indices: ArrayLike,
    weight: ArrayLike,
    *,
    dilation: int | Sequence[int] = 1,
    allow_duplicates: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradients of `subm_conv3d` that `outputs` requests."""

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
    allow_duplicates: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Convolve from the coarse sites of a strided convolution back to its fine sites.

    `features` are at the coarse `indices`, and `out_indices` are the fine sites, in output order.
    Each gets `bias` plus features[m] @ weight[t] for every tap t through which it reaches a coarse
    site m. That equals a dense transposed convolution at those sites. `weight` is as in
    `sparse_conv3d`. With `allow_duplicates`, the rows of a repeated coarse site are added, and
    every repeat of a fine site gets its result.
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
    allow_duplicates: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradients of `sparse_inverse_conv3d` that `outputs` requests."""

def sparse_conv_transpose3d(
    features: ArrayLike,
    indices: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    spatial_shape: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    output_padding: int | Sequence[int] = 0,
    allow_duplicates: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute a dense transposed convolution at the sites that some input reaches, ascending.

    This is `sparse_inverse_conv3d` at every site c * stride - padding + d * dilation inside the
    output grid. On each axis, that grid has (spatial_shape - 1) * stride - 2 * padding +
    dilation * (k - 1) + 1 + output_padding cells.
    """

def sparse_conv_transpose3d_grad(
    grad_out: ArrayLike,
    features: ArrayLike,
    indices: ArrayLike,
    weight: ArrayLike,
    *,
    spatial_shape: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    output_padding: int | Sequence[int] = 0,
    allow_duplicates: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradients of `sparse_conv_transpose3d` that `outputs` requests."""

def sparse_pool3d(
    features: ArrayLike,
    indices: ArrayLike,
    *,
    spatial_shape: int | Sequence[int],
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int],
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mode: Literal["max", "avg"] = "max",
    allow_duplicates: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the maximum or the average of the rows present in each window.

    The output sites are those of `sparse_conv3d`. An empty cell does not count as zero. With
    `allow_duplicates`, every row of a repeated site counts.
    """

def sparse_pool3d_grad(
    grad_out: ArrayLike,
    features: ArrayLike,
    indices: ArrayLike,
    *,
    spatial_shape: int | Sequence[int],
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int],
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mode: Literal["max", "avg"] = "max",
    allow_duplicates: bool = False,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradient of `sparse_pool3d`.

    For "max", each element of `grad_out` is added to the lowest row that has its window's maximum.
    For "avg", it is divided by the window's row count and added to each of those rows.
    """

def dynamic_voxelize(
    points: ArrayLike,
    batch: ArrayLike | None = None,
    *,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    **options: Unpack[_Options],
) -> _TensorResult:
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
) -> _TensorResult:
    """Collect the first `max_points` points of each voxel, padded with zeros.

    Cells and `coors` are those of `dynamic_voxelize`. Voxels are in order of first appearance, and
    their points in input order. Once a sample has `max_voxels` voxels, its points in any other
    voxel are dropped.
    """

def hard_voxelize_grad(
    grad_out: ArrayLike,
    points: ArrayLike,
    batch: ArrayLike | None = None,
    *,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int,
    max_voxels: int,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradient of the `voxels` of `hard_voxelize` with respect to `points`.

    Each point gets the gradient of its slot in `voxels`, and a dropped point gets 0.
    """

def multi_scale_deformable_attn(
    value: ArrayLike,
    spatial_shapes: ArrayLike,
    level_start_index: ArrayLike,
    sampling_locations: ArrayLike,
    attention_weights: ArrayLike,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Add weighted samples from the levels of a feature pyramid, for each query and head.

    Level l is the map of `spatial_shapes[l]` = (H, W) rows from `level_start_index[l]` on, and a
    location is (u, v). out[b, q, m * C + c] is the sum over l and p of weight times sample. No
    softmax is applied.
    """

def multi_scale_deformable_attn_grad(
    grad_out: ArrayLike,
    value: ArrayLike,
    spatial_shapes: ArrayLike,
    level_start_index: ArrayLike,
    sampling_locations: ArrayLike,
    attention_weights: ArrayLike,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradients of `multi_scale_deformable_attn`."""

def deformable_aggregation(
    feat: ArrayLike,
    spatial_shapes: ArrayLike,
    scale_start_index: ArrayLike,
    sampling_locations: ArrayLike,
    weights: ArrayLike,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Add weighted samples from K cameras' feature pyramids, for each anchor, as Sparse4D does.

    G must divide C, and channel c takes the weights of group c // (C / G). out[b, a, c] is the sum
    over p, k and l of weight times sample. A location counts only if 0 < u, v < 1.
    """

def deformable_aggregation_grad(
    grad_out: ArrayLike,
    feat: ArrayLike,
    spatial_shapes: ArrayLike,
    scale_start_index: ArrayLike,
    sampling_locations: ArrayLike,
    weights: ArrayLike,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradients of `deformable_aggregation`."""

def bev_pool(
    feat: ArrayLike,
    ranks_bev: ArrayLike,
    depth: ArrayLike | None = None,
    ranks_depth: ArrayLike | None = None,
    ranks_feat: ArrayLike | None = None,
    *,
    num_cells: int,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Add image features, weighted by depth, into BEV cells.

    out[ranks_bev[i]] += depth[ranks_depth[i]] * feat[ranks_feat[i]]. Absent ranks are i, an absent
    depth is 1, and a rank of -1 skips i. The ranks may be in any order; sorted by `ranks_bev` is
    fastest. No [N, C] product is allocated.
    """

def bev_pool_grad(
    grad_out: ArrayLike,
    feat: ArrayLike,
    ranks_bev: ArrayLike,
    depth: ArrayLike | None = None,
    ranks_depth: ArrayLike | None = None,
    ranks_feat: ArrayLike | None = None,
    *,
    num_cells: int | None = None,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradients of `bev_pool`. `grad_depth` is produced only if `depth` is given."""

def three_interpolate(
    features: ArrayLike, indices: ArrayLike, weights: ArrayLike, **options: Unpack[_Options]
) -> _TensorResult:
    """Interpolate features: out[m] is the sum over j of weights[m, j] * features[indices[m, j]].

    k may be any size, and an index of -1 is skipped.
    """

def three_interpolate_grad(
    grad_out: ArrayLike,
    features: ArrayLike,
    indices: ArrayLike,
    weights: ArrayLike,
    **options: Unpack[_Options],
) -> _TensorResult:
    """Compute the gradients of `three_interpolate`."""
