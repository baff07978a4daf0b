"""Exact furthest point sampling, with the k-d tree as a tournament tree.

Each node has the furthest point inside it. A pick updates only the nodes whose box is nearer to it
than that point's d2.
"""

from typing import Any

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import (
    WIDE_LANES,
    WIDTH_8,
    WIDTH_16,
    count_bits,
    fill_as,
    get_lane_indices,
    int64,
    load,
    load_first_as,
    load_vector,
    load_wide,
    pack_mask,
    reduce_max,
    store,
    where,
)
from pointserve.kernels.numba.neighbors.distance import (
    compute_box_distances,
    compute_distances,
    load_point,
    pad_coordinates,
)
from pointserve.kernels.numba.neighbors.grid import find_sample
from pointserve.kernels.numba.neighbors.lanes import list_lanes, reduce_min
from pointserve.kernels.numba.neighbors.resumable import WORK_PER_CHECKPOINT, run_resumable
from pointserve.kernels.numba.neighbors.tree import (
    BEGIN,
    CHILD,
    END,
    MIN_ROW,
    STACK_SIZE,
    build_tree,
    get_field,
)
from pointserve.operators.neighbors.primitives import sampling

# The d2 of a picked point, and of padding. It is below any real value.
_EXCLUDED = -np.inf
# Smaller leaves take longer to build than they save in updates.
_MIN_LEAF_SIZE = 192


@sampling.sample_furthest_points.register("numba")
def sample_furthest_points(
    run: Run,
    points: Array,
    ptr: Array,
    counts: Array | int,
    start: Array,
    allow_repeats: bool,
    precomputed: bool,
) -> Array:
    pick_ptr = sampling.compute_pick_offsets(run, counts, len(start))
    picks = run.empty(int(pick_ptr[-1]), np.int32)
    if len(picks):
        write_picks = _sample_from_matrix if precomputed else _sample_from_coordinates
        write_picks(run, points, ptr, pick_ptr, start, allow_repeats, picks)
    return picks


