"""The worker threads that run a stage's tiles together with the calling thread."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from pointserve.core.machine import get_cpu_count
from pointserve.core.native_sync import Counter, NativeSync, find_native_sync
from pointserve.core.thread_count import get_num_threads


class _WorkItem:
    """One thread's part of a stage. Whoever locks it first runs or cancels it."""

    error: BaseException | None = None
    # The `progress` of the worker that took the item.
    progress: Counter | None = None

    def __init__(self, function: Callable[[int], None], thread_index: int) -> None:
        self.function: Callable[[int], None] | None = function
        self.thread_index = thread_index
        self.lock = threading.Lock()

    def run(self, progress: Counter) -> None:
        progress.value += 1
        self.progress = progress
        if self.lock.acquire(blocking=False):
            try:
                if self.function:
                    self.function(self.thread_index)
            except BaseException as error:
                self.error = error
            finally:
                self.lock.release()

    def cancel_or_wait(self, native_sync: NativeSync | None) -> None:
        self.function = None  # The item may stay queued, and must not keep arrays alive.
        if native_sync and self.progress is not None:
            value = self.progress.value
            if self.lock.locked():
                native_sync.spin_while_equal(self.progress, value, Counter())
        self.lock.acquire()


class _Worker:
    """A thread that runs queued items, then spins briefly without the GIL, and then sleeps."""

    def __init__(self, items: deque[_WorkItem], may_spin: bool) -> None:
        self.is_idle = True
        self._may_spin = may_spin
        self._wake_count = Counter()
        self._wakeups: SimpleQueue[bool] = SimpleQueue()
        arguments = (items, Counter())
        threading.Thread(None, self._run, "pointserve-tile", arguments, daemon=True).start()

    def wake(self, keep_running: bool = True) -> None:
        self.is_idle = False
        self._wake_count.value += 1
        self._wakeups.put(keep_running)

    def _run(self, items: deque[_WorkItem], progress: Counter) -> None:
        """`progress` changes when the thread takes an item, and when it becomes idle."""
        while self._wakeups.get():
            while items:
                try:
                    items.popleft().run(progress)
                except IndexError:  # Another worker took the last item.
                    break
            wake_count = self._wake_count.value
            self.is_idle = True
            if items:
                self.wake()
            elif self._may_spin and (native_sync := find_native_sync()):
                native_sync.spin_while_equal(self._wake_count, wake_count, progress)
            else:
                progress.value += 1


class _Workers:
    """The threads of one process, and their queue."""

    def __init__(self) -> None:
        self.items: deque[_WorkItem] = deque()
        self.threads: list[_Worker] = []
        self._lock = threading.Lock()

    def wake(self, count: int) -> None:
        """Wake up to `count` idle workers. The first are preferred, as they may still spin."""
        if len(self.threads) < count:
            with self._lock:
                # A worker beyond the core count would spin on the core of a thread that has work.
                max_spinning_count = get_cpu_count() - 1
                while (index := len(self.threads)) < count:
                    self.threads.append(_Worker(self.items, index < max_spinning_count))
        for worker in self.threads:
            if count and worker.is_idle:
                worker.wake()
                count -= 1


class ThreadPool:
    """Workers that start on first use and that all calls share.

    A stage may last 100 microseconds, of which a ThreadPoolExecutor's futures would take a third.
    Without a `thread_count`, the pool follows `get_num_threads`.
    """

    def __init__(self, thread_count: int | None = None) -> None:
        self._thread_count = thread_count
        # By process id, since a forked child inherits no threads.
        self._workers: dict[int, _Workers] = {}

    def get_thread_count(self) -> int:
        """Return the threads that one stage may use, the calling thread included."""
        return self._thread_count or get_num_threads()

    def wake_workers(self, count: int) -> None:
        """Wake the first `count` workers ahead of a stage, if they exist."""
        if workers := self._workers.get(os.getpid()):
            for worker in workers.threads[:count]:
                if worker.is_idle:
                    worker.wake()

    def run_parallel(self, function: Callable[[int], None], thread_count: int) -> None:
        """Run `function(0)` here, queue 1 to `thread_count - 1`, and wait for those that started.

        A worker that is busy with another call is not waited for, so `function(0)` must be able to
        complete the stage alone.
        """
        pid, native_sync = os.getpid(), find_native_sync()
        workers = self._workers.get(pid) or self._workers.setdefault(pid, _Workers())
        items = [_WorkItem(function, index) for index in range(1, thread_count)]
        try:
            workers.items += items
            workers.wake(thread_count - 1)
            function(0)
        finally:
            for item in items:
                item.cancel_or_wait(native_sync)
        for item in items:
            if item.error:
                raise item.error

    def close(self) -> None:
        if workers := self._workers.pop(os.getpid(), None):
            for worker in workers.threads:
                worker.wake(keep_running=False)
