"""Admission control: the limits on in-flight requests and on the size of their bodies."""

import threading

from pointserve.core.errors import BusyError
from pointserve.core.memory import MIB

# Bodies up to this size are limited only by `max_requests`, so large ones cannot starve them.
_UNCOUNTED_BYTES = 1 << 16


class RequestQueue:
    """Counts each request from before its body is read until its memory is released."""

    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.max_requests, self.max_bytes = max_requests, max_bytes
        self.request_count = self.byte_count = 0
        self.lock = threading.Lock()


class QueueSlot:
    """One request's entry in the queue. Any thread may release it."""

    def __init__(self, queue: RequestQueue) -> None:
        self._queue, self._byte_count = queue, 0
        with queue.lock:
            if queue.request_count >= queue.max_requests:
                detail = f"the queue is full, with {queue.request_count:,} requests"
                raise BusyError(detail, code="queue_full")
            queue.request_count += 1

    def reserve_bytes(self, body_size: int) -> None:
        """Count a body of `body_size` bytes. The only large body in the queue always fits."""
        if body_size <= _UNCOUNTED_BYTES:
            return
        with self._queue.lock:
            other_bytes = self._queue.byte_count - self._byte_count
            if other_bytes and other_bytes + body_size > self._queue.max_bytes:
                detail = f"the queue is full, with {other_bytes / MIB:,.0f} MiB of other requests"
                raise BusyError(detail, code="queue_full")
            self._queue.byte_count, self._byte_count = other_bytes + body_size, body_size

    def release(self) -> None:
        with self._queue.lock:
            self._queue.request_count -= 1
            self._queue.byte_count -= self._byte_count
