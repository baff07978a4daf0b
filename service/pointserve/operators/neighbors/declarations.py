"""Neighbor search and sampling"""

from typing import Annotated, Any

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.attributes import Cap, Distance, Size, Size3, expand_to_axes
from pointserve.core.backward import BackwardContext, Gradients
from pointserve.core.comparison import Comparison
from pointserve.core.constraints import require_index, require_range
from pointserve.core.dtypes import INT32
from pointserve.core.errors import InputError
from pointserve.core.operator import OutputShapes, Plan, declare_operator
from pointserve.core.results import Result
from pointserve.core.run import Run
from pointserve.core.shapes import check_shape
from pointserve.core.tensors import Coords, Index
from pointserve.operators.neighbors.batches import Batching, pair_batches
from pointserve.operators.neighbors.primitives.sampling import (
    require_enough_points,
    require_finite_picked_rows,
    require_square_samples,
    require_start_rows,
    sample_furthest_points,
)
from pointserve.operators.neighbors.primitives.search import (
    Clouds,
    VoxelClouds,
    compute_distance_gradients,
    find_ball_neighbors,
    find_nearest_neighbors,
    find_radius_edges,
    find_voxel_neighbors,
)
from pointserve.operators.sparse_conv.sites import Sites


def check_clouds(
    run: Run,
    x: Array,
    y: Array,
    ptr_x: Array | None = None,
    ptr_y: Array | None = None,
    batch_x: Array | None = None,
    batch_y: Array | None = None,
) -> Clouds:
    """Check the tensors of a search, and convert their batches to offsets."""
    if x.shape[1] == 0:
        detail = f"x has shape {list(x.shape)}; expected at least one coordinate per point"
        raise InputError(detail, field="x", code="bad_shape")
    sides = Batching(run, len(x), ptr_x, batch_x, "_x"), Batching(run, len(y), ptr_y, batch_y, "_y")
    return Clouds(x, y, *pair_batches(run, *sides))


class Radius(Result):
    edges: Annotated[Index, "2 E"]


@declare_operator(comparison=Comparison("neighbors.compare_radius", "edges", key_axis=1))
def radius(
    run: Run,
    x: Annotated[Coords, "Nx D"],
    y: Annotated[Coords, "Ny D"],
    ptr_x: Annotated[Index, "1+"] | None = None,
    ptr_y: Annotated[Index, "1+"] | None = None,
    batch_x: Annotated[Index, "Nx"] | None = None,
    batch_y: Annotated[Index, "Ny"] | None = None,
    *,
    r: Distance,
    max_num_neighbors: Cap | None = None,
) -> Plan[Radius]:
    """Find, for each query in `y`, the points of `x` closer than `r`.

    Row 0 of `edges` is the y index and row 1 the x index, sorted by y and then by x. A pair needs
    the same batch and d2 < r * r, where d2 adds the squared differences in dimension order, all in
    the coordinates' type. `max_num_neighbors` keeps the lowest x indices, not the nearest points.

    Batches are given as offsets (`ptr_*`, one more than there are samples), or as one sorted id
    per point (`batch_*`), or not at all. Both sides need them, in one form each.
    """
    clouds = check_clouds(run, x, y, ptr_x, ptr_y, batch_x, batch_y)
    max_count = len(x) if max_num_neighbors is None else min(max_num_neighbors, len(x))
    return lambda: Radius(find_radius_edges(run, clouds, r, max_count))


class BallQuery(Result):
    indices: Annotated[Index, "Ny k"]
    count: Annotated[Index, "Ny"]


