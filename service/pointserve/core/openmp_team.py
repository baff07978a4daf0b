"""Running a stage on torch's OpenMP threads.

They spin for milliseconds after each torch operator, so a second set of threads would find no free
core between two layers of a model.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

from pointserve.core.native_sync import NativeSync, TeamJob, find_native_sync

# A parallel region ends only when every thread has been scheduled. A longer wait for an idle one
# means that the machine is oversubscribed.
_MAX_JOIN_SECONDS = 0.002
# The team is then avoided for this multiple of the wait, which bounds the share of time lost.
_BACKOFF_FACTOR = 10
_OMP_PAUSE_SOFT = 1
# In a Linux process's flags: it was forked, and has not called exec since.
_PF_FORKNOEXEC = 0x40

_thread_state = threading.local()


class OpenMpTeam:
    """The calling thread's team in the OpenMP runtime that `library_path` links to."""

    def __init__(self, library_path: str, native_sync: NativeSync) -> None:
        holding_gil = ctypes.PyDLL(library_path)
        self.get_thread_count = holding_gil.omp_get_max_threads
        self._start_region = holding_gil.GOMP_parallel_start
        self._end_region = ctypes.CDLL(library_path).GOMP_parallel_end
        self._claim_index = native_sync.claim_index_address
        self.backoff_deadline = 0.0
        # A forked child would wait forever for the parent's threads, in torch's operators too.
        os.register_at_fork(before=stop_openmp_threads)

    def run_parallel(self, function: Callable[[int], None], thread_count: int) -> None:
        """Run `function(0)` here, and 1 to `thread_count - 1` on the threads that start in time."""
        errors: list[BaseException] = []
        job = TeamJob(1, thread_count, _CALLBACK_ADDRESS, (function, errors, _is_main_thread()))
        job_pointer = ctypes.byref(job)
        try:
            # Always the whole team, since the runtime ends the threads that a region omits.
            self._start_region(self._claim_index, job_pointer, 0)
            function(0)
            arrived_count, join_time = job.next_index, perf_counter()
        finally:
            job.stop_index = 0
            self._end_region()
        wait = perf_counter() - join_time
        if wait > _MAX_JOIN_SECONDS and arrived_count < self.get_thread_count():
            self.backoff_deadline = join_time + _BACKOFF_FACTOR * wait
        if errors:
            raise errors[0]


def find_openmp_team(thread_count: int, is_torch_call: bool) -> OpenMpTeam | None:
    """Return torch's team if this thread should run its stages there, on `thread_count` threads.

    Each calling thread has a team of its own, so one that is not known to use torch gets none.
    """
    library_path = getattr(sys.modules.get("torch._C"), "__file__", None)
    if not library_path:
        return None
    if not (is_torch_call or _is_main_thread()):
        return None
    team = (native_sync := find_native_sync()) and _load_team(library_path, native_sync)
    if team and team.get_thread_count() >= thread_count and perf_counter() > team.backoff_deadline:
        return team
    return None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def stop_openmp_threads() -> None:
    """End the calling thread's team, which its next parallel region starts again.

    GNU's runtime hardly spins while all teams together have more threads than there are CPUs.
    """
    if library_path := getattr(sys.modules.get("torch._C"), "__file__", None):
        with suppress(AttributeError):  # torch was built without OpenMP.
            ctypes.CDLL(library_path).omp_pause_resource_all(_OMP_PAUSE_SOFT)


@cache
def _load_team(library_path: str, native_sync: NativeSync) -> OpenMpTeam | None:
    # Threads that sleep at once leave the cores free, and each stage would have to wake them.
    if os.environ.get("OMP_WAIT_POLICY", "").upper() == "PASSIVE":
        return None
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        # A parent that had not loaded the team did not stop its threads before the fork.
        return None if flags & _PF_FORKNOEXEC else OpenMpTeam(library_path, native_sync)
    except (OSError, AttributeError):  # There is no /proc, or torch was built without OpenMP.
        return None


@ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_int64)
def _run_on_team_thread(job: tuple[Callable[[int], None], list[Any], bool], index: int) -> None:
    function, errors, is_main_team = job
    try:
        # ctypes creates and destroys a Python thread state in every callback, unless the thread has
        # one. That one is never freed, so the teams of threads that may exit do without.
        if is_main_team and not hasattr(_thread_state, "is_retained"):
            _thread_state.is_retained = True
            ctypes.pythonapi.PyGILState_Ensure()
        function(index)
    except BaseException as error:
        errors.append(error)


_CALLBACK_ADDRESS = ctypes.cast(_run_on_team_thread, ctypes.c_void_p).value
