"""Choosing the backend for a call."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

from pointserve.core.arrays import Array
from pointserve.core.backend import Backend
from pointserve.core.device import HOST
from pointserve.core.errors import (
    BackendError,
    DeviceMemoryError,
    MissingKernelError,
    WorkerError,
    check_known,
)
from pointserve.core.operator import Call, Request
from pointserve.core.primitive import NUMPY_KERNELS
from pointserve.core.results import BackendChoice
from pointserve.core.run import Run

# The backends, or a function that creates them on first use.
Backends = Iterable[Backend] | Callable[[], Iterable[Backend]]


class Router:
    def __init__(self, backends: Backends, excluded_from_auto: Collection[str] = ()) -> None:
        self._excluded_from_auto = excluded_from_auto
        self._source = backends if callable(backends) else list(backends)

    @cached_property
    def backends(self) -> dict[str, Backend]:
        """The backends by name, in descending priority."""
        backends = self._source() if callable(self._source) else self._source
        return {b.name: b for b in sorted(backends, key=lambda b: -b.priority)}

    @cached_property
    def _candidates(self) -> dict[str, list[Backend]]:
        automatic = [
            backend
            for backend in self.backends.values()
            if backend.automatic and backend.name not in self._excluded_from_auto
        ]
        return {"auto": automatic} | {name: [backend] for name, backend in self.backends.items()}

    def check_backend_name(self, name: str) -> None:
        check_known("backend", name, self._candidates, "backend")

    def run_request(
        self, request: Request, run: Run
    ) -> tuple[Call, Mapping[str, Array], BackendChoice]:
        """Run on the named backend or, under `auto`, on the first that accepts and succeeds."""
        operator, name = request.operator, request.backend
        if name not in self._candidates:
            self.check_backend_name(name)
        candidates = self._candidates[name]
        if operator.glue and name != "auto" and not candidates[0].implements(operator):
            candidates = [*candidates, self.backends["numpy"]]
        skipped: dict[str, str] = {}
        call = None
        for backend in candidates:
            previous_device = run.device
            reason = backend.unavailable()
            if not backend.implements(operator):
                reason = "; ".join(filter(None, [reason, f"it does not implement {operator.name}"]))
            if not (reason := reason or backend.select_device(request, run)):
                memory_used = run.memory.used
                try:
                    if call is None or run.device is not previous_device:
                        call = None  # Binding on a device can fail.
                        call = operator.bind_request(run, request)
                    if run.device is HOST:  # The next backend reuses these inputs.
                        memory_used = run.memory.used
                    if not (reason := backend.declines(call, run)):
                        return call, backend.run(call, run), BackendChoice(backend.name, skipped)
                except WorkerError as error:
                    if name != "auto":
                        raise WorkerError(f"{name} failed: {error}", field="backend") from error
                    reason = f"it failed: {error}"
                except DeviceMemoryError as error:
                    if name != "auto":
                        raise
                    reason = str(error)
                except MissingKernelError as error:
                    reason = str(error)
                run.discard_attempt(memory_used)
                run.discard_deferred_constraints()
            skipped[backend.name] = reason
        # An invalid request gets its InputError, whether or not a backend is available.
        run.select_device(HOST, NUMPY_KERNELS)
        if call is None:
            operator.bind_request(run, request)
        reasons = "; ".join(f"{key} cannot run this call: {why}" for key, why in skipped.items())
        raise BackendError(reasons, field="backend")
