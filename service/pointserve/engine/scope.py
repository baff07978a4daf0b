"""Running a model's in-process operator calls as the steps of one request."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pointserve.core.buffer_pool import BufferPool
from pointserve.core.errors import PointserveError, add_step_name
from pointserve.core.operator import Call, Request
from pointserve.core.pipeline import StepReport
from pointserve.core.results import Reply
from pointserve.core.run import Run
from pointserve.engine.engine import Engine

_current_scope: ContextVar[_Scope | None] = ContextVar("pointserve_scope", default=None)


class LibraryEngine(Engine):
    """The in-process engine. Inside `record_steps`, it delegates to the request's engine."""

    def start_run(self) -> Run:
        scope = _current_scope.get()
        return scope.start_run(self.buffer_pool) if scope else super().start_run()

    def dispatch(self, request: Request, run: Run) -> tuple[Call, Reply]:
        scope = _current_scope.get()
        return scope.dispatch(request, run) if scope else super().dispatch(request, run)


@contextmanager
def record_steps(engine: Engine, run: Run) -> Iterator[list[StepReport]]:
    """Run this thread's in-process calls on `engine`, under the deadline and budget of `run`.

    The yielded list receives one report per call.
    """
    outer_scope = _current_scope.get()
    scope = outer_scope or _Scope(engine, run)  # A nested model belongs to the outer request.
    token = _current_scope.set(scope)
    try:
        yield scope.steps
    finally:
        _current_scope.reset(token)
        scope.release_memory()


class _Scope:
    def __init__(self, engine: Engine, run: Run) -> None:
        self.steps: list[StepReport] = []
        self._engine, self._run = engine, run
        self._initial_memory = run.memory.used

    def release_memory(self) -> None:
        """Stop counting earlier calls' results, since the model controls their lifetime."""
        self._run.memory.set_used(self._initial_memory)

    def start_run(self, buffer_pool: BufferPool | None) -> Run:
        self.release_memory()
        return _StepRun(self._run, buffer_pool)

    def dispatch(self, request: Request, run: Run) -> tuple[Call, Reply]:
        name = f"{request.operator.name}_{len(self.steps)}"
        try:
            run.checkpoint()
            # The base class's method, since a LibraryEngine would delegate back to this scope.
            call, reply = Engine.dispatch(self._engine, request, run)
        except PointserveError as error:
            add_step_name(error, name)
            raise
        self.steps.append(StepReport(name, reply.backend, reply.tiling, reply.timing))
        return call, reply


class _StepRun(Run):
    """A run with its own device state, and the threads, budget and deadline of `parent`."""

    def __init__(self, parent: Run, buffer_pool: BufferPool | None) -> None:
        super().__init__(parent.pool, parent.memory, buffer_pool=buffer_pool)
        self._parent = parent

    def checkpoint(self) -> None:
        self._parent.checkpoint()
