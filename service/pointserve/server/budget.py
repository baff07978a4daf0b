"""The memory budget that all requests share.

A request that exceeds the limit on its own gets a 413. Of those that exceed it only together, the
oldest waits and the others get a 503. So one always completes, and waiters cannot deadlock.
"""

import threading
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple
from weakref import WeakMethod

from pointserve.core.buffer_pool import BufferPool
from pointserve.core.errors import BusyError
from pointserve.core.memory import MIB, MemoryBudget
from pointserve.core.run import Run
from pointserve.core.thread_pool import ThreadPool

# Each request's first bytes are not counted, so that small requests never wait for large ones.
_UNCOUNTED_BYTES = MIB
_CHECKPOINT_SECONDS = 0.05


class _Waiter(NamedTuple):
    start_time: float
    size: int


class SharedBudget:
    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._waiter: _Waiter | None = None
        self._condition = threading.Condition()

    def acquire(self, size: int, start_time: float, checkpoint: Callable[[], None]) -> None:
        """Take `size` bytes for the request that began at `start_time`, or raise BusyError.

        This can block. It calls `checkpoint` periodically, which may raise to end the wait.
        """
        with self._condition:
            if self._waiter and self._waiter.start_time < start_time:
                if self.used + self._waiter.size + size > self.limit:
                    raise self._create_busy_error()
            elif self.used + size > self.limit:
                self._wait_until_available(_Waiter(start_time, size), checkpoint)
            self.used += size

    def release(self, size: int) -> None:
        with self._condition:
            self.used -= size
            self._condition.notify_all()

    def _wait_until_available(self, waiter: _Waiter, checkpoint: Callable[[], None]) -> None:
        self._waiter = waiter
        self._condition.notify_all()  # A waiter with a later start_time now fails.
        try:
            while self.used + waiter.size > self.limit:
                self._condition.wait(_CHECKPOINT_SECONDS)
                checkpoint()
                if self._waiter is not waiter:
                    raise self._create_busy_error()
        finally:
            if self._waiter is waiter:
                self._waiter = None

    def _create_busy_error(self) -> BusyError:
        detail = f"other calls are using the service's {self.limit / MIB:,.0f} MiB of memory"
        return BusyError(detail, code="memory_busy")


class _RequestBudget(MemoryBudget):
    """One request's budget, which also charges the shared budget."""

    def __init__(self, shared: SharedBudget, checkpoint: Callable[[], None]) -> None:
        super().__init__(shared.limit)
        self._shared, self._acquired = shared, 0
        self._start_time = perf_counter()
        # Weak, since a cycle with the run would keep its arrays alive until the next collection.
        self._checkpoint = WeakMethod(checkpoint)
        self._lock = threading.Lock()  # Concurrent tiles may allocate.

    def set_used(self, size: int) -> None:
        with self._lock:
            counted = min(max(size - _UNCOUNTED_BYTES, 0), self.limit)
            if counted < self._acquired:
                self._shared.release(self._acquired - counted)
            elif counted > self._acquired:
                checkpoint = self._checkpoint()
                assert checkpoint
                self._shared.acquire(counted - self._acquired, self._start_time, checkpoint)
            self._acquired, self.used = counted, size


class ServiceRun(Run):
    """A run that charges the shared budget."""

    def __init__(
        self, pool: ThreadPool, budget: SharedBudget, buffer_pool: BufferPool, timeout: float
    ) -> None:
        super().__init__(pool, _RequestBudget(budget, self.checkpoint), timeout, buffer_pool)

    def release_memory(self, retained_size: int = 0) -> None:
        """Return all but `retained_size` bytes to the shared budget."""
        self.memory.set_used(min(self.memory.used, retained_size))
