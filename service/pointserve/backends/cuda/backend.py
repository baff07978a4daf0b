"""The `cuda` backend: each operator's plan on the Triton kernels."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pointserve.backends.cuda.discovery import count_visible_gpus, is_interpreter_requested
from pointserve.backends.cuda.estimate import explain_cpu_preference
from pointserve.backends.external import convert_external_errors
from pointserve.core.arrays import Array
from pointserve.core.backend import Backend
from pointserve.core.errors import WorkerError
from pointserve.core.operator import Call, Request
from pointserve.core.primitive import KernelTable
from pointserve.core.run import Run

if TYPE_CHECKING:
    from pointserve.backends.cuda.runtime import Runtime
    from pointserve.backends.settings import BackendSettings

_INTERPRETER_DETAIL = "its kernels run in Triton's interpreter, which auto never selects"


class CudaBackend(Backend):
    """With `settings`, the service's backend, which assigns GPUs to requests and serves `auto`.

    Without, it runs only the calls that name it, on the calling thread's current GPU.
    """

    name = "cuda"
    priority = 75
    kernels = KernelTable("triton")

    def __init__(self, settings: BackendSettings | None = None) -> None:
        self.automatic = settings is not None
        self._settings = settings
        self._lock = threading.Lock()
        self._runtime: Runtime | None = None
        self._open_error: str | None = None

    def unavailable(self) -> str | None:
        fatal_error = self._runtime.describe_fatal_error() if self._runtime else None
        return self._missing_requirement or self._open_error or fatal_error

    def describe_devices(self) -> str | None:
        if self.unavailable():
            return None
        if is_interpreter_requested():
            return _INTERPRETER_DETAIL
        return self._runtime.describe_gpus() if self._runtime else None

    def excluded(self) -> Mapping[str, str]:
        return self._runtime.get_verification_failures() if self._runtime else {}

    def select_device(self, request: Request, run: Run) -> str | None:
        if request.backend == "auto":
            if is_interpreter_requested():
                return _INTERPRETER_DETAIL
            if reason := explain_cpu_preference(request, run.thread_count):
                return reason
        runtime = self._runtime or self._open_runtime()
        return runtime.select_device(request, run) if runtime else self._open_error

    def run(self, call: Call, run: Run) -> Mapping[str, Array]:
        assert self._runtime
        return self._runtime.run_plan(call, run)

    def wait_until_open(self, run: Run) -> None:
        if not self.unavailable():
            self._open_runtime()

    def warm_up(self, run: Run) -> None:
        if self._runtime and self.automatic and not is_interpreter_requested():
            self._runtime.verify_all_operators(run)

    @cached_property
    def _missing_requirement(self) -> str | None:
        if self._settings and self._settings.cuda_devices in ("none", ""):
            return "--cuda-devices selects no GPU"
        if not is_interpreter_requested() and not count_visible_gpus():
            return "no CUDA GPU is visible"
        missing = [name for name in ("torch", "triton") if not find_spec(name)]
        return f"it needs `pip install {' '.join(missing)}`" if missing else None

    def _open_runtime(self) -> Runtime | None:
        with self._lock:
            if self._runtime is None and self._open_error is None:
                try:
                    with convert_external_errors("loading torch and Triton"):
                        from pointserve.backends.cuda.runtime import Runtime

                        self._runtime = Runtime(self, self._settings)
                        self.device = self._runtime.device
                except WorkerError as error:
                    self._open_error = str(error)
        return self._runtime
