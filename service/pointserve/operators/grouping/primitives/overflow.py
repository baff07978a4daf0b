"""Exact overflow detection for integer sums."""

from collections.abc import Callable, Sequence

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.errors import InputError
from pointserve.core.run import Run

# Fewer than 2^31 halves of 64-bit integers cannot overflow int64.
_HALF_BITS = 32


def get_max_magnitude(integers: Array) -> int:
    return max(-int(integers.min(initial=0)), int(integers.max(initial=0)))


def check_integer_sums(
    run: Run, name: str, operands: Sequence[Array], compute_sums: Callable[..., Array]
) -> None:
    """Raise InputError if an exact sum of the integer `operands` does not fit int64.

    `compute_sums` takes one int64 array per operand. An intermediate sum may overflow.
    """
    if sum(get_max_magnitude(operand) * operand.size for operand in operands) < 2**63:
        return
    run.reserve(sum(operand.size for operand in operands), np.int64, copies=2)
    low_mask = (1 << _HALF_BITS) - 1
    high = compute_sums(*((operand >> _HALF_BITS).astype(np.int64) for operand in operands))
    low = compute_sums(*(operand.astype(np.int64) & low_mask for operand in operands))
    run.reserve(high.shape, np.int64, copies=2)
    high += low >> _HALF_BITS
    if (overflows := high != high.astype(np.int32)).any():
        index = int(overflows.argmax())
        total = (int(high.flat[index]) << _HALF_BITS) + (int(low.flat[index]) & low_mask)
        raise InputError(
            f"the sum of {name} for element {index} of the flattened result is {total}; "
            "expected a value that fits int64",
            field=name,
        )
