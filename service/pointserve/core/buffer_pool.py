"""A pool of large buffers, since page faults can take longer than filling the pages."""

import numpy as np

from pointserve.core.arrays import Array

# The allocator maps and unmaps blocks from about this size, or trims them off its heap.
MIN_POOLED_BYTES = 256 << 10
# Bounds the time to search and to sum the free blocks.
_MAX_BLOCK_COUNT = 64
_CACHE_LINE_BYTES = 64


class BufferPool:
    """Keeps up to `limit` bytes of unreferenced buffers, and evicts the least recently used.

    It takes no lock, since a buffer can be released on any thread at any time. Whoever removes a
    block from the dictionary owns it.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # By id, in the order of their release.
        self._blocks: dict[int, Array] = {}

    def allocate(self, size: int) -> Array:
        """Return `size` uninitialized bytes, which rejoin the pool when no view is left."""
        if not MIN_POOLED_BYTES <= size <= self.limit:
            return np.empty(size, np.uint8)
        return np.ndarray(size, np.uint8, _Lease(self, self._acquire_block(size)))

    def release_block(self, block: Array) -> None:
        self._blocks[id(block)] = block
        blocks = list(self._blocks.values())
        excess_size, excess_count = (
            sum(map(len, blocks)) - self.limit,
            len(blocks) - _MAX_BLOCK_COUNT,
        )
        for evicted in blocks:
            if excess_size <= 0 and excess_count <= 0:
                break
            self._blocks.pop(id(evicted), None)
            excess_size, excess_count = excess_size - len(evicted), excess_count - 1

    def clear(self) -> None:
        self._blocks.clear()

    def close(self) -> None:
        self.limit = 0
        self.clear()

    def _acquire_block(self, size: int) -> Array:
        # The latest block is the most likely to be in the cache.
        for block in reversed(list(self._blocks.values())):
            if size <= len(block) <= 1.5 * size and self._blocks.pop(id(block), None) is block:
                return block
        # The headroom fits a slightly larger request later.
        capacity = max(size, min(size + size // 8, self.limit))
        storage = np.empty(capacity + _CACHE_LINE_BYTES, np.uint8)
        return storage[-storage.ctypes.data % _CACHE_LINE_BYTES :][:capacity]


class _Lease:
    """The base of the arrays in one block. It returns the block to the pool when they are freed."""

    __slots__ = ("_block", "_pool")

    def __init__(self, pool: BufferPool, block: Array) -> None:
        self._pool, self._block = pool, block

    def __buffer__(self, flags: int) -> memoryview:
        return self._block.data

    def __del__(self) -> None:
        self._pool.release_block(self._block)
