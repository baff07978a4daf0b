"""The two basic comparisons: row by row, and as sets of rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.testing.case import Case, Finding

# One index array per axis of the expected output, as `np.nonzero` returns.
type Indices = tuple[Array, ...]
# Takes the indices of the differing elements and their actual values, and returns which of the
# differences rounding or a tie explains.
type BorderlinePredicate = Callable[[Indices, Array], Array]

_MAX_PRINTED_ROW_WIDTH = 6


class Matching(NamedTuple):
    """Row indices paired by key. `is_repeated` marks the extra rows with a duplicate key."""

    actual_rows: Array
    expected_rows: Array
    extra_rows: Array
    missing_rows: Array
    is_repeated: Array


def pack_keys(rows: Array) -> Array:
    """Return one sortable key for each row of int32 values."""
    if rows.shape[1] == 2:  # There can be millions of edges, and integers sort faster than bytes.
        return (rows[:, 0].astype(np.int64) << 32) + rows[:, 1]
    return np.ascontiguousarray(rows, np.int32).view(f"V{4 * rows.shape[1]}")[:, 0]


def match_rows(actual: Array, expected: Array) -> Matching:
    """Pair equal rows. The rows of `expected` must be distinct."""
    actual_keys, expected_keys = pack_keys(actual), pack_keys(expected)
    order = np.argsort(actual_keys, kind="stable")
    sorted_keys = actual_keys[order]
    positions, is_found = clamp_indices(np.searchsorted(sorted_keys, expected_keys), len(actual))
    if len(actual):
        is_found &= sorted_keys[positions] == expected_keys
    actual_rows = order[positions[is_found]]
    extra_rows = np.delete(np.arange(len(actual)), actual_rows)
    is_repeated = order[np.searchsorted(sorted_keys, actual_keys[extra_rows])] != extra_rows
    return Matching(
        actual_rows, np.flatnonzero(is_found), extra_rows, np.flatnonzero(~is_found), is_repeated
    )


def get_unmatched_rows(actual: Array, expected: Array, matching: Matching) -> Array:
    """Return the extra rows followed by the missing rows."""
    return np.concatenate([actual[matching.extra_rows], expected[matching.missing_rows]])


def compare_sets(
    case: Case,
    name: str,
    unit: str,
    matching: Matching,
    describe_row: Callable[[int], str],
    is_borderline: Array | None = None,
    severity: Array | None = None,
) -> Finding:
    """Report the unmatched rows. The last three arguments are indexed as `get_unmatched_rows`."""
    extra_count, missing_count = len(matching.extra_rows), len(matching.missing_rows)
    is_repeated = np.append(matching.is_repeated, np.zeros(missing_count, bool))
    is_borderline = ~is_repeated & (False if is_borderline is None else is_borderline)
    expected_count = len(matching.expected_rows) + missing_count
    finding = _count_differences(name, expected_count, unit, is_borderline)
    for i in _select_examples(case, is_borderline, severity):
        kind = "repeated" if is_repeated[i] else "extra" if i < extra_count else "missing"
        finding.examples.append(f"{kind} {describe_row(i)}{_format_suffix(is_borderline[i])}")
    if extra_count or missing_count:
        finding.remarks.append(f"{extra_count:,} extra, {missing_count:,} missing")
    if (np.diff(matching.actual_rows) < 0).any():
        finding.remarks.append("in another order")
    return finding


def compare_keys(case: Case, name: str, unit: str) -> tuple[Matching, Finding]:
    """Compare an output as a set of rows, with no borderline differences."""
    actual, expected = case.actual[name], case.expected[name]
    matching = match_rows(actual, expected)
    unmatched = get_unmatched_rows(actual, expected, matching)
    return matching, compare_sets(case, name, unit, matching, lambda i: format_values(unmatched[i]))


def compare_rows(
    case: Case,
    name: str,
    borderline_predicate: BorderlinePredicate | None = None,
    *,
    matching: Matching | None = None,
    scale: Array | None = None,
    describe_row: Callable[[int], str] | None = None,
) -> Finding:
    """Compare an output element by element, and count the differing rows.

    A row is the last axis, or one element of a vector. `matching` aligns the first axis, and
    `describe_row` describes an index on it. `scale` replaces `case.magnitudes[name]`.
    """
    actual, expected = np.atleast_1d(case.actual[name], case.expected[name])
    expected_rows = np.arange(len(expected))
    if matching is not None:
        expected_rows = matching.expected_rows
        actual, expected = actual[matching.actual_rows], expected[expected_rows]
    row_shape = expected.shape[: max(expected.ndim - 1, 1)]
    rtol, remarks = case.get_rtol(name), []
    # NaN equals NaN here.
    indices = np.nonzero((actual != expected) & ((actual == actual) | (expected == expected)))
    error = np.abs(actual[indices].astype(np.float64) - expected[indices])
    error[np.isnan(error)] = np.inf
    if rtol is not None and len(error):
        scale = np.atleast_1d(case.magnitudes[name] if scale is None else scale)
        magnitude = scale[expected_rows[indices[0]], *indices[1:]]
        remarks.append(f"largest error {error.max():.3g}, rtol {rtol:g}")
        exceeds = error > _compute_allowed_error(case, name, rtol, magnitude, expected[indices])
        indices, error = tuple(axis[exceeds] for axis in indices), error[exceeds]

    is_borderline = np.zeros(len(error), bool)
    if borderline_predicate and len(error):
        expected_indices = expected_rows[indices[0]], *indices[1:]
        is_borderline = borderline_predicate(expected_indices, actual[indices])
    # Each row is represented by its largest error, preferring a real one.
    flat_rows = np.asarray(np.ravel_multi_index(indices[: len(row_shape)], row_shape))
    order = np.lexsort((-error, is_borderline, flat_rows))
    row_maxima = order[np.unique(flat_rows[order], return_index=True)[1]]
    finding = _count_differences(name, int(np.prod(row_shape)), "rows", is_borderline[row_maxima])
    finding.remarks = remarks
    severity = None if rtol is None else error[row_maxima]
    for i in row_maxima[_select_examples(case, is_borderline[row_maxima], severity)]:
        index = tuple(int(axis[i]) for axis in indices)
        if expected.shape[-1] <= _MAX_PRINTED_ROW_WIDTH:
            index = index[: len(row_shape)]
        row = int(expected_rows[index[0]])
        label = f"{[row, *index[1:]]}" + (f" ({describe_row(row)})" if describe_row else "")
        values = f"{format_values(actual[index])}, expected {format_values(expected[index])}"
        finding.examples.append(f"{label}: {values}{_format_suffix(is_borderline[i])}")
    return finding


def format_values(values: Array) -> str:
    """Format a scalar or a vector with the digits that its dtype needs to round-trip."""
    return f"[{', '.join(map(str, values))}]" if np.ndim(values) else str(values)


def clamp_indices(indices: Array, size: int) -> tuple[Array, Array]:
    """Return `indices` with out-of-range values replaced by 0, and the mask of valid ones."""
    is_valid = (indices >= 0) & (indices < size)
    return np.where(is_valid, indices, 0), is_valid


def renumber_rows(row_indices: Array, matching: Matching) -> Array:
    """Map actual row indices to expected ones. -1 is kept, and an unmatched row becomes -2."""
    row_count = len(matching.actual_rows) + len(matching.extra_rows)
    mapping = np.full(row_count + 2, -2)
    mapping[matching.actual_rows], mapping[-1] = matching.expected_rows, -1
    return mapping[np.where((row_indices >= -1) & (row_indices < row_count), row_indices, -2)]


def _compute_allowed_error(
    case: Case, name: str, rtol: float, magnitude: Array, expected: Array
) -> Array:
    magnitude = np.fmax(magnitude, np.abs(expected), dtype=np.float64)
    fallback = np.nan_to_num(np.abs(expected), posinf=0)
    subnormal = float(np.finfo(case.get_narrowest_float_dtype(name)).smallest_subnormal)
    return (
        case.tolerance.atol
        + rtol * np.where(np.isfinite(magnitude), magnitude, fallback)
        + subnormal
    )


def _count_differences(name: str, total_count: int, unit: str, is_borderline: Array) -> Finding:
    borderline_count = int(np.count_nonzero(is_borderline))
    return Finding(name, total_count, unit, len(is_borderline) - borderline_count, borderline_count)


def _select_examples(case: Case, is_borderline: Array, severity: Array | None) -> Array:
    keys = [is_borderline] if severity is None else [-severity, is_borderline]
    return np.lexsort(keys)[: case.max_examples]


def _format_suffix(is_borderline: bool) -> str:
    return "  (borderline)" if is_borderline else ""
