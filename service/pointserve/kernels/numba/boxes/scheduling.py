"""Checkpoints for the kernels that traverse a tree once per box."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pointserve.core.run import Run
from pointserve.kernels.numba.neighbors.resumable import WORK_PER_CHECKPOINT, run_resumable

# A step is one SIMD test of a vector of candidates, which reads about 16 coordinates.
STEPS_PER_CHECKPOINT = WORK_PER_CHECKPOINT // 16


def run_traversals(
    start: int, stop: int, run: Run, stack_size: int, kernel: Callable[..., int], *args: Any
) -> None:
    """Run the resumable `kernel(start, stop, stack, *args)`, with a stack of its own."""
    run_resumable(start, stop, run, kernel, np.empty(stack_size, np.int32), *args)
