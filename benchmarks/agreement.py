"""Checks that two implementations give the same outputs. The peers' worker imports this module."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Outputs = dict[str, Array]
# Takes our outputs and a peer's result, and raises DisagreementError unless they agree.
Check = Callable[[Outputs, Any], None]


class DisagreementError(Exception):
    pass


def check_close(name: str, ours: Any, theirs: Any, *, max_mismatch: float = 0) -> None:
    """Require equal integers, and floats within 0.1% of the largest magnitude.

    `max_mismatch` is the fraction of elements that may differ, for a peer that rounds a boundary
    differently.
    """
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape:
        raise DisagreementError(f"{name} has shape {theirs.shape}, and ours {ours.shape}")
    differs = ours != theirs
    if ours.dtype.kind == "f" and differs.any():
        magnitude = np.abs(ours).max(initial=0, where=np.isfinite(ours))
        differs[differs] = ~(np.abs(ours[differs] - theirs[differs]) <= 1e-3 * magnitude)
    if (count := np.count_nonzero(differs)) > max_mismatch * ours.size:
        raise DisagreementError(f"{name} differs in {count:,} of {ours.size:,} elements")


def match_outputs(*names: str, max_mismatch: float = 0) -> Check:
    """Return the check for a peer that returns these outputs: one tensor, or several in order."""

    def check(ours: Outputs, theirs: Any) -> None:
        for name, value in zip(names, theirs if len(names) > 1 else [theirs], strict=True):
            check_close(name, ours[name], value, max_mismatch=max_mismatch)

    return check


def check_same_outputs(ours: Outputs, theirs: Outputs) -> None:
    """Check the outputs of another interface or version of pointserve."""
    for name, value in theirs.items():
        check_close(name, ours[name], value)


def compute_row_keys(cells: Array) -> Array:
    """Return one int64 per row, in the rows' lexicographic order."""
    return np.asarray(np.ravel_multi_index(tuple(cells.T), cells.max(axis=0) + 1))
