"""Answering an `auto` call with NumPy, when that is faster than compiling its Numba kernels."""

from collections.abc import Callable
from copy import copy
from time import perf_counter
from typing import Any

from pointserve.backends.kernel_backend import NumbaBackend
from pointserve.core.errors import LimitError
from pointserve.core.operator import Operator, Request
from pointserve.core.primitive import NUMPY_KERNELS
from pointserve.core.results import Reply
from pointserve.core.run import Run
from pointserve.engine.engine import Engine
from pointserve.engine.routing import Router
from pointserve.kernels.numba.miss_handlers import handle_cache_misses

# About the least time that compiling an operator's kernels takes.
NUMPY_TIMEOUT_SECONDS = 1.0
# A stage's rate is extrapolated only after this long, since its first tile is often slower.
_MIN_SAMPLE_SECONDS = 0.05


class ServiceEngine(Engine):
    """An engine that avoids the compiler until the Numba backend has warmed up."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # These were too slow on NumPy, so a call has compiled their kernels.
        self._compiled_operators: set[Operator] = set()

    def execute(self, request: Request, run: Run) -> Reply:
        numba = self.router.backends["numba"]
        assert isinstance(numba, NumbaBackend)
        is_cold = not numba.is_warm and request.operator not in self._compiled_operators
        if is_cold and request.backend == "auto":
            if reply := _execute_without_numba(self, request, run, "it is still warming up"):
                return reply
            self._compiled_operators.add(request.operator)
        return super().execute(request, run)


def execute_only_call(engine: Engine, request: Request) -> Reply:
    """Run a process's only call, which gains nothing from compiling for later calls."""
    if request.backend == "auto":
        try:
            with handle_cache_misses(_raise_cache_miss):
                return engine.execute(request, engine.start_run())
        except _CacheMissInterrupt:
            reason = "its kernels are not compiled; `pointserve compile` compiles them"
        if reply := _execute_without_numba(engine, request, engine.start_run(), reason):
            return reply
    return engine.execute(request, engine.start_run())


class _CacheMissInterrupt(BaseException):
    """Not an Exception, which would count as the failure of a plug-in that is being verified."""


class _NumpyTimeoutError(Exception):
    pass


def _raise_cache_miss(_: object) -> None:
    raise _CacheMissInterrupt


def _execute_without_numba(engine: Engine, request: Request, run: Run, reason: str) -> Reply | None:
    """Return the reply of the other backends, or None if NumPy needs too much time or memory."""
    engine, memory_used = copy(engine), run.memory.used
    engine.router = Router(engine.router.backends.values(), excluded_from_auto={"numba"})
    try:
        reply = Engine.execute(engine, request, _TimeLimitedRun(run))
    except (_NumpyTimeoutError, LimitError):
        run.discard_attempt(memory_used)
        return None
    if reply.backend.name == "numpy":
        reply.backend.skipped["numba"] = reason
    return reply


class _TimeLimitedRun(Run):
    """A run with the limits of `parent`, and `NUMPY_TIMEOUT_SECONDS` for the NumPy backend."""

    def __init__(self, parent: Run) -> None:
        super().__init__(parent.pool, parent.memory)
        self._parent = parent
        self._numpy_deadline = perf_counter() + NUMPY_TIMEOUT_SECONDS

    def checkpoint(self) -> None:
        self._parent.checkpoint()
        self._check_end_time(perf_counter())

    def tiles[T](
        self, name: str, tasks: int, size: int, work: Callable[..., T], *args: Any, **options: bool
    ) -> list[T]:
        """Stop as soon as the stage's rate so far shows that it will end too late."""
        start_time = perf_counter()

        def run_tile(start: int, stop: int, *args: Any) -> T:
            if start and (elapsed := perf_counter() - start_time) > _MIN_SAMPLE_SECONDS:
                self._check_end_time(start_time + elapsed * tasks / start)
            return work(start, stop, *args)

        return super().tiles(name, tasks, size, run_tile, *args, **options)

    def _check_end_time(self, end_time: float) -> None:
        if self.kernels is NUMPY_KERNELS and end_time > self._numpy_deadline:
            raise _NumpyTimeoutError
