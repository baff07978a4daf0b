"""Rules for sparse convolutions and pooling, whose output sites can be in any order."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pointserve.core.arrays import Array
from pointserve.testing.case import Case, Finding
from pointserve.testing.rows import (
    clamp_indices,
    compare_keys,
    compare_rows,
    format_values,
    renumber_rows,
)

_OFFSETS, _SLOTS = "unique_indices_offset", "sorted_idx_to_former_indices"


def compare_sparse_conv3d(case: Case) -> Iterator[Finding]:
    def describe_site(row: int) -> str:
        return f"site {format_values(case.expected['indices'][row])}"

    if "indices" not in case.actual:
        return
    matching, finding = compare_keys(case, "indices", "sites")
    yield finding
    if "features" in case.actual:
        yield compare_rows(case, "features", matching=matching, describe_row=describe_site)


def compare_sparse_conv3d_rulebook(case: Case) -> Iterator[Finding]:
    """Compare the output site of each slot. Sites, and the slots of a site, can be in any order."""
    if "out_indices" not in case.actual:
        return
    matching, finding = compare_keys(case, "out_indices", "sites")
    yield finding
    if _OFFSETS not in case.actual or _SLOTS not in case.actual:
        return
    offsets, slots = case.actual[_OFFSETS], case.actual[_SLOTS]
    if offsets[-1] != len(slots) or (np.diff(offsets, prepend=0) < 0).any():
        error = f"does not ascend to {len(slots):,}, the number of slots"
        yield Finding(_OFFSETS, len(offsets), "rows", real_count=1, format_error=error)
        return
    yield Finding(_OFFSETS, len(offsets), "rows", remarks=["well-formed; see the slots below"])
    actual = {_SLOTS: renumber_rows(_map_slots_to_outputs(offsets, slots), matching)}
    expected = {_SLOTS: _map_slots_to_outputs(case.expected[_OFFSETS], case.expected[_SLOTS])}
    tap_count = len(slots) // max(len(case.inputs["indices"]), 1)
    finding = compare_rows(
        replace(case, actual=actual, expected=expected),
        _SLOTS,
        describe_row=lambda slot: f"output of site {slot // tap_count}, tap {slot % tap_count}",
    )
    yield replace(finding, unit="slots")


def _map_slots_to_outputs(offsets: Array, slots: Array) -> Array:
    """Return each slot's output row: -1 if the slot is unused, and -2 if it is not listed."""
    groups = np.repeat(np.arange(-1, len(offsets) - 1), np.diff(offsets, prepend=0))
    slots, is_valid = clamp_indices(slots, len(slots))
    output_rows = np.full(len(slots), -2)
    output_rows[slots[is_valid]] = groups[is_valid]
    return output_rows
