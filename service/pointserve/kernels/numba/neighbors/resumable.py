"""Checkpoints for kernels whose work per task depends on the values.

Such a kernel counts its work, returns when the count reaches `WORK_PER_CHECKPOINT`, and is resumed.
"""

from collections.abc import Callable
from typing import Any

from pointserve.core.run import Run

# A unit is about one coordinate read, so this is at most a few tens of milliseconds.
WORK_PER_CHECKPOINT = 1 << 24


def run_resumable(start: int, stop: int, run: Run, kernel: Callable[..., int], *args: Any) -> None:
    """Call `kernel(start, stop, *args)`, which returns its next task, until it reaches `stop`."""
    while start < stop:
        run.checkpoint()
        start = kernel(start, stop, *args)
