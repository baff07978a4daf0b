"""Allocator tuning, for processes that run only the service."""

import numpy as np

from pointserve.core.memory import MIB

# Just below the largest value of glibc's dynamic mmap threshold.
_BLOCK_BYTES = 32 * MIB - (1 << 16)


def tune_allocator() -> None:
    """Make glibc reuse freed blocks of up to 32 MiB, which avoids their page faults.

    Freeing a memory-mapped block raises the mmap threshold of the whole process to its size.
    """
    np.empty(_BLOCK_BYTES, np.uint8)
