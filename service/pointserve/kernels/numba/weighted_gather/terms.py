"""Sums of listed terms. Terms are grouped by target, so each output row is written once."""

from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.grouping.members import list_members
from pointserve.kernels.numba.jit import inline, kernel
from pointserve.kernels.numba.jit.simd import int64, load, store, where
from pointserve.kernels.numba.weighted_gather.rows import (
    MIN_PREFETCHED_WIDTH,
    NS_PER_CHANNEL,
    NS_PER_ROW,
    dot_four_rows,
    prefetch_row,
    split_channels,
    sum_rows,
)
from pointserve.operators.weighted_gather.primitives import terms as primitives
from pointserve.operators.weighted_gather.primitives.terms import TermIndex, Terms

# Terms per segment of `sum_rows`. So many float32 additions stay within 4e-6 of the exact sum.
_BATCH_SIZE = 64
# Targets with few terms are summed together, up to about this many output elements at a time.
_ELEMENTS_PER_RUN = 512
_NO_INDEX = np.empty(0, np.int32)
# Terms between a row's prefetch and its use.
_PREFETCH_DISTANCE = 12


def _to_kernel_index(index: TermIndex) -> tuple[Array, float]:
    """Return an array and a divisor's reciprocal. Kernels use the array unless it is empty."""
    return (_NO_INDEX, 1 / index) if isinstance(index, int) else (index, 1.0)


@inline
def _load_index(array: Array, reciprocal: float, term: int) -> int:
    """Multiplying is faster than dividing. The added half exceeds its rounding error."""
    return int64(load(array, term)) if len(array) else int64((term + 0.5) * reciprocal)


