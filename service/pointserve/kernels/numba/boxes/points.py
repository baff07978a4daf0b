"""The search for points inside boxes: each box queries a tree of the points."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pointserve.core.arrays import Array, make_contiguous
from pointserve.core.run import Run
from pointserve.kernels.numba.boxes.duplicates import find_earlier_duplicates
from pointserve.kernels.numba.boxes.point_tree import (
    LEAF_SIZE,
    LEAF_STEPS,
    STACK_SIZE,
    PointTree,
    build_point_tree,
    find_leaf_points,
    load_frame,
    push_top_groups,
    remove_leaf,
    visit_next_group,
)
from pointserve.kernels.numba.boxes.scheduling import STEPS_PER_CHECKPOINT, run_traversals
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import count_bits, find_lowest_bit, int64, load, store
from pointserve.kernels.numba.neighbors.tree import build_tree, get_rows
from pointserve.operators.boxes.primitives import points as primitives
from pointserve.operators.boxes.primitives.frames import compute_frames
from pointserve.operators.boxes.primitives.points import (
    BoxSearch,
    check_pair_count,
    compute_row_ranges,
    sort_pairs,
)

# Sorting a leaf's points spatially takes about as long as testing them against this many boxes.
_SORT_COST_IN_TESTS = 256
# The cost of one box, for choosing tile sizes. In scan order, it tests a small share of the leaves.
_NS_PER_BOX, _NS_PER_BOX_AND_LEAF = 100, 8


class Queries(NamedTuple):
    """The boxes' frames and ranges of rows, and the tree that they query."""

    frames: Array
    row_ranges: Array
    tree: PointTree
    is_in_row_order: bool


def prepare_queries(run: Run, search: BoxSearch, skip_duplicates: bool = False) -> Queries:
    """Build the tree in row order, in which a scan is coherent, unless sorting is faster.

    With `skip_duplicates`, a box that repeats an earlier one of its sample may get no rows.
    """
    points, frames = search.points, compute_frames(run, search.boxes, search.margin)
    run.reserve(len(points), np.int32)
    tree = build_point_tree(run, points, np.arange(len(points), dtype=np.int32))
    queries = Queries(frames, compute_row_ranges(run, search), tree, True)
    if len(frames) <= _SORT_COST_IN_TESTS or len(points) <= LEAF_SIZE:
        return queries
    if skip_duplicates:
        run.reserve(len(frames), np.int64, copies=2)
        earlier, ranges = find_earlier_duplicates(run, frames), queries.row_ranges.view(np.int64)
        ranges[(earlier[:, None] >= 0) & (ranges[earlier] == ranges)] = 0
    step_budget = np.array([_SORT_COST_IN_TESTS * LEAF_STEPS * len(tree.planes)])
    with run.one_tile("estimate", len(frames)):
        run_traversals(0, len(frames), run, STACK_SIZE, _estimate_steps, queries, step_budget)
    if step_budget[0] >= 0:
        return queries
    if points.shape[1] > 3:
        run.reserve((len(points), 3), points.dtype)
        points = make_contiguous(points[:, :3], points.dtype)
    sorted_tree = build_tree(run, points, search.ptr_points, LEAF_SIZE)
    rows = get_rows(sorted_tree, len(search.ptr_points) - 1)
    return queries._replace(tree=build_point_tree(run, points, rows), is_in_row_order=False)


def _estimate_ns_per_box(queries: Queries) -> float:
    return _NS_PER_BOX + _NS_PER_BOX_AND_LEAF * len(queries.tree.planes)


@primitives.find_containing_box.register("numba")
def find_containing_box(run: Run, search: BoxSearch) -> Array:
    """Each tile takes subtrees, and tests all boxes against them in ascending order."""
    box_index = run.full(len(search.points), -1, np.int32)
    frames, _, tree, _ = queries = prepare_queries(run, search, skip_duplicates=True)
    assigned_masks = run.zeros(len(tree.planes), np.int64)

    def assign_subtrees(start: int, stop: int) -> None:
        arguments = queries, start, stop, assigned_masks, box_index
        run_traversals(0, len(frames), run, STACK_SIZE, _assign_boxes, *arguments)

    ns_per_group = len(frames) * _estimate_ns_per_box(queries) / max(tree.top_group_count, 1)
    run.distribute_tasks("locate", tree.top_group_count, ns_per_group, assign_subtrees)
    return box_index


