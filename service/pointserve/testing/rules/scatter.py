"""Rules for scatters. An argmax that selects another element of equal value is borderline."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from pointserve.core.arrays import Array
from pointserve.testing.case import Case, Finding
from pointserve.testing.rows import (
    BorderlinePredicate,
    Indices,
    clamp_indices,
    compare_keys,
    compare_rows,
    format_values,
    pack_keys,
    renumber_rows,
)


def compare_dynamic_scatter(case: Case) -> Iterator[Finding]:
    def is_tied(indices: Indices, rows: Array) -> Array:
        feats, (voxels, channels) = case.inputs["feats"], indices
        rows, is_valid = clamp_indices(rows, len(feats))
        is_valid &= case.expected["point_to_voxel"][rows] == voxels
        maxima = feats[case.expected["argmax"][indices], channels]
        return is_valid & (feats[rows, channels] == maxima)

    yield from _compare_voxels(case, {"voxel_feats": None, "count": None, "argmax": is_tied})


def _compare_voxels(
    case: Case, predicates: Mapping[str, BorderlinePredicate | None]
) -> Iterator[Finding]:
    """Match the voxels by `voxel_coors`, and compare the outputs in `predicates` per voxel."""

    def describe_voxel(row: int) -> str:
        return f"voxel {format_values(case.expected['voxel_coors'][row])}"

    matching = None
    if "voxel_coors" in case.actual:
        matching, finding = compare_keys(case, "voxel_coors", "voxels")
        yield finding
        if "point_to_voxel" in case.actual:
            actual = {"point_to_voxel": renumber_rows(case.actual["point_to_voxel"], matching)}
            yield compare_rows(replace(case, actual=actual), "point_to_voxel")
    for name, predicate in predicates.items():
        if name in case.actual:
            yield compare_rows(
                case, name, predicate, matching=matching, describe_row=describe_voxel
            )


def compare_scatter_max(case: Case) -> Iterator[Finding]:
    """Compare the `argmax` of `scatter_max`, or the `argmin` of `scatter_min`."""

    def is_tied(indices: Indices, positions: Array) -> Array:
        src, index = case.inputs["src"], case.inputs["index"]
        dim = case.attrs["dim"] % src.ndim
        if not src.size:
            return np.zeros(len(positions), bool)
        leading_ndim = dim if index.ndim == 1 else 0
        trailing_ndim = src.ndim - leading_ndim - index.ndim
        index = index.reshape((1,) * leading_ndim + index.shape + (1,) * trailing_ndim)
        positions, is_valid = clamp_indices(positions, src.shape[dim])
        src_indices = (*indices[:dim], positions, *indices[dim + 1 :])
        is_valid &= np.broadcast_to(index, src.shape)[src_indices] == indices[dim]
        return is_valid & (src[src_indices] == case.expected["out"][indices])

    for name in "argmax", "argmin":
        if name in case.actual:
            yield compare_rows(case, name, is_tied)


def compare_segment_csr(case: Case) -> Iterator[Finding]:
    def is_tied(indices: Indices, rows: Array) -> Array:
        src, ptr, segments = case.inputs["src"], case.inputs["ptr"], indices[0]
        is_member = (ptr[segments] <= rows) & (rows < ptr[segments + 1])
        if not is_member.any():
            return is_member
        selected = src[np.where(is_member, rows, 0), *indices[1:]]
        return is_member & (selected == case.expected["out"][indices])

    if "argmax" in case.actual:
        yield compare_rows(case, "argmax", is_tied)


def compare_unique_voxel(case: Case) -> Iterator[Finding]:
    """Voxels may come in any order. Another order of a voxel's rows is borderline."""

    def is_permuted(indices: Indices, ranks: Array) -> Array:
        # The ranks of a voxel must be a permutation of 0 to count - 1.
        point_to_voxel, counts = case.expected["point_to_voxel"], case.expected["count"]
        is_valid = (point_to_voxel[indices] >= 0) & (ranks >= 0)
        is_valid &= ranks < np.append(counts, 0)[point_to_voxel[indices]]
        keys = pack_keys(np.column_stack([point_to_voxel, case.actual["rank"]]))
        _, key_index, key_counts = np.unique(keys, return_inverse=True, return_counts=True)
        return is_valid & (key_counts[key_index[indices]] == 1)

    yield from _compare_voxels(case, {"count": None})
    if "rank" in case.actual:
        yield compare_rows(case, "rank", is_permuted)
