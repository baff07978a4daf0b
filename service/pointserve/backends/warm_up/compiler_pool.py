"""Compiling on several cores. Numba compiles one function at a time in each process.

A kernel's signature is known only once it is called. So the calls run on threads here, and a thread
whose kernel is not in the cache waits while a worker process compiles it into the cache.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from pointserve.core.machine import get_memory_limit
from pointserve.core.memory import MIB
from pointserve.kernels.numba.miss_handlers import CacheMiss, handle_cache_misses

WORKER_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("compiler_worker.py"))]
# Twice a worker's peak, so that the workers use at most half of the memory.
_MEMORY_PER_WORKER = 600 * MIB
# Neighboring calls often wait for the same kernel, which would leave workers idle.
_THREADS_PER_WORKER = 4
_POLL_SECONDS = 0.1


def compile_calls(
    calls: Sequence[Callable[[], object]],
    worker_count: int,
    report_progress: Callable[[int], None] = lambda _: None,
) -> None:
    """Run `calls` concurrently, and compile their kernels in up to `worker_count` processes.

    `report_progress(finished_count)` is called regularly, and may raise to cancel.
    """
    worker_count = max(1, min(worker_count, get_memory_limit() // _MEMORY_PER_WORKER))
    pool = _CompilerPool(worker_count)
    executor = ThreadPoolExecutor(
        worker_count * _THREADS_PER_WORKER, "pointserve-compile", pool.register_thread
    )
    with handle_cache_misses(pool.compile_kernel):
        try:
            pending = {executor.submit(call) for call in calls}
            while pending:
                finished, pending = wait(pending, _POLL_SECONDS, FIRST_COMPLETED)
                for future in finished:
                    future.result()
                report_progress(len(calls) - len(pending))
        finally:
            pool.kill_workers()
            executor.shutdown(cancel_futures=True)
            pool.close()


class _CompilerPool:
    """Worker processes, each started when it is first needed."""

    def __init__(self, worker_count: int) -> None:
        self._slots = threading.Semaphore(worker_count)
        self._threads: set[threading.Thread] = set()
        self._entry_locks: dict[Path, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()
        self._workers: list[subprocess.Popen[bytes]] = []
        self._idle_workers: list[subprocess.Popen[bytes]] = []
        self._is_cancelled = False

    def register_thread(self) -> None:
        self._threads.add(threading.current_thread())

    def compile_kernel(self, miss: CacheMiss) -> None:
        """Fill the entry. If that fails, the caller compiles the kernel itself, and gets any error.

        So does a thread that is not registered: a request must not queue behind the warm-up.
        """
        if threading.current_thread() not in self._threads:
            return
        if (path := miss.entry_path) and os.access(path.parents[1], os.W_OK):
            with self._lock:
                entry_lock = self._entry_locks[path]
            with entry_lock, suppress(OSError):
                if not path.exists():
                    self._send_to_worker(miss)
        if self._is_cancelled:
            raise CancelledError

    def kill_workers(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for worker in self._workers:
                worker.kill()

    def close(self) -> None:
        for worker in self._workers:
            worker.communicate()

    def _send_to_worker(self, miss: CacheMiss) -> None:
        with self._slots:
            with self._lock:
                if self._is_cancelled:
                    return
                worker = self._idle_workers.pop() if self._idle_workers else self._start_worker()
            assert worker.stdin
            assert worker.stdout
            pickle.dump(miss, worker.stdin)
            worker.stdin.flush()
            if worker.stdout.read(1):
                self._idle_workers.append(worker)

    def _start_worker(self) -> subprocess.Popen[bytes]:
        worker = subprocess.Popen(
            WORKER_COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        )
        self._workers.append(worker)
        return worker
