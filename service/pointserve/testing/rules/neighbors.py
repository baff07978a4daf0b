"""Rules for neighbor search and sampling.

A distance within rounding error of `r`, of `min_radius`, or of another distance is borderline.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.testing.case import Case, Finding
from pointserve.testing.rows import (
    Indices,
    Matching,
    clamp_indices,
    compare_rows,
    compare_sets,
    get_unmatched_rows,
    match_rows,
)


class _UnmatchedEdges(NamedTuple):
    """The (y, x) pairs that only one side has.

    `is_other_selection` marks an edge within `r` whose query reaches the cap on the other side.
    """

    matching: Matching
    pairs: Array
    distances: Array
    is_borderline: Array
    is_other_selection: Array


def compare_radius(case: Case) -> Iterator[Finding]:
    actual, expected = case.actual["edges"].T, case.expected["edges"].T
    edges = _find_unmatched_edges(case, actual, expected, case.attrs["max_num_neighbors"])

    def describe_edge(i: int) -> str:
        distance = edges.distances[i]
        is_valid = np.isfinite(distance)
        detail = f"distance {distance:.9g}" if is_valid else "not finite points of one sample"
        return f"y {edges.pairs[i, 0]}, x {edges.pairs[i, 1]}: {detail}"

    # An edge beyond `r` is more severe than another selection under the cap.
    severity = np.where(edges.is_other_selection, 0, np.abs(edges.distances - case.attrs["r"]))
    finding = compare_sets(
        case, "edges", "edges", edges.matching, describe_edge, edges.is_borderline, severity
    )
    if capped_count := np.count_nonzero(edges.is_other_selection & ~edges.is_borderline):
        finding.hint = (
            f"{capped_count:,} are within r, of queries that reach the cap; "
            "there the reference keeps the lowest x indices"
        )
    if (
        finding.real_count
        and len(actual) == len(expected)
        and not len(match_rows(actual[:, ::-1], expected).extra_rows)
    ):
        finding.hint = "the two rows are swapped: y comes first"
    yield finding


def compare_ball_query(case: Case) -> Iterator[Finding]:
    def is_shifted_by_borderline_edge(indices: Indices, _: Array) -> Array:
        table, queries = case.actual["indices"], indices[0]
        actual, expected = _convert_to_edges(table), _convert_to_edges(case.expected["indices"])
        edges = _find_unmatched_edges(case, actual, expected, case.attrs["k"])
        return (
            np.isin(queries, edges.pairs[edges.is_borderline, 0])
            & ~np.isin(queries, edges.pairs[~edges.is_borderline, 0])
            & _is_sorted_and_padded(table)[queries]
        )

    if "indices" in case.actual:
        yield compare_rows(case, "indices", is_shifted_by_borderline_edge)
    if "count" in case.actual:
        yield _compare_counts(case)


def compare_voxel_query(case: Case) -> Iterator[Finding]:
    def is_shifted_by_borderline_edge(indices: Indices, _: Array) -> Array:
        """Rebuild each row from the certain hits, and the borderline ones that it has."""
        queries, inverse = np.unique(indices[0], return_inverse=True)
        actual, k, r = case.actual["indices"][queries], case.attrs["k"], case.attrs["r"]
        # With 2 * k candidates, a row can omit up to k borderline ones.
        reference = case.rerun_reference(
            **{name: case.inputs[name][queries] for name in ("y", "y_sites")},
            r=r * (1 + case.rounding_error),
            k=2 * k,
        )
        candidates, candidate_counts = reference["indices"], reference["count"][:, None]
        distances = _compute_distances(case, queries.repeat(2 * k), candidates.reshape(-1))
        is_hit = distances.reshape(-1, 2 * k) <= r * (1 - case.rounding_error)
        for column in actual.T:
            is_hit |= candidates == column[:, None]
        is_hit &= np.arange(2 * k) < candidate_counts
        hit_counts = is_hit.sum(axis=1, keepdims=True)
        hits = np.take_along_axis(candidates, np.argsort(~is_hit, kind="stable")[:, :k], axis=1)
        rows = np.where(np.arange(k) < hit_counts, hits, np.where(hit_counts, hits[:, :1], -1))
        is_complete = (hit_counts >= k) | (candidate_counts < 2 * k)
        return ((rows == actual) & is_complete).all(axis=1)[inverse]

    if "indices" in case.actual:
        yield compare_rows(case, "indices", is_shifted_by_borderline_edge)
    if "count" in case.actual:
        yield _compare_counts(case)


def _compare_counts(case: Case) -> Finding:
    """Accept a `count` between those for slightly narrower and slightly wider radii."""

    def compute_counts(scale: float) -> Array:
        radii = {"r": case.attrs["r"] * scale}
        if "min_radius" in case.attrs:
            radii["min_radius"] = case.attrs["min_radius"] / scale
        return case.rerun_reference(**radii)["count"]

    def is_possible_count(indices: Indices, counts: Array) -> Array:
        low, high = (compute_counts(1 + sign * case.rounding_error)[indices] for sign in (-1, 1))
        return (low <= counts) & (counts <= high)

    return compare_rows(case, "count", is_possible_count)


def compare_knn(case: Case) -> Iterator[Finding]:
    def is_equidistant(indices: Indices, neighbors: Array) -> Array:
        actual = _compute_distances(case, indices[0], neighbors)
        expected = _compute_distances(case, indices[0], case.expected["indices"][indices])
        rows = np.sort(case.actual["indices"], axis=1)
        has_duplicate = ((rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] >= 0)).any(axis=1)
        is_close = np.abs(actual - expected) <= case.rounding_error * expected
        return is_close & np.isfinite(expected) & ~has_duplicate[indices[0]]

    if "indices" in case.actual:
        yield compare_rows(case, "indices", is_equidistant)


def compare_furthest_point_sampling(case: Case) -> Iterator[Finding]:
    def is_valid_selection(indices: Indices, _: Array) -> Array:
        """Replay the actual sequence, because it diverges from the expected one after a tie."""
        actual, expected = case.actual["indices"], case.expected["indices"]
        batch = get_batch(case, len(case.inputs["points"]))
        selection_batch = batch[expected]
        is_valid = np.zeros(len(actual), bool)
        for sample in np.unique(selection_batch[indices]):
            start, end = np.searchsorted(batch, [sample, sample + 1])
            steps = slice(*np.searchsorted(selection_batch, [sample, sample + 1]))
            if actual[steps][0] == expected[steps][0]:
                points = case.inputs["points"][start:end]
                is_valid[steps] = _is_valid_sampling(case, points, actual[steps] - start)
        return is_valid[indices]

    yield compare_rows(case, "indices", is_valid_selection)


def _is_valid_sampling(case: Case, points: Array, selection: Array) -> bool:
    """Return whether each selected point is, within rounding, the furthest from the preceding."""
    columns = np.ascontiguousarray(points.T, np.float64)
    min_dist2 = np.where(np.isfinite(columns).all(axis=0), np.inf, -np.inf)
    for point in selection:
        if not 0 <= point < len(points) or not np.isclose(
            min_dist2[point], min_dist2.max(), rtol=2 * case.rounding_error, atol=0
        ):
            return False
        if case.attrs["precomputed"]:
            dist2 = points[point]
        else:
            dist2 = np.square(columns - columns[:, point, None]).sum(axis=0)
        np.fmin(min_dist2, dist2, out=min_dist2)
        if not case.attrs["allow_repeats"]:
            min_dist2[point] = -np.inf
    return True


def get_batch(case: Case, point_count: int, suffix: str = "") -> Array:
    """Return each point's sample index, from the input `ptr<suffix>` or `batch<suffix>`."""
    if (ptr := case.inputs.get(f"ptr{suffix}")) is not None:
        return np.searchsorted(ptr, np.arange(point_count), "right") - 1
    return case.inputs.get(f"batch{suffix}", np.zeros(point_count, int))


