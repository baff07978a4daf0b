"""Rulebooks in the form that an NPU takes: lists of slots, each an input row * K + a tap."""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.constraints import Constraint, raise_at_first
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.operators.sparse_conv.primitives.outputs import Pairs


@Constraint
def require_distinct_slots(run: Run, name: str, slots: Array, ends: Array) -> None:
    """Require that no slot but -1 occurs twice in `slots[ends[0] : ends[-1]]`."""
    run.reserve(len(slots), np.bool_, copies=2)
    used = slots[ends[0] : ends[-1]]
    is_used = np.zeros(len(slots) + 1, bool)  # Index -1 sets the extra entry.
    is_used[used] = True
    if np.count_nonzero(is_used[:-1]) < np.count_nonzero(used >= 0):
        run.reserve(len(slots), np.int64, copies=4)
        is_repeat = np.zeros(len(slots), bool)
        is_repeat[ends[0] : ends[-1]] = used >= 0
        is_repeat[ends[0] + np.unique(used, return_index=True)[1]] = False
        raise_at_first(name, slots, is_repeat, "no slot to be used twice")


@Primitive
def list_slots(run: Run, pairs: Pairs, output_count: int, slot_count: int) -> tuple[Array, Array]:
    """Return the groups' ends, and all slots grouped by output, with the unused ones first."""
    group_index = run.zeros(slot_count, np.int32)
    run.reserve(slot_count, np.int64, copies=3)
    with run.one_tile("list", slot_count):
        group_index[pairs.sources] = pairs.output_index + 1
        ends = np.cumsum(np.bincount(group_index, minlength=output_count + 1))
        return ends.astype(np.int32), np.argsort(group_index, kind="stable").astype(np.int32)


@Primitive
def scatter_to_slots(run: Run, features: Array, ends: Array, slots: Array) -> Array:
    """Copy row m of `features` to the distinct rows `slots[ends[m] : ends[m + 1]]` of zeros."""
    out = run.zeros((len(slots), features.shape[1]), features.dtype)
    run.reserve((int(ends[-1] - ends[0]), features.shape[1] + 6), features.dtype)
    with run.one_tile("scatter", len(features)):
        used, rows = slots[ends[0] : ends[-1]], np.repeat(np.arange(len(features)), np.diff(ends))
        out[used[used >= 0]] = features[rows[used >= 0]]
    return out
