"""The search for points inside boxes."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.errors import LimitError
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.operators.boxes.primitives.frames import compute_frames, locate_points


class BoxSearch(NamedTuple):
    """Points [N,3+] and boxes [B,7+], with the offsets of their samples."""

    points: Array
    boxes: Array
    ptr_points: Array
    ptr_boxes: Array
    margin: float

    @classmethod
    def from_host_sample(cls, points: Array, boxes: Array) -> Self:
        """Return the search in a single sample of host arrays, without a margin."""
        ptr_points, ptr_boxes = np.array([[0, len(points)], [0, len(boxes)]], np.int32)
        return cls(points, boxes, ptr_points, ptr_boxes, 0)


def compute_row_ranges(run: Run, search: BoxSearch) -> Array:
    """Return [B,2]: the start and stop of the point rows in each box's sample."""
    run.reserve((len(search.boxes), 2), np.int32)
    run.reserve((len(search.ptr_boxes), 5), np.int32)
    sample_ranges = np.empty((len(search.ptr_points) - 1, 2), np.int32)
    sample_ranges[:, 0], sample_ranges[:, 1] = search.ptr_points[:-1], search.ptr_points[1:]
    return sample_ranges.repeat(search.ptr_boxes[1:] - search.ptr_boxes[:-1], axis=0)


def visit_boxes(run: Run, search: BoxSearch, visit: Callable[[int, Array, Array], None]) -> None:
    """Call `visit(box, frame, rows)` for each non-empty box in order, with its points' rows."""
    frames = compute_frames(run, search.boxes, search.margin)
    row_ranges = compute_row_ranges(run, search)
    run.reserve(len(search.points), search.points.dtype, copies=12)
    planes = np.ascontiguousarray(search.points[:, :3].T)
    with run.one_tile("locate", len(frames)):
        for box, (frame, (start, stop)) in enumerate(zip(frames, row_ranges, strict=True)):
            run.checkpoint()
            is_inside, _, _ = locate_points(frame, *planes[:, start:stop])
            if is_inside.any():
                visit(box, frame, start + np.flatnonzero(is_inside))


class PairList:
    """Accumulates pairs of int32 within the memory budget."""

    # The Python overhead of one chunk, in int32 elements.
    _CHUNK_OVERHEAD = 40

    def __init__(self, run: Run) -> None:
        self._run, self._chunks, self._count = run, [np.empty((2, 0), np.int32)], 0

    def extend(self, first: Array, second: Array) -> None:
        self._count += len(first)
        check_pair_count(self._count)
        self._run.reserve(4 * len(first) + self._CHUNK_OVERHEAD, np.int32)
        self._chunks.append(np.array([first, second], np.int32))

    def to_array(self) -> Array:
        return np.concatenate(self._chunks, axis=1)


def check_pair_count(pair_count: int) -> None:
    if pair_count > INT32_MAX:
        detail = f"the boxes contain {pair_count:,} points or more; the limit is {INT32_MAX:,}"
        raise LimitError(detail)


def sort_pairs(run: Run, major: Array, minor: Array) -> Array:
    """Return [2,E]: the pairs of non-negative int32, sorted by `major` and then by `minor`."""
    keys, pairs = run.empty(len(major), np.int64), run.empty((2, len(major)), np.int32)
    np.left_shift(major, 32, out=keys, dtype=np.int64)
    keys |= minor
    keys.sort()
    pairs[1] = keys  # The cast keeps the low 32 bits.
    np.right_shift(keys, 32, out=pairs[0], casting="unsafe")
    return pairs


@Primitive
def find_containing_box(run: Run, search: BoxSearch) -> Array:
    """Return the lowest box that contains each point, or -1."""
    box_index = run.full(len(search.points), -1, np.int32)

    def assign_box(box: int, _: Array, rows: Array) -> None:
        box_index[rows[box_index[rows] < 0]] = box

    visit_boxes(run, search, assign_box)
    return box_index


@Primitive
def find_point_box_edges(run: Run, search: BoxSearch) -> Array:
    """Return [2,E]: each point with each box that contains it, in ascending order."""
    edges = PairList(run)
    visit_boxes(run, search, lambda box, _, rows: edges.extend(rows, np.full(len(rows), box)))
    with run.one_tile("sort", len(search.points)):
        return sort_pairs(run, *edges.to_array())


@Primitive
def sample_box_points(run: Run, search: BoxSearch, slot_count: int) -> tuple[Array, Array]:
    """Return each box's lowest rows [B, slot_count], repeated cyclically, and their count [B].

    An empty box has -1 in every slot.
    """
    indices = run.full((len(search.boxes), slot_count), -1, np.int32)
    counts = run.zeros(len(search.boxes), np.int32)
    run.reserve(slot_count, np.int64, copies=2)

    def fill_slots(box: int, _: Array, rows: Array) -> None:
        counts[box] = min(len(rows), slot_count)
        indices[box] = rows[np.arange(slot_count) % counts[box]]

    visit_boxes(run, search, fill_slots)
    return indices, counts