@primitives.sum_terms.register("numba")
def sum_terms(run: Run, values: Array, terms: Terms, target_count: int) -> Array:
    channel_count = values.shape[1]
    out = run.empty((target_count, channel_count), values.dtype)
    run.reserve((run.thread_count, channel_count), np.float64)
    starts, order = _group_by_target(run, terms, target_count)
    weights = np.empty(0, values.dtype) if terms.weights is None else terms.weights
    sources, source_reciprocal = _to_kernel_index(terms.source)
    weight_indices, weight_reciprocal = _to_kernel_index(terms.weight_index)
    indices = sources, source_reciprocal, weight_indices, weight_reciprocal
    # Whether `sources` and `weights` already have one entry per term, in the order of the targets.
    is_listed = len(sources) and len(weights) and not (len(order) or len(weight_indices))
    run.reserve(0 if is_listed else terms.term_count, np.int32, copies=1 + values.itemsize // 4)

    def sum_tile(start: int, stop: int) -> None:
        begin, end = int(starts[start]), int(starts[stop])
        if is_listed:
            rows, factors = sources[begin:end], weights[begin:end]
        else:
            rows, factors = np.empty(end - begin, np.int32), np.empty(end - begin, values.dtype)
            _list_terms(begin, order, *indices, weights, rows, factors)
        scratch = np.empty(_ELEMENTS_PER_RUN + 2, np.int32), np.empty(channel_count, np.float64)
        for channels in split_channels(run, channel_count, end - begin):
            _sum_targets(start, stop, *channels, starts, rows, factors, values, out, *scratch)

    rows_per_target = 1 + terms.term_count / max(target_count, 1)
    ns_per_target = rows_per_target * (NS_PER_ROW + NS_PER_CHANNEL * channel_count)
    run.distribute_tasks("sum", target_count, ns_per_target, sum_tile)
    return out


def _group_by_target(run: Run, terms: Terms, target_count: int) -> tuple[Array, Array]:
    """Return each target's range in an order of the terms, which is empty if they are sorted."""
    starts = run.empty(target_count + 1, np.int32)
    if isinstance(terms.target, int):
        _fill_uniform_starts(terms.target, terms.term_count, starts)
        return starts, _NO_INDEX
    task_count = terms.term_count + 1
    if all(
        run.distribute_tasks("scan", task_count, 0.5, _fill_sorted_starts, terms.target, starts)
    ):
        return starts, _NO_INDEX
    return list_members(run, terms.target, target_count)


@kernel
def _fill_uniform_starts(divisor: int, term_count: int, starts: Array) -> None:
    for target in range(len(starts)):
        store(starts, target, min(target * divisor, term_count))


@kernel
def _fill_sorted_starts(start: int, stop: int, targets: Array, starts: Array) -> bool:
    """Store where each target's terms begin, and return False if `targets` is not sorted."""
    previous = int64(load(targets, start - 1)) if start else -1
    for term in range(start, stop):
        current = int64(load(targets, term)) if term < len(targets) else len(starts) - 1
        if current != previous:
            if current < previous:
                return False
            for target in range(previous + 1, current + 1):
                store(starts, target, term)
            previous = current
    return True


@kernel
def _list_terms(
    begin: int,
    order: Array,
    sources: Array,
    source_reciprocal: float,
    weight_indices: Array,
    weight_reciprocal: float,
    weights: Array,
    rows: Array,
    factors: Array,
) -> None:
    """Store the source row, or -1, and the factor of each term from the position `begin` on."""
    for i in range(len(rows)):
        term = int64(load(order, begin + i)) if len(order) else begin + i
        weight = _load_index(weight_indices, weight_reciprocal, term)
        store(rows, i, where(weight >= 0, _load_index(sources, source_reciprocal, term), -1))
        store(factors, i, load(weights, weight) if weight >= 0 and len(weights) else 1)


@kernel
def _sum_targets(
    start: int,
    stop: int,
    first_channel: int,
    width: int,
    starts: Array,
    rows: Array,
    factors: Array,
    values: Array,
    out: Array,
    run_starts: Array,
    totals: Array,
) -> None:
    """Sum the targets `start:stop`, whose terms `rows` and `factors` list."""
    stride, first_term = values.shape[1], load(starts, start)
    writable_end, max_run_size = stop * stride * (width == stride), _ELEMENTS_PER_RUN // width + 1
    target, begin = start, int64(0)
    while target < stop:
        # A run is either whole targets, or one batch of a target whose sum is kept in float64.
        target_begin = load(starts, target) - first_term
        target_end = load(starts, target + 1) - first_term
        has_batches, run_size = target_end - target_begin > _BATCH_SIZE, int64(1)
        store(run_starts, 0, begin)
        end = min(begin + _BATCH_SIZE, target_end)
        store(run_starts, 1, end)
        for other in range(target + 1, target if has_batches else min(target + max_run_size, stop)):
            other_end = load(starts, other + 1) - first_term
            if other_end - end > _BATCH_SIZE:
                break
            run_size, end = run_size + 1, other_end
            store(run_starts, run_size, end)
        if width >= MIN_PREFETCHED_WIDTH:
            for i in range(begin + _PREFETCH_DISTANCE, min(end + _PREFETCH_DISTANCE, len(rows))):
                prefetch_row(values, load(rows, i) * stride + first_channel)
        offset, segments = target * stride + first_channel, (rows, factors, run_starts, run_size)
        sum_rows(values, first_channel, stride, width, segments, out, offset, writable_end)
        for column in range(width if has_batches else 0):
            earlier_total = where(begin > target_begin, load(totals, column), 0.0)
            total = earlier_total + load(out, offset + column)
            store(totals, column, total)
            store(out, offset + column, total)
        target, begin = target + run_size * (end >= target_end), end


@primitives.compute_term_products.register("numba")
def compute_term_products(run: Run, values: Array, terms: Terms, grad_out: Array) -> Array:
    products = run.empty(terms.term_count, values.dtype)
    indices = *_to_kernel_index(terms.source), *_to_kernel_index(terms.target)
    arguments = values, grad_out, *indices, _to_kernel_index(terms.weight_index)[0], products
    if not (values.size and grad_out.size):
        products.fill(0)
        return products
    ns_per_term = NS_PER_ROW + NS_PER_CHANNEL * values.shape[1]
    run.distribute_tasks("dot", terms.term_count, ns_per_term, _multiply_terms, *arguments)
    return products


@kernel
def _multiply_terms(
    start: int,
    stop: int,
    values: Array,
    grad_out: Array,
    sources: Array,
    source_reciprocal: float,
    targets: Array,
    target_reciprocal: float,
    weight_indices: Array,
    products: Array,
) -> None:
    width, indices = values.shape[1], (sources, source_reciprocal, targets, target_reciprocal)
    for first in range(start, stop, 4):
        a, b = (
            _find_rows(indices, first, width),
            _find_rows(indices, min(first + 1, stop - 1), width),
        )
        c = _find_rows(indices, min(first + 2, stop - 1), width)
        d = _find_rows(indices, min(first + 3, stop - 1), width)
        dots = dot_four_rows(
            values, (a[0], b[0], c[0], d[0]), grad_out, (a[1], b[1], c[1], d[1]), width
        )
        for term, dot, is_used in (
            (first, dots[0], a[2]),
            (first + 1, dots[1], b[2]),
            (first + 2, dots[2], c[2]),
            (first + 3, dots[3], d[2]),
        ):
            if term < stop:
                has_weight = len(weight_indices) == 0 or load(weight_indices, term) >= 0
                store(products, term, dot if is_used and has_weight else 0)


@inline
def _find_rows(indices: Any, term: int, width: int) -> tuple[int, int, bool]:
    """Return the offsets of a term's source and target rows, and whether it has both."""
    source, target = (
        _load_index(indices[0], indices[1], term),
        _load_index(indices[2], indices[3], term),
    )
    return max(source, 0) * width, max(target, 0) * width, source | target >= 0
