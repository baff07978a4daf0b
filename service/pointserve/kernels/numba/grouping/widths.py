"""The one rule by which kernels map a row of channels to vectors, and their model of its cost.

A width is a tuple whose length is the number of lanes. That length is part of its type, so a call
compiles only the width that it uses.
"""

from typing import Any

from pointserve.kernels.numba.jit import inline
from pointserve.kernels.numba.jit.simd import LANES, WIDTH_1, WIDTH_4, WIDTH_8

# The time model for choosing tile sizes: the cost of visiting a row, and of moving one element.
NS_PER_ROW, NS_PER_ELEMENT = 2.0, 0.25


def estimate_row_ns(channel_count: int) -> float:
    return NS_PER_ROW + channel_count * NS_PER_ELEMENT


def choose_width(channel_count: int) -> tuple[int, ...]:
    """Return the narrowest vector that holds a row, or the widest for a loop over a longer one."""
    if channel_count == len(WIDTH_1):
        return WIDTH_1
    return WIDTH_4 if channel_count <= len(WIDTH_4) else WIDTH_8


@inline
def get_lane_loop(width: Any, channel_count: int) -> tuple[int, int]:
    """Return the stop and the step of the loop over a row's lanes.

    Both are constants for a row of one narrow vector, whose loop compiles away. Otherwise the step
    is `LANES` in a form that LLVM does not unroll, which would slow down rows of a few vectors.
    """
    if len(width) < LANES:
        return len(width), len(width)
    return channel_count, min(channel_count, LANES)
