"""`knn` and its gradient."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.reduction import reduce_groups
from pointserve.kernels.triton.launch import allocate_filled, register_kernel, reserve
from pointserve.kernels.triton.neighbors.radius import Clouds
from pointserve.kernels.triton.spatial.common import INF, NO_ROW, is_any
from pointserve.kernels.triton.spatial.matches import SEARCH_SIZES, Search, choose_slot_count
from pointserve.kernels.triton.spatial.morton import compute_morton_keys
from pointserve.kernels.triton.spatial.tree import (
    ARITY_BITS,
    NO_LEAF,
    build_tree,
    compute_squared_distances,
    find_next_leaf,
    load_leaf,
    load_queries,
)
from pointserve.operators.neighbors.primitives import search


@register_kernel(search.find_nearest_neighbors)
def find_nearest_neighbors(run: Run, clouds: Clouds, k: int) -> tuple[Tensor, Tensor]:
    x, y, ptr_x, ptr_y = clouds
    indices = allocate_filled(run, (len(y), k), -1, torch.int32)
    dist2 = allocate_filled(run, (len(y), k), math.inf, y.dtype)
    if len(x) and indices.numel():
        tree, keys = build_tree(run, x, x, ptr_x)
        start_positions = None
        if keys is not None:
            reserve(run, len(y), torch.int32)
            query_keys = compute_morton_keys(run, y, ptr_y, x)
            start_positions = torch.searchsorted(keys, query_keys, out_int32=True)
        arguments = k, start_positions, indices, dist2
        Search(tree, len(x), y, ptr_y, ptr_x).launch(
            run, _select_nearest_kernel, *arguments, slot_count=choose_slot_count(k)
        )
    return indices, dist2


@triton.jit
def _is_before(d2, row, other_d2, other_row):
    return (d2 < other_d2) | ((d2 == other_d2) & (row < other_row))


@triton.jit
def _find_nearest(d2, rows):
    nearest_d2 = tl.min(d2, 1, keep_dims=True)
    return nearest_d2, tl.min(tl.where(d2 == nearest_d2, rows, NO_ROW), 1, keep_dims=True)


@triton.jit(do_not_specialize=SEARCH_SIZES)
def _select_nearest_kernel(
    tree,
    points,
    ptr_points,
    ptr_items,
    point_count,
    item_count,
    sample_count,
    stride,
    max_count,
    start_positions,
    indices,
    dist2,
    dims: tl.constexpr,
    slot_count: tl.constexpr,
):
    """Select as `_select_matches_kernel` does, but by (d2, row)."""
    dtype: tl.constexpr = points.dtype.element_ty
    queries, query, begin, end = load_queries(
        points, ptr_points, ptr_items, point_count, item_count, sample_count, stride, dims
    )
    # The search starts at the query's position on the Morton curve, which gives a tight bound
    # early. It then wraps around to the sample's first position.
    start = begin
    if start_positions is not None:
        start = tl.load(start_positions + queries, queries < point_count, 0) - slot_count // 2
        start = tl.maximum((tl.minimum(start, end - 1) >> ARITY_BITS) << ARITY_BITS, begin)
    slots = tl.arange(0, slot_count)[None, :]
    output_offset = queries.to(tl.int64) * max_count
    previous_d2, previous_row = tl.full(queries.shape, -1, dtype), queries * 0
    count = 0
    while is_any(begin < end):
        size = tl.minimum(max_count - count, slot_count)
        ranks = slots + queries * 0
        best_d2 = tl.where(ranks < size, INF, -1.0).to(dtype)
        best_rows = item_count + ranks
        worst_d2 = tl.full(queries.shape, INF, dtype)
        worst_row = queries * 0 + item_count + size - 1
        leaf, stop = start >> ARITY_BITS, end
        while is_any(leaf < NO_LEAF):
            leaf = find_next_leaf(tree, query, leaf, stop, None, worst_d2, worst_row, NO_ROW, dims)
            positions, rows = load_leaf(tree, leaf, begin, stop)
            wraps = (leaf == NO_LEAF) & (stop > start) & (start > begin)
            leaf = tl.where(wraps, begin >> ARITY_BITS, leaf + 1)
            stop = tl.where(wraps, start, stop)

            d2 = compute_squared_distances(tree, query, positions, dims)
            is_new = (rows != NO_ROW) & _is_before(previous_d2, previous_row, d2, rows)
            d2, rows = tl.where(is_new, d2, INF), tl.where(is_new, rows, NO_ROW)
            new_d2, new_row = _find_nearest(d2, rows)
            is_inserted = _is_before(new_d2, new_row, worst_d2, worst_row)
            while is_any(is_inserted):
                is_replaced = (best_rows == worst_row) & is_inserted
                is_after = _is_before(new_d2, new_row, best_d2, best_rows).to(tl.int32)
                rank = size - tl.sum(is_after, 1, keep_dims=True)
                ranks = tl.where(is_replaced, rank, ranks + is_after)
                best_d2 = tl.where(is_replaced, new_d2, best_d2)
                best_rows = tl.where(is_replaced, new_row, best_rows)
                worst_d2 = tl.max(best_d2, 1, keep_dims=True)
                worst_row = tl.max(tl.where(ranks == size - 1, best_rows, 0), 1, keep_dims=True)
                d2, rows = (
                    tl.where(rows == new_row, INF, d2),
                    tl.where(rows == new_row, NO_ROW, rows),
                )
                new_d2, new_row = _find_nearest(d2, rows)
                is_inserted = _is_before(new_d2, new_row, worst_d2, worst_row)
        tl.store(indices + output_offset + count + ranks, best_rows, best_rows < item_count)
        tl.store(dist2 + output_offset + count + ranks, best_d2, best_rows < item_count)
        count += size
        previous_d2, previous_row = worst_d2, worst_row
        end = tl.where((worst_row < item_count) & (count < max_count), end, 0)


@register_kernel(search.compute_distance_gradients)
def compute_distance_gradients(
    run: Run, grad_out: Tensor, x: Tensor, y: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor]:
    if not (x.numel() and indices.numel()):
        return allocate_filled(run, x.shape, 0, x.dtype), allocate_filled(run, y.shape, 0, y.dtype)
    reserve(run, (*indices.shape, x.shape[1] + 1), torch.float64, copies=3)
    is_valid = (indices >= 0) & (indices < len(x))
    offsets = x[indices.clamp(0, len(x) - 1)].double() - y[:, None]
    terms = torch.where(is_valid[..., None], 2 * offsets * grad_out[..., None], 0)
    grad_x: Any = reduce_groups(run, terms.flatten(0, 1), indices.flatten(), len(x), "sum").values
    return grad_x.to(x.dtype), (0 - terms.sum(1)).to(y.dtype)
