import numpy as np
import pytest

from pointserve.core.buffer_pool import MIN_POOLED_BYTES, BufferPool
from pointserve.core.memory import MIB, MemoryBudget
from pointserve.core.run import Run
from pointserve.core.thread_pool import ThreadPool


def allocate_marked(pool, size, mark):
    """Allocate and release a buffer, and return its first bytes from before they were marked."""
    buffer = pool.allocate(size)
    previous, buffer[:8] = buffer[:8].tobytes(), mark
    return previous


def get_retained_sizes(pool):
    return [len(block) for block in pool._blocks.values()]


def test_a_request_that_no_block_fits_leaves_the_other_blocks():
    pool = BufferPool(16 * MIB)
    allocate_marked(pool, MIB, 1)
    allocate_marked(pool, 4 * MIB, 2)
    assert allocate_marked(pool, MIB + 100, 0) == bytes([1] * 8)
    assert allocate_marked(pool, 3 * MIB, 0) == bytes([2] * 8)


def test_the_least_recently_used_blocks_are_evicted_at_the_limit():
    pool = BufferPool(14 * MIB)
    for size in 1, 4, 1, 8:
        pool.allocate(size * MIB)
    assert get_retained_sizes(pool) == [9 * MIB // 8, 9 * MIB]


def test_a_buffer_released_after_close_is_not_kept():
    pool = BufferPool(16 * MIB)
    buffer = pool.allocate(MIB)
    pool.close()
    del buffer
    assert get_retained_sizes(pool) == []


@pytest.mark.parametrize("shape", [MIN_POOLED_BYTES, (3, MIN_POOLED_BYTES), (0, MIN_POOLED_BYTES)])
def test_pooled_zeros_do_not_show_earlier_values(shape):
    run = Run(ThreadPool(1), MemoryBudget(64 * MIB), buffer_pool=BufferPool(16 * MIB))
    run.full(shape, 7, np.float32)
    array = run.zeros(shape, np.float32)
    np.testing.assert_array_equal(array, np.zeros(shape, np.float32), strict=True)
    assert array.flags.writeable
    assert array.size == 0 or array.ctypes.data % 64 == 0
