"""Collecting a body's chunks in one buffer, which its tensors then view."""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.buffer_pool import BufferPool


class BodyBuffer:
    """A buffer that is allocated once if `expected_size` is exact, and otherwise doubles."""

    def __init__(self, expected_size: int, buffer_pool: BufferPool) -> None:
        self._buffer = buffer_pool.allocate(expected_size).data
        self.size = 0

    @property
    def array(self) -> Array:
        return np.asarray(self._buffer[: self.size])

    @property
    def unfilled(self) -> memoryview:
        """The rest of the buffer. A caller that writes to it must add to `size`."""
        return self._buffer[self.size :]

    def append(self, chunk: bytes) -> None:
        end = self.size + len(chunk)
        if end > len(self._buffer):
            larger = np.empty(max(end, 2 * self.size), np.uint8).data
            larger[: self.size] = self._buffer[: self.size]
            self._buffer = larger
        self._buffer[self.size : end] = chunk
        self.size = end