@primitives.find_point_box_edges.register("numba")
def find_point_box_edges(run: Run, search: BoxSearch) -> Array:
    def list_boxes(start: int, offsets: Array, _: Array) -> Array:
        return _expand_offsets(run, offsets, start)

    boxes, rows = label_box_points(run, prepare_queries(run, search), list_boxes)
    with run.one_tile("sort", len(search.points)):
        return sort_pairs(run, rows, boxes)


@primitives.sample_box_points.register("numba")
def sample_box_points(run: Run, search: BoxSearch, slot_count: int) -> tuple[Array, Array]:
    box_count = len(search.boxes)
    indices, counts = run.empty((box_count, slot_count), np.int32), run.empty(box_count, np.int32)
    queries = prepare_queries(run, search)
    run.reserve(box_count + 1, np.int64)
    offsets = np.arange(0, indices.size + 1, slot_count)

    def sample_tile(start: int, stop: int) -> None:
        arguments = queries, offsets, indices.reshape(-1), counts
        run_traversals(start, stop, run, STACK_SIZE, _select_rows, *arguments)
        if not queries.is_in_row_order:
            indices[start:stop].view(np.uint32).sort()  # As uint32, the padding of -1 is last.
        _repeat_rows(start, stop, counts, indices)

    run.distribute_tasks(
        "locate", box_count, _estimate_ns_per_box(queries) + slot_count, sample_tile
    )
    return indices, counts


def label_box_points(
    run: Run, queries: Queries, compute_labels: Callable[[int, Array, Array], Array]
) -> tuple[Array, Array]:
    """Return an int32 label and the row of each point in each box, by box and then by row.

    Each tile calls `compute_labels(start, offsets, rows)`, where box `start + i` contains
    `rows[offsets[i] : offsets[i + 1]]`.
    """

    def label_tile(start: int, stop: int) -> tuple[Array, Array]:
        box_count, row_ranges = stop - start, queries.row_ranges[start:stop]
        tile = queries._replace(frames=queries.frames[start:stop], row_ranges=row_ranges)
        counts, offsets = run.empty(box_count, np.int32), run.zeros(box_count + 1, np.int64)
        run_traversals(0, box_count, run, STACK_SIZE, _count_points, tile, offsets)
        rows = run.empty(offsets[-1], np.int32)
        run_traversals(0, box_count, run, STACK_SIZE, _select_rows, tile, offsets, rows, counts)
        if not queries.is_in_row_order:
            rows = sort_pairs(run, _expand_offsets(run, offsets), rows)[1]
        return compute_labels(start, offsets, rows), rows

    ns_per_box = 2 * _estimate_ns_per_box(queries)
    tiles = run.distribute_tasks("locate", len(queries.frames), ns_per_box, label_tile)
    check_pair_count(pair_count := sum(len(rows) for _, rows in tiles))
    labels, rows = run.empty((2, pair_count), np.int32)
    for array, chunks in zip((labels, rows), zip(*tiles, strict=True), strict=False):
        np.concatenate(chunks, out=array)
    return labels, rows


def _expand_offsets(run: Run, offsets: Array, start: int = 0) -> Array:
    """Return the box, counted from `start`, of each entry that `offsets` delimits."""
    run.reserve(int(offsets[-1]) + 3 * len(offsets), np.int32)
    boxes = np.arange(start, start + len(offsets) - 1, dtype=np.int32)
    return boxes.repeat(offsets[1:] - offsets[:-1])


@inline
def _load_query(queries: Queries, box: int) -> tuple[Any, int, int]:
    row_ranges = queries.row_ranges
    return load_frame(queries.frames, box), load(row_ranges, 2 * box), load(row_ranges, 2 * box + 1)


@kernel
def _estimate_steps(box: int, stop: int, stack: Array, queries: Queries, budget: Array) -> int:
    """Subtract the steps that the queries would take from `budget[0]`, until it is negative."""
    tree, step_count = queries.tree, 0
    while box < stop and step_count < STEPS_PER_CHECKPOINT and step_count <= budget[0]:
        frame, start_row, stop_row = _load_query(queries, box)
        size = push_top_groups(stack, int64(0), tree.top_group_count)
        while size:
            size, _, leaves = visit_next_group(tree, frame, start_row, stop_row, stack, size)
            step_count += 1 + LEAF_STEPS * count_bits(leaves)
        box += 1
    budget[0] -= step_count
    return box if budget[0] >= 0 else stop


