"""Rules for voxelization. A point within rounding error of a voxel boundary is borderline."""

from collections.abc import Iterator

import numpy as np

from pointserve.core.arrays import Array
from pointserve.testing.case import Case, Finding
from pointserve.testing.cell_boundaries import CellRanges
from pointserve.testing.rows import (
    Indices,
    compare_rows,
    compare_sets,
    format_values,
    get_unmatched_rows,
    match_rows,
    pack_keys,
)


def compare_dynamic_voxelize(case: Case) -> Iterator[Finding]:
    points, actual, expected = case.inputs["points"], case.actual["coors"], case.expected["coors"]

    def is_near_boundary(indices: Indices, _: Array) -> Array:
        rows = indices[0]
        ranges, coors = _compute_cell_ranges(case, points[rows]), actual[rows]
        is_possible = ranges.contains(_get_xyz_cells(coors))
        if "batch" in case.inputs:
            is_possible &= (coors[:, 0] == _get_point_batch(case)[rows]) & (coors[:, 0] >= 0)
        return is_possible | ((coors == -1).all(axis=1) & ranges.may_be_outside)

    def describe_point(row: int) -> str:
        return f"point {format_values(points[row, :3])}"

    finding = compare_rows(case, "coors", is_near_boundary, describe_row=describe_point)
    yield _add_column_order_hint(finding, actual, expected)


def compare_hard_voxelize(case: Case) -> Iterator[Finding]:
    if "coors" not in case.actual:
        return
    actual, expected = case.actual["coors"], case.expected["coors"]
    matching, boundary_keys = match_rows(actual, expected), _find_boundary_voxel_keys(case)

    def count_boundary_points(coors: Array) -> Array:
        """Return how many points rounding can move into or out of each voxel."""
        keys = pack_keys(coors)
        return np.searchsorted(boundary_keys, keys, "right") - np.searchsorted(boundary_keys, keys)

    unmatched = get_unmatched_rows(actual, expected, matching)
    is_borderline = count_boundary_points(unmatched) > 0
    # An added or removed voxel shifts another one across `max_voxels`.
    ranks = get_unmatched_rows(_rank_in_sample(actual), _rank_in_sample(expected), matching)
    max_voxels = min(case.attrs["max_voxels"], len(case.inputs["points"]))
    for sample in np.unique(_get_voxel_batch(unmatched[is_borderline])):
        counts = [np.count_nonzero(_get_voxel_batch(c) == sample) for c in (actual, expected)]
        if max(counts) == max_voxels:
            is_in_sample = _get_voxel_batch(unmatched) == sample
            max_shift = np.count_nonzero(is_borderline & is_in_sample)
            is_borderline |= is_in_sample & (ranks >= max_voxels - max_shift)
    finding = compare_sets(
        case, "coors", "voxels", matching, lambda i: format_values(unmatched[i]), is_borderline
    )
    yield _add_column_order_hint(finding, actual, expected)

    def is_possible_count(indices: Indices, counts: Array) -> Array:
        difference = np.abs(counts - case.expected["num_points"][indices])
        return difference <= count_boundary_points(expected[indices[0]])

    def has_possible_points(indices: Indices, _: Array) -> Array:
        """Return whether the voxel has a possible count of input points that can lie in it."""
        rows, inverse = np.unique(indices[0], return_inverse=True)
        actual_rows = matching.actual_rows[np.searchsorted(matching.expected_rows, rows)]
        voxels = case.actual["voxels"][actual_rows]
        points, is_used = voxels.reshape(-1, voxels.shape[2]), voxels.any(axis=2)
        cells = _get_xyz_cells(expected[rows]).repeat(voxels.shape[1], axis=0)
        point_keys, input_keys = (
            pack_keys(a.astype(np.float32).view(np.int32)) for a in (points, case.inputs["points"])
        )
        is_possible = _compute_cell_ranges(case, points).contains(cells)
        is_possible &= np.isin(point_keys, input_keys)
        is_valid = (is_possible.reshape(is_used.shape) | ~is_used).all(axis=1)
        is_valid &= count_boundary_points(expected[rows]) > 0
        return (is_valid & is_possible_count((rows,), is_used.sum(axis=1)))[inverse]

    def describe_voxel(row: int) -> str:
        return f"voxel {format_values(expected[row])}"

    for name, predicate in ("voxels", has_possible_points), ("num_points", is_possible_count):
        if name in case.actual:
            yield compare_rows(
                case, name, predicate, matching=matching, describe_row=describe_voxel
            )


def _compute_cell_ranges(case: Case, points: Array) -> CellRanges:
    dtype = case.inputs["points"].dtype
    dtype = np.promote_types(dtype if dtype.kind == "f" else float, np.float32)
    low, high = np.array(case.attrs["coors_range"], dtype).reshape(2, 3)
    voxel_size = np.array(case.attrs["voxel_size"], dtype)
    grid_shape = np.floor((high - low) / voxel_size + 0.5)
    xyz = points[:, :3].astype(np.float64)
    error = case.rounding_error * np.maximum(np.abs(xyz), np.abs(xyz - low))
    return CellRanges.from_positions((xyz - low) / voxel_size, error / voxel_size, grid_shape)


def _find_boundary_voxel_keys(case: Case) -> Array:
    """Return sorted voxel keys, each repeated once per point on that voxel's boundary."""
    rows, cells = _compute_cell_ranges(case, case.inputs["points"]).find_boundary_cells()
    batch = [_get_point_batch(case)[rows]] if "batch" in case.inputs else []
    return np.sort(pack_keys(np.column_stack([*batch, cells[:, ::-1]])))


def _get_point_batch(case: Case) -> Array:
    return np.broadcast_to(case.inputs["batch"], len(case.inputs["points"]))


def _get_voxel_batch(coors: Array) -> Array:
    return coors[:, 0] if coors.shape[1] == 4 else np.zeros(len(coors), int)


def _get_xyz_cells(coors: Array) -> Array:
    return coors[:, :-4:-1]


def _rank_in_sample(coors: Array) -> Array:
    """Return, for each voxel, the number of preceding voxels of the same sample."""
    batch = _get_voxel_batch(coors)
    sorted_positions = np.argsort(np.argsort(batch, kind="stable"))
    return sorted_positions - np.searchsorted(np.sort(batch), batch)


def _add_column_order_hint(finding: Finding, actual: Array, expected: Array) -> Finding:
    if finding.real_count > len(expected) / 2:
        reversed_coors = np.column_stack([actual[:, :-3], _get_xyz_cells(actual)])
        reversed_match_rate, match_rate = (
            np.isin(pack_keys(coors), pack_keys(expected)).mean()
            for coors in (reversed_coors, actual)
        )
        if reversed_match_rate > 0.9 > match_rate:
            finding.hint = "the columns seem to be (x, y, z); expected (z, y, x)"
    return finding