def _sample_from_coordinates(
    run: Run,
    points: Array,
    ptr: Array,
    pick_ptr: Array,
    start_rows: Array,
    allow_repeats: bool,
    picks: Array,
) -> None:
    points, sample_count = pad_coordinates(run, points), len(start_rows)
    # More leaves than picks take longer to build than they save.
    leaf_size = max(_MIN_LEAF_SIZE, len(points) // len(picks))
    tree = build_tree(run, points, ptr, leaf_size)
    node_count = tree.nodes.shape[1]
    furthest = run.empty(node_count, points.dtype), *run.empty((2, node_count), np.int32)
    distances = run.empty(len(points) + WIDE_LANES * sample_count, points.dtype)
    arguments = pick_ptr, start_rows, allow_repeats, points, *tree, *furthest, distances, picks

    def pick_tile(start: int, stop: int) -> None:
        first, end = int(pick_ptr[start]), int(pick_ptr[stop])
        run_resumable(first, end, run, _pick_points, *arguments, np.empty(STACK_SIZE, np.int32))

    ns_per_sample = (len(points) + len(picks) * leaf_size) * points.shape[1] / 3 / sample_count
    run.distribute_tasks("pick", sample_count, ns_per_sample, pick_tile)


@kernel
def _pick_points(
    pick: int,
    end_pick: int,
    pick_ptr: Array,
    start_rows: Array,
    allow_repeats: bool,
    points: Array,
    nodes: Array,
    bounds: Array,
    ids: Array,
    planes: Array,
    node_d2: Array,
    node_rows: Array,
    leaf_indices: Array,
    distances: Array,
    picks: Array,
    stack: Array,
) -> int:
    """Write `picks[pick:end_pick]`, and return the pick at which to resume.

    `distances` holds each point's minimum d2 to the picks, and a vector of padding per sample. A
    node's furthest point has `node_d2` and `node_rows`, and for a leaf also `leaf_indices`.
    """
    sample, work = find_sample(pick_ptr, pick), 0
    while pick < end_pick and work < WORK_PER_CHECKPOINT:
        while load(pick_ptr, sample + 1) <= pick:
            sample += 1
        is_first, shift = pick == load(pick_ptr, sample), sample * WIDE_LANES
        if is_first:
            row = max(int64(load(start_rows, sample)), get_field(nodes, MIN_ROW, sample))
            for index in range(get_field(nodes, BEGIN, sample), get_field(nodes, END, sample)):
                is_excluded = (load(ids, index) == row) & (not allow_repeats)
                store(distances, index + shift, where(is_excluded, _EXCLUDED, np.inf))
        else:
            row = int64(load(node_rows, sample))
        store(picks, pick, row)
        pick += 1
        # An inner node n is on the stack again, as ~n, until its children are updated.
        store(stack, 0, sample)
        point, depth = load_point(points, row), 1
        while depth:
            depth -= 1
            entry = int64(load(stack, depth))
            node = max(entry, ~entry)
            child = get_field(nodes, CHILD, node)
            if entry < 0:
                d2, furthest_row = _find_furthest(
                    load_vector(node_d2, child), load_vector(node_rows, child)
                )
                store(node_d2, node, d2)
                store(node_rows, node, furthest_row)
            elif child:
                if is_first:
                    store(node_d2, child, fill_as(WIDTH_8, node_d2, _EXCLUDED))
                    store(node_rows, child, fill_as(WIDTH_8, node_rows, INT32_MAX))
                    min_rows = load_vector(nodes, MIN_ROW * nodes.shape[1] + child)
                    lanes = pack_mask(min_rows < INT32_MAX)
                else:
                    is_near = compute_box_distances(bounds, child, point) < load_vector(
                        node_d2, child
                    )
                    lanes = pack_mask(is_near | (load_vector(node_rows, child) == row))
                store(stack, depth, ~node)
                store(stack, depth + 1, list_lanes(lanes) + child)
                depth += 1 + count_bits(lanes)
            else:
                begin, end = get_field(nodes, BEGIN, node), get_field(nodes, END, node)
                if load(node_rows, node) == row and not (is_first or allow_repeats):
                    store(distances, load(leaf_indices, node) + shift, _EXCLUDED)
                d2, index = _update_leaf(point, planes, begin, end, distances, shift)
                store(node_d2, node, d2)
                store(node_rows, node, load(ids, index))
                store(leaf_indices, node, index)
                work += (end - begin) * len(planes)
    return pick


@inline
def _find_furthest(d2: Any, indices: Any) -> tuple[Any, int]:
    """Return the largest lane of `d2`, and the lowest of `indices` among the lanes that have it."""
    max_d2 = reduce_max(d2)
    return max_d2, int64(reduce_min(where(d2 == max_d2, indices, INT32_MAX)))


@inline
def _apply_distances(
    d2: Any, distances: Array, shift: int, indices: Any, index: int, end: int, furthest: Any
) -> Any:
    """Lower the `distances` of `indices`, the vector of points from `index` on, to `d2`.

    Return each lane's largest value below the index `end`, and its index.
    """
    max_d2, max_indices = furthest
    previous_d2 = load_wide(distances, index + shift)
    d2 = where(d2 < previous_d2, d2, previous_d2)
    store(distances, index + shift, d2)
    if end - index < WIDE_LANES:
        d2 = where(indices < end, d2, _EXCLUDED)
    return where(d2 > max_d2, d2, max_d2), where(d2 > max_d2, indices, max_indices)


@inline
def _update_leaf(
    point: Any, planes: Array, index: int, end: int, distances: Array, shift: int
) -> tuple[Any, int]:
    """Apply a pick to the points `index:end`. Return their largest d2, and its first index.

    The last vector also applies it to some points of the next leaf, which does no harm.
    """
    indices = get_lane_indices() + index
    furthest = fill_as(WIDTH_16, planes, _EXCLUDED), indices
    while index < end:
        d2 = compute_distances(WIDTH_16, planes, index, point)
        furthest = _apply_distances(d2, distances, shift, indices, index, end, furthest)
        index, indices = index + WIDE_LANES, indices + WIDE_LANES
    return _find_furthest(furthest[0], furthest[1])


def _sample_from_matrix(
    run: Run,
    matrix: Array,
    ptr: Array,
    pick_ptr: Array,
    start_rows: Array,
    allow_repeats: bool,
    picks: Array,
) -> None:
    sample_count, size = len(start_rows), matrix.shape[1]
    run.reserve(size + WIDE_LANES, matrix.dtype, copies=min(run.thread_count, sample_count))

    def pick_tile(start: int, stop: int) -> None:
        distances = np.full(size + WIDE_LANES, _EXCLUDED, matrix.dtype)
        arguments = pick_ptr, start_rows, allow_repeats, matrix, ptr, distances, picks
        run_resumable(int(pick_ptr[start]), int(pick_ptr[stop]), run, _pick_rows, *arguments)

    run.distribute_tasks("pick", sample_count, len(picks) * size / sample_count, pick_tile)


@kernel
def _pick_rows(
    first_pick: int,
    end_pick: int,
    pick_ptr: Array,
    start_rows: Array,
    allow_repeats: bool,
    matrix: Array,
    ptr: Array,
    distances: Array,
    picks: Array,
) -> int:
    """Write `picks[first_pick:end_pick]` from precomputed d2. Return the pick to resume at."""
    sample, size = find_sample(pick_ptr, first_pick), matrix.shape[1]
    end_pick = min(end_pick, first_pick + WORK_PER_CHECKPOINT // size + 1)
    for pick in range(first_pick, end_pick):
        while load(pick_ptr, sample + 1) <= pick:
            sample += 1
        if pick == load(pick_ptr, sample):
            distances[:size] = np.inf
            picks[pick] = max(start_rows[sample], ptr[sample])
            continue
        row = picks[pick - 1]
        if not allow_repeats:
            distances[row - ptr[sample]] = _EXCLUDED
        furthest = fill_as(WIDTH_16, matrix, _EXCLUDED), get_lane_indices()
        for column in range(0, size, WIDE_LANES):
            d2 = load_first_as(WIDTH_16, matrix, row * size + column, size - column)
            indices = get_lane_indices() + column
            furthest = _apply_distances(d2, distances, 0, indices, column, size, furthest)
        picks[pick] = ptr[sample] + _find_furthest(*furthest)[1]
    return end_pick
