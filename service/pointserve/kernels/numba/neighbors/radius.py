"""Radius search and ball query: choosing the index, sizing the result, and assembling it."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import choose_tile_size
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import LANES, int64, load, store
from pointserve.kernels.numba.neighbors import tree_search
from pointserve.kernels.numba.neighbors.distance import pad_coordinates
from pointserve.kernels.numba.neighbors.grid import MAX_RADIUS, build_grid, choose_cell_hash
from pointserve.kernels.numba.neighbors.grid_search import search_grid
from pointserve.kernels.numba.neighbors.hits import allocate_scratch, copy_rows, pad_row
from pointserve.kernels.numba.neighbors.tree import MAX_DEPTH, build_tree
from pointserve.operators.neighbors.primitives import search
from pointserve.operators.neighbors.primitives.search import Clouds, square_radius

# The typical time to search for a query, and to write an int32 of the result.
_QUERY_NS, _ELEMENT_NS = 400, 0.5
# The grid uses three columns. With more than this many, the others usually matter too.
_MAX_GRID_DIMS = 5
# Up to this `max_count`, allocating a full list for each query is cheaper than counting first.
_MAX_PREALLOCATED_COUNT = 256
# An int32 in its tile's list, and two in the result.
_BYTES_PER_EDGE = 12

_NO_HITS = np.empty(0, np.int32)


class _Hits(NamedTuple):
    """Each query's hit count, and the hits of each tile of `tile_size` queries.

    Those of tile t are concatenated in `rows` from `offsets[0, t]` on, and the earlier tiles have
    `offsets[1, t]` in all.
    """

    tile_size: int
    offsets: Array
    counts: Array
    rows: Array


@search.find_radius_edges.register("numba")
def find_radius_edges(run: Run, clouds: Clouds, r: float, max_count: int) -> Array:
    hits = _find_hits(run, clouds, 0, r, max_count)
    edges = run.empty((2, int(hits.offsets[1, -1])), np.int32)
    _assemble_result(run, _write_edges, hits, edges)
    return edges


@search.find_ball_neighbors.register("numba")
def find_ball_neighbors(
    run: Run, clouds: Clouds, min_radius: float, r: float, k: int
) -> tuple[Array, Array]:
    table = run.empty((len(clouds.y), k), np.int32)
    hits = _find_hits(run, clouds, min_radius, r, min(k, len(clouds.x)))
    _assemble_result(run, _write_table, hits, table)
    return table, hits.counts


def _assemble_result(run: Run, write_tiles: Callable[..., None], hits: _Hits, out: Array) -> None:
    tile_count = hits.offsets.shape[1] - 1
    ns_per_tile = _ELEMENT_NS * (out.size + len(hits.counts)) / max(tile_count, 1)
    run.distribute_tasks("assemble", tile_count, ns_per_tile, write_tiles, *hits, out)


def _find_hits(run: Run, clouds: Clouds, min_radius: float, r: float, max_count: int) -> _Hits:
    query_count = len(clouds.y)
    tile_size = choose_tile_size(query_count, _QUERY_NS)
    d2_range = square_radius(min_radius, clouds.x), square_radius(r, clouds.x)
    if max_count == 0 or d2_range[1] == 0:
        offsets = np.zeros((2, 2), np.int64)
        return _Hits(query_count, offsets, run.zeros(query_count, np.int32), _NO_HITS)
    counts = run.empty(query_count, np.int32)
    search_queries = _build_search(run, clouds, r, d2_range, counts)
    # Only for stopping early: an update that a race between threads loses delays the error.
    running_total = 0

    def count_tile(start: int, stop: int) -> int:
        nonlocal running_total
        hit_count = search_queries(start, stop, max_count, _NO_HITS, _NO_HITS)
        running_total += hit_count
        description = f"{running_total:,} edges or more"
        run.memory.check_available(_BYTES_PER_EDGE * running_total, description)
        return hit_count

    if (
        max_count > _MAX_PREALLOCATED_COUNT
        or _BYTES_PER_EDGE * query_count * max_count > run.memory.available
    ):
        starts = [0, *accumulate(run.tiles("count", query_count, tile_size, count_tile))]
        run.memory.check_available(_BYTES_PER_EDGE * starts[-1], f"{starts[-1]:,} edges")
        max_count = int(counts.max(initial=1))
        run.reserve(max_count, np.int32, copies=3 * run.thread_count)
    else:
        starts = [*range(0, query_count * max_count, tile_size * max_count)]
        starts.append(query_count * max_count)
    rows = run.empty(starts[-1], np.int32)

    def search_tile(start: int, stop: int) -> int:
        tile_rows = rows[starts[start // tile_size] :]
        return search_queries(start, stop, max_count, allocate_scratch(max_count), tile_rows)

    hit_counts = run.tiles("search", query_count, tile_size, search_tile)
    return _Hits(tile_size, np.array([starts, [0, *accumulate(hit_counts)]]), counts, rows)


def _build_search(
    run: Run, clouds: Clouds, r: float, d2_range: Any, counts: Array
) -> Callable[..., int]:
    """Index `x`. Return `search(start, stop, max_count, scratch, hits)`, which counts the hits."""
    x, y = pad_coordinates(run, clouds.x), pad_coordinates(run, clouds.y)
    index: tuple[Any, ...]
    if uses_grid := (d2_range[0] == 0 and x.shape[1] <= _MAX_GRID_DIMS):
        radius = min(float(x.dtype.type(r)), MAX_RADIUS)
        cell_hash = choose_cell_hash(run, x, radius)
        index = *build_grid(run, x, clouds.ptr_x, cell_hash), *cell_hash, radius
    else:
        index = build_tree(run, x, clouds.ptr_x, tree_search.LEAF_SIZE)
    search_kernel: Any = search_grid if uses_grid else tree_search.search_tree
    arguments = y, clouds.ptr_x, clouds.ptr_y, *index, d2_range, counts

    def search_queries(start: int, stop: int, *lists: Any) -> int:
        hit_count, stack = 0, np.empty((LANES + 1) * MAX_DEPTH, np.int32)
        while start < stop:
            run.checkpoint()
            start, hit_count = search_kernel(start, stop, hit_count, *arguments, *lists, stack)
        return hit_count

    return search_queries


@kernel
def _write_edges(
    start: int, stop: int, tile_size: int, offsets: Array, counts: Array, rows: Array, edges: Array
) -> None:
    for tile in range(start, stop):
        position = offsets.shape[1] + tile
        edge, end = load(offsets, position), load(offsets, position + 1)
        copy_rows(rows, load(offsets, tile), end - edge, edges, edges.shape[1] + edge)
        query = tile * tile_size
        while edge < end:
            for i in range(load(counts, query)):
                store(edges, edge + i, query)
            edge += load(counts, query)
            query += 1


@kernel
def _write_table(
    start: int, stop: int, tile_size: int, offsets: Array, counts: Array, rows: Array, table: Array
) -> None:
    for tile in range(start, stop):
        offset = load(offsets, tile)
        for query in range(tile * tile_size, min((tile + 1) * tile_size, len(table))):
            count = int64(load(counts, query))
            copy_rows(rows, offset, count, table, query * table.shape[1])
            pad_row(table, query, count)
            offset += count