def _compute_distances(case: Case, queries: Array, neighbors: Array) -> Array:
    """Return float64 distances, or infinity unless a pair is two finite points of one sample."""
    x, y = case.inputs["x"], case.inputs["y"]
    is_valid = clamp_indices(queries, len(y))[1] & clamp_indices(neighbors, len(x))[1]
    queries, neighbors = queries[is_valid], neighbors[is_valid]
    is_same_sample = (
        get_batch(case, len(x), "_x")[neighbors] == get_batch(case, len(y), "_y")[queries]
    )
    norms = np.linalg.norm(x[neighbors].astype(np.float64) - y[queries], axis=1)
    distances = np.full(len(is_valid), np.inf)
    distances[is_valid] = np.where(is_same_sample & ~np.isnan(norms), norms, np.inf)
    return distances


def _find_unmatched_edges(
    case: Case, actual: Array, expected: Array, cap: int | None
) -> _UnmatchedEdges:
    matching, r = match_rows(actual, expected), case.attrs["r"]
    pairs = get_unmatched_rows(actual, expected, matching)
    queries, neighbors = pairs.T
    distances = _compute_distances(case, queries, neighbors)
    min_radius = case.attrs.get("min_radius", 0)
    is_at_r = np.abs(distances - r) <= case.rounding_error * r
    is_at_r |= (np.abs(distances - min_radius) < case.rounding_error * min_radius) & (distances < r)
    if cap is None or not len(pairs):
        return _UnmatchedEdges(matching, pairs, distances, is_at_r, np.zeros_like(is_at_r))
    actual_count, actual_last = _summarize_queries(actual, queries)
    expected_count, expected_last = _summarize_queries(expected, queries)
    is_extra = np.arange(len(pairs)) < len(matching.extra_rows)
    is_other_side_capped = np.where(is_extra, expected_count, actual_count) == cap
    is_within_cap = actual_count <= cap
    is_hit = (distances < r) & ((distances >= min_radius) | (distances == 0))
    is_other_selection = is_hit & is_other_side_capped & is_within_cap
    is_other_selection[np.flatnonzero(matching.is_repeated)] = False
    # Adding or removing an edge at `r` shifts another edge across the cap.
    is_shifted = is_other_selection & (neighbors > np.where(is_extra, expected_last, actual_last))
    is_borderline = (is_at_r & is_within_cap) | (is_shifted & np.isin(queries, queries[is_at_r]))
    return _UnmatchedEdges(matching, pairs, distances, is_borderline, is_other_selection)


def _summarize_queries(edges: Array, queries: Array) -> tuple[Array, Array]:
    """Return each query's edge count, and its highest x index or -1."""
    y, x = edges[np.lexsort((edges[:, 1], edges[:, 0]))].T
    starts, ends = (np.searchsorted(y, queries, side) for side in ("left", "right"))
    return ends - starts, np.append(-1, x)[np.where(ends > starts, ends, 0)]


def _mask_padding(table: Array) -> Array:
    """Return a mask that is False for the padding of a neighbor table."""
    return (table >= 0) & ((table != table[:, :1]) | (np.arange(table.shape[1]) == 0))


def _convert_to_edges(table: Array) -> Array:
    is_neighbor = _mask_padding(table)
    return np.column_stack([np.nonzero(is_neighbor)[0], table[is_neighbor]])


def _is_sorted_and_padded(table: Array) -> Array:
    """Return which rows ascend and then repeat their first element."""
    is_neighbor = _mask_padding(table)
    ascends = is_neighbor[:, :-1] & (table[:, 1:] > table[:, :-1])
    return np.all(np.where(is_neighbor[:, 1:], ascends, table[:, 1:] == table[:, :1]), axis=1)