@declare_operator(comparison=Comparison("neighbors.compare_ball_query"))
def ball_query(
    run: Run,
    x: Annotated[Coords, "Nx D"],
    y: Annotated[Coords, "Ny D"],
    ptr_x: Annotated[Index, "1+"] | None = None,
    ptr_y: Annotated[Index, "1+"] | None = None,
    batch_x: Annotated[Index, "Nx"] | None = None,
    batch_y: Annotated[Index, "Ny"] | None = None,
    *,
    r: Distance,
    k: Size,
    min_radius: Distance = 0,
) -> Plan[BallQuery]:
    """Return the first `k` hits of `radius` for each query, as a table for PointNet++.

    Each row is padded with its first hit, and a row with no hit is all -1. `count` is the number of
    hits, at most `k`. A hit also needs d2 >= min_radius * min_radius, or d2 == 0.
    """
    clouds = check_clouds(run, x, y, ptr_x, ptr_y, batch_x, batch_y)
    return lambda: BallQuery(*find_ball_neighbors(run, clouds, min_radius, r, k))


class VoxelQuery(Result):
    indices: Annotated[Index, "Ny k"]
    count: Annotated[Index, "Ny"]


@declare_operator(comparison=Comparison("neighbors.compare_voxel_query"))
def voxel_query(
    run: Run,
    x: Annotated[Coords, "Nx 3"],
    x_sites: Annotated[Index, "Nx 4"],
    y: Annotated[Coords, "Ny 3"],
    y_sites: Annotated[Index, "Ny 4"],
    *,
    max_range: Size3,
    r: Distance,
    k: Size,
) -> Plan[VoxelQuery]:
    """Find, for each query in `y`, up to `k` points of `x` in nearby voxels, for Voxel R-CNN.

    A site is (batch, z, y, x). The sites of the query's batch within `max_range` (z, y, x) of its
    site are visited in ascending order, and the first `k` with d2 <= r * r are kept. Rows are
    padded as in `ball_query`. `x_sites` must be distinct and non-negative; `y_sites` need not be.
    """
    sites = Sites(run, x_sites, "x_sites")
    sites.require_distinct(run, "x_sites")
    clouds = VoxelClouds(x, sites.columns, sites.order, y, y_sites)
    return lambda: VoxelQuery(*find_voxel_neighbors(run, clouds, expand_to_axes(max_range), r, k))


class Knn(Result):
    indices: Annotated[Index, "Ny k"]
    dist2: Annotated[Coords, "Ny k"]


@declare_operator(comparison=Comparison("neighbors.compare_knn"))
def knn(
    run: Run,
    x: Annotated[Coords, "Nx D"],
    y: Annotated[Coords, "Ny D"],
    ptr_x: Annotated[Index, "1+"] | None = None,
    ptr_y: Annotated[Index, "1+"] | None = None,
    batch_x: Annotated[Index, "Nx"] | None = None,
    batch_y: Annotated[Index, "Ny"] | None = None,
    *,
    k: Size,
) -> Plan[Knn]:
    """Find, for each query in `y`, the `k` nearest points of `x`, nearest first.

    Batches and d2 are as in `radius`. Where a sample has fewer than `k` finite points, the row ends
    in -1 and infinity.
    """
    clouds = check_clouds(run, x, y, ptr_x, ptr_y, batch_x, batch_y)
    return lambda: Knn(*find_nearest_neighbors(run, clouds, k))


class KnnGrad(Result):
    grad_x: Annotated[Coords, "Nx D"]
    grad_y: Annotated[Coords, "Ny D"]


@declare_operator()
def knn_grad(
    run: Run,
    grad_out: Annotated[Coords, "Ny k"],
    x: Annotated[Coords, "Nx D"],
    y: Annotated[Coords, "Ny D"],
    indices: Annotated[Index, "Ny k"],
) -> Plan[KnnGrad]:
    """Compute the gradients of `knn`'s `dist2` with respect to `x` and `y`.

    For i = indices[q, j], 2 * grad_out[q, j] * (x[i] - y[q]) is added to `grad_x[i]` and subtracted
    from `grad_y[q]`. An index of -1 is skipped.
    """
    require_index(run, "indices", indices, len(x))
    return lambda: KnnGrad(*compute_distance_gradients(run, grad_out, x, y, indices))


@knn.register_backward(
    output="dist2", inputs=("x", "y"), saved_inputs=("x", "y"), saved_outputs=("indices",)
)
def _compute_knn_gradients(context: BackwardContext) -> Gradients:
    result = context.call(knn_grad, **context.saved, grad_out=context.grad_output)
    return {"x": result.grad_x, "y": result.grad_y}


