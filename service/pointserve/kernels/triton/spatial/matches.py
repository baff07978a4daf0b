"""Range searches: the points within a radius of each query, or the boxes that contain it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.launch import allocate, launch, read_sizes, reserve
from pointserve.kernels.triton.spatial.common import (
    NO_ROW,
    decode_squared_radius,
    encode_float,
    is_any,
)
from pointserve.kernels.triton.spatial.frames import locate_points
from pointserve.kernels.triton.spatial.tree import (
    ARITY_BITS,
    NO_LEAF,
    QUERIES_PER_PROGRAM,
    Tree,
    compute_squared_distances,
    find_next_leaf,
    load_leaf,
    load_queries,
)

# A selection keeps its best rows in registers. For more rows than these, it makes several passes.
SLOT_COUNTS = (1, 8, 16, 32, 64)
SEARCH_SIZES = ["point_count", "item_count", "sample_count", "stride", "max_count"]
_UNSPECIALIZED = [*SEARCH_SIZES, "radius_bits", "min_radius_bits"]


class Search(NamedTuple):
    """Query points and a tree of items, with the offsets of their samples.

    With `frames`, a match is a box that contains the query. Otherwise it is a point with
    d2 < `radius` ** 2, and either d2 >= `min_radius` ** 2 or d2 == 0.
    """

    tree: Tree
    item_count: int
    points: Tensor
    ptr_points: Tensor
    ptr_items: Tensor
    radius: float = 0
    min_radius: float = 0
    frames: Tensor | None = None

    def launch(self, run: Run, kernel: Any, *args: Any, **options: Any) -> None:
        """Launch `kernel` over the queries, with the arguments of `load_queries` before `args`."""
        launch(
            run,
            kernel,
            len(self.points),
            QUERIES_PER_PROGRAM.value,
            self.tree,
            self.points,
            self.ptr_points,
            self.ptr_items,
            len(self.points),
            self.item_count,
            len(self.ptr_points) - 1,
            self.points.shape[1],
            *args,
            dims=len(self.tree.planes),
            num_warps=1,
            **options,
        )

    def launch_range_search(self, run: Run, kernel: Any, *args: Any, **options: Any) -> None:
        min_radius_bits = encode_float(self.min_radius) if self.min_radius else None
        criteria = encode_float(self.radius), min_radius_bits, self.frames
        self.launch(run, kernel, *criteria, *args, **options)


def choose_slot_count(max_count: int) -> int:
    return next((count for count in SLOT_COUNTS if max_count <= count), SLOT_COUNTS[-1])


def select_lowest_rows(run: Run, search: Search, table: Tensor) -> Tensor:
    """Write each query's lowest matches, ascending, to its row of `table`. Return their counts."""
    counts, width = allocate(run, len(table), torch.int32), table.shape[1]
    arguments = width, counts, None, table, None
    search.launch_range_search(
        run, _select_matches_kernel, *arguments, slot_count=choose_slot_count(width)
    )
    return counts


def find_edges(run: Run, search: Search, max_count: int) -> Tensor:
    """Return the sorted edges [2,E] from each query to its lowest `max_count` matches."""
    counts = allocate(run, len(search.points), torch.int32)
    search.launch_range_search(run, _list_matches_kernel, max_count, counts, None, None)
    reserve(run, len(counts), torch.int64)
    ends = counts.cumsum(0)
    edge_count, largest_count = read_sizes(run, ends[-1], counts.max())
    edges = allocate(run, (2, edge_count), torch.int32)
    if not edge_count:
        return edges
    if largest_count <= SLOT_COUNTS[-1] or largest_count == max_count < search.item_count:
        arguments = largest_count, counts, ends, edges[1], edges[0]
        slot_count = choose_slot_count(largest_count)
        search.launch_range_search(run, _select_matches_kernel, *arguments, slot_count=slot_count)
        return edges

    # No query is truncated, and one sort is cheaper than several passes of the selection.
    keys = allocate(run, edge_count, torch.int64)
    search.launch_range_search(run, _list_matches_kernel, max_count, counts, ends, keys)
    reserve(run, edge_count, torch.int64, copies=4)
    low_and_high_words = keys.sort().values.view(torch.int32).view(-1, 2)
    edges[0], edges[1] = low_and_high_words[:, 1], low_and_high_words[:, 0]
    return edges