@kernel
def _assign_boxes(
    box: int,
    stop: int,
    stack: Array,
    queries: Queries,
    start_group: int,
    stop_group: int,
    assigned_masks: Array,
    box_index: Array,
) -> int:
    """Assign each box its unassigned points. A fully assigned leaf is removed from the tree."""
    tree, step_count = queries.tree, 0
    while box < stop and step_count < STEPS_PER_CHECKPOINT:
        frame, start_row, stop_row = _load_query(queries, box)
        size = push_top_groups(stack, start_group, stop_group) if start_row < stop_row else 0
        step_count += 1
        while size:
            size, first, leaves = visit_next_group(tree, frame, start_row, stop_row, stack, size)
            step_count += 1 + LEAF_STEPS * count_bits(leaves)
            while leaves:
                leaf = first + find_lowest_bit(leaves)
                leaves &= leaves - 1
                inside = find_leaf_points(tree, frame, start_row, stop_row, leaf)
                assigned = load(assigned_masks, leaf)
                store(assigned_masks, leaf, assigned | inside)
                if assigned | inside == -1:
                    remove_leaf(tree, leaf)
                inside &= ~assigned
                while inside:
                    row = load(tree.rows, leaf * LEAF_SIZE + find_lowest_bit(inside))
                    inside &= inside - 1
                    store(box_index, row, box)
        box += 1
    return box


@kernel
def _count_points(box: int, stop: int, stack: Array, queries: Queries, offsets: Array) -> int:
    """Add each box's point count to `offsets[box]`, and store it at `offsets[box + 1]`."""
    tree, step_count = queries.tree, 0
    while box < stop and step_count < STEPS_PER_CHECKPOINT:
        frame, start_row, stop_row = _load_query(queries, box)
        count, size = 0, push_top_groups(stack, int64(0), tree.top_group_count)
        while size:
            size, first, leaves = visit_next_group(tree, frame, start_row, stop_row, stack, size)
            step_count += 1 + LEAF_STEPS * count_bits(leaves)
            while leaves:
                leaf = first + find_lowest_bit(leaves)
                leaves &= leaves - 1
                count += count_bits(find_leaf_points(tree, frame, start_row, stop_row, leaf))
        store(offsets, box + 1, load(offsets, box) + count)
        box += 1
    return box


@kernel
def _select_rows(
    box: int, stop: int, stack: Array, queries: Queries, offsets: Array, rows: Array, counts: Array
) -> int:
    """Fill `rows[offsets[b] : offsets[b + 1]]` with the lowest rows in box b, padded with -1.

    They ascend if the tree is in row order. Otherwise a full list becomes a max-heap, whose root
    bounds the rows that remain to be searched.
    """
    tree, step_count = queries.tree, 0
    while box < stop and step_count < STEPS_PER_CHECKPOINT:
        frame, start_row, stop_row = _load_query(queries, box)
        offset, count, is_heap = load(offsets, box), 0, False
        capacity = load(offsets, box + 1) - offset
        size = push_top_groups(stack, int64(0), tree.top_group_count) if capacity else 0
        while size and not (count == capacity and queries.is_in_row_order):
            size, first, leaves = visit_next_group(tree, frame, start_row, stop_row, stack, size)
            step_count += 1 + LEAF_STEPS * count_bits(leaves)
            while leaves:
                leaf = first + find_lowest_bit(leaves)
                leaves &= leaves - 1
                inside = find_leaf_points(tree, frame, start_row, stop_row, leaf)
                step_count += count_bits(inside)
                while inside:
                    row = load(tree.rows, leaf * LEAF_SIZE + find_lowest_bit(inside))
                    inside &= inside - 1
                    if count < capacity:
                        store(rows, offset + count, row)
                        count += 1
                    elif not queries.is_in_row_order:
                        for node in range(-1 if is_heap else capacity // 2 - 1, -1, -1):
                            _sift_down(rows, offset, capacity, node, load(rows, offset + node))
                        if row < load(rows, offset):
                            _sift_down(rows, offset, capacity, int64(0), row)
                        stop_row, is_heap = load(rows, offset), True
        for slot in range(count, capacity):
            store(rows, offset + slot, -1)
        store(counts, box, count)
        box += 1
    return box


@inline
def _sift_down(heap: Array, offset: int, size: int, node: int, value: int) -> None:
    """Replace `node` with `value` in the max-heap of `size` entries at `offset`."""
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size and load(heap, offset + child + 1) > load(heap, offset + child):
            child += 1
        if load(heap, offset + child) <= value:
            break
        store(heap, offset + node, load(heap, offset + child))
        node = child
    store(heap, offset + node, value)


@kernel
def _repeat_rows(start: int, stop: int, counts: Array, indices: Array) -> None:
    slot_count = indices.shape[1]
    for box in range(start, stop):
        count, offset = load(counts, box), box * slot_count
        for slot in range(count, slot_count if count else 0):
            store(indices, offset + slot, load(indices, offset + slot - count))