class Sampled(Result):
    indices: Annotated[Index, "M"]


@declare_operator(comparison=Comparison("neighbors.compare_furthest_point_sampling"))
def furthest_point_sampling(
    run: Run,
    points: Annotated[Coords, "N 1+"],
    ptr: Annotated[Index, "1+"] | None = None,
    batch: Annotated[Index, "N"] | None = None,
    counts: Annotated[Index, "B"] | None = None,
    start: Annotated[Index, "B"] | None = None,
    *,
    num_points: Size | None = None,
    allow_repeats: bool = False,
    precomputed: bool = False,
) -> Plan[Sampled]:
    """Pick `num_points` well-spread rows from each sample, or `counts[b]` from sample b, exactly.

    The first pick is the row `start[b]`; if that is absent or -1, it is the sample's first finite
    point. Each further pick is the unpicked row whose minimum d2 to the picks is largest. The rows
    are global, sample by sample, in the order picked. Batches and d2 are as in `radius`.

    A sample with fewer finite points than picks is refused, unless `allow_repeats` is set: picked
    rows then stay candidates, so the surplus picks are the sample's first finite point.

    With `precomputed`, each sample is a square matrix: `points[i, j]` is the d2 from row i to the
    j-th row of its sample. Only the picked rows are read, and they must be finite.
    """
    pick_counts = _check_pick_counts(run, counts, num_points)
    offsets = _compute_sample_offsets(run, Batching(run, len(points), ptr, batch), counts, start)
    if precomputed:
        require_square_samples(run, points, offsets)
    # The rows of a precomputed matrix have no coordinates, so all are candidates.
    coordinates = points[:, :0] if precomputed else points
    require_enough_points(run, coordinates, offsets, pick_counts, allow_repeats)
    if start is not None:
        require_start_rows(run, start, coordinates, offsets)

    def compute_picks() -> Sampled:
        start_rows = run.full(len(offsets) - 1, -1, INT32) if start is None else start
        picks = sample_furthest_points(
            run, points, offsets, pick_counts, start_rows, allow_repeats, precomputed
        )
        if precomputed:
            require_finite_picked_rows(run, points, picks)
        return Sampled(picks)

    return compute_picks


@furthest_point_sampling.register_shapes
def _infer_sampled_shapes(
    ptr: Array | None, batch: Array | None, num_points: int | None, **_: Any
) -> OutputShapes:
    if num_points is None or batch is not None:
        return {}
    return {"indices": (num_points * (1 if ptr is None else ptr.shape[0] - 1),)}


def _check_pick_counts(run: Run, counts: Array | None, num_points: int | None) -> Array | int:
    """Return whichever of `counts` and `num_points` is given."""
    if counts is None:
        if num_points is None:
            detail = "furthest_point_sampling needs the attribute num_points, or the input counts"
            raise InputError(detail, field="num_points", code="missing")
        return num_points
    if num_points is not None:
        detail = "num_points and counts are both given; expected one of them"
        raise InputError(detail, field="counts")
    require_range(run, "counts", counts, 0, INT32_MAX, "a count of 0 or more")
    return counts


def _compute_sample_offsets(
    run: Run, batching: Batching, counts: Array | None, start: Array | None
) -> Array:
    """Return the offsets of all samples, and check that `counts` or `start` has a row for each."""
    name, per_sample = ("start", start) if counts is None else ("counts", counts)
    if batching.batch is None:
        offsets = batching.to_offsets(run, 1)
        if per_sample is not None:
            check_shape(name, per_sample, (len(offsets) - 1,), "one entry per sample")
        return offsets
    if per_sample is not None:
        batching.require_sample_count(run, len(per_sample), name)
        return batching.to_offsets(run, len(per_sample))
    [last_id] = run.read_sizes(batching.batch[-1]) if batching.row_count else [-1]
    # Among more samples than rows, one of the first N + 1 is empty, and the error names it.
    return batching.to_offsets(run, min(last_id, batching.row_count) + 1)