@triton.jit
def _find_matches(
    tree,
    query,
    leaf,
    begin,
    end,
    row_limit,
    radius_bits,
    min_radius_bits,
    frames,
    dims: tl.constexpr,
):
    """Return the next leaf from `leaf` on that may have a match, and its rows or NO_ROW."""
    max_d2 = decode_squared_radius(radius_bits, query.dtype.element_ty)
    if frames is not None:
        leaf = find_next_leaf(tree, query, leaf, end, None, max_d2, NO_ROW, row_limit, dims)
        positions, rows = load_leaf(tree, leaf, begin, end)
        is_match, _, _ = locate_points(frames, tl.where(rows == NO_ROW, 0, rows), query)
    else:
        if min_radius_bits is None:
            leaf = find_next_leaf(tree, query, leaf, end, None, max_d2, 0, row_limit, dims)
        else:
            min_d2 = decode_squared_radius(min_radius_bits, query.dtype.element_ty)
            leaf = find_next_leaf(tree, query, leaf, end, min_d2, max_d2, 0, row_limit, dims)
        positions, rows = load_leaf(tree, leaf, begin, end)
        d2 = compute_squared_distances(tree, query, positions, dims)
        is_match = d2 < max_d2
        if min_radius_bits is not None:
            is_match &= (d2 >= min_d2) | (d2 == 0)
    return leaf, tl.where(is_match, rows, NO_ROW)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _list_matches_kernel(
    tree,
    points,
    ptr_points,
    ptr_items,
    point_count,
    item_count,
    sample_count,
    stride,
    radius_bits,
    min_radius_bits,
    frames,
    max_count,
    counts,
    ends,
    keys,
    dims: tl.constexpr,
):
    """Write `counts`, up to `max_count`; or, given `keys`, every (query, row) in tree order."""
    queries, query, begin, end = load_queries(
        points, ptr_points, ptr_items, point_count, item_count, sample_count, stride, dims
    )
    mask = queries < point_count
    if keys is not None:
        output = keys + tl.load(ends + queries, mask, 0) - tl.load(counts + queries, mask, 0)
    count = queries * 0
    leaf = begin >> ARITY_BITS
    while is_any(leaf < NO_LEAF):
        leaf, rows = _find_matches(
            tree, query, leaf, begin, end, NO_ROW, radius_bits, min_radius_bits, frames, dims
        )
        is_match = rows != NO_ROW
        if keys is not None:
            slots = count + tl.cumsum(is_match.to(tl.int32), 1) - 1
            tl.store(output + slots, (queries.to(tl.int64) << 32) | rows, is_match)
        count += tl.sum(is_match.to(tl.int32), 1, keep_dims=True)
        leaf = tl.where(count < max_count, leaf + 1, NO_LEAF)
    if keys is None:
        tl.store(counts + queries, tl.minimum(count, max_count), mask)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _select_matches_kernel(
    tree,
    points,
    ptr_points,
    ptr_items,
    point_count,
    item_count,
    sample_count,
    stride,
    radius_bits,
    min_radius_bits,
    frames,
    max_count,
    counts,
    ends,
    out_rows,
    out_queries,
    dims: tl.constexpr,
    slot_count: tl.constexpr,
):
    """Write each query's lowest rows to a table, with `counts`; or, given `ends`, to edges."""
    queries, query, begin, end = load_queries(
        points, ptr_points, ptr_items, point_count, item_count, sample_count, stride, dims
    )
    mask = queries < point_count
    if ends is None:
        capacity = queries * 0 + max_count
        offset = queries.to(tl.int64) * max_count
    else:
        capacity = tl.load(counts + queries, mask, 0)
        offset = tl.load(ends + queries, mask, 0) - capacity
        end = tl.where(capacity > 0, end, 0)
    slots = tl.arange(0, slot_count)[None, :]
    count = queries * 0
    previous_row = count - 1
    while is_any(begin < end):
        # The slots are unordered, and `ranks` is their order. An empty slot has a distinct value
        # above every row, so the worst slot is always unique.
        size = tl.minimum(capacity - count, slot_count)
        best_rows = tl.where(slots < size, item_count + slots, -1)
        ranks = slots + count * 0
        worst_row = item_count + size - 1
        leaf = begin >> ARITY_BITS
        while is_any(leaf < NO_LEAF):
            leaf, rows = _find_matches(
                tree, query, leaf, begin, end, worst_row, radius_bits, min_radius_bits, frames, dims
            )
            leaf += 1
            rows = tl.where(rows > previous_row, rows, NO_ROW)
            row = tl.min(rows, 1, keep_dims=True)
            while is_any(row < worst_row):
                is_replaced = (best_rows == worst_row) & (row < worst_row)
                is_after = best_rows > row
                rank = size - tl.sum(is_after.to(tl.int32), 1, keep_dims=True)
                ranks = tl.where(is_replaced, rank, ranks + is_after.to(tl.int32))
                best_rows = tl.where(is_replaced, row, best_rows)
                worst_row = tl.max(best_rows, 1, keep_dims=True)
                rows = tl.where(rows == row, NO_ROW, rows)
                row = tl.min(rows, 1, keep_dims=True)
        is_filled = (best_rows >= 0) & (best_rows < item_count)
        tl.store(out_rows + offset + count + ranks, best_rows, is_filled)
        if ends is not None:
            tl.store(out_queries + offset + count + ranks, queries, is_filled)
        count += tl.sum(is_filled.to(tl.int32), 1, keep_dims=True)
        previous_row = worst_row
        end = tl.where((worst_row < item_count) & (count < capacity), end, 0)
    if ends is None:
        tl.store(counts + queries, count, mask)
