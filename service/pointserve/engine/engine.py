"""Running one operator."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np

from pointserve.backends.ascend import CHIPS, build_ascend_report
from pointserve.core.arrays import Array
from pointserve.core.buffer_pool import BufferPool
from pointserve.core.device import HOST
from pointserve.core.errors import check_known
from pointserve.core.machine import get_memory_limit
from pointserve.core.memory import MemoryBudget
from pointserve.core.operator import Call, Request
from pointserve.core.prepared import get_array
from pointserve.core.primitive import NUMBA_KERNELS, NUMPY_KERNELS
from pointserve.core.results import AscendTiling, Reply, Timing
from pointserve.core.run import Run
from pointserve.core.tensors import RESTORED_ROLES
from pointserve.core.thread_pool import ThreadPool
from pointserve.engine.routing import Backends, Router


class Engine:
    """The backends, threads and limits that calls share. Any thread may call it."""

    def __init__(
        self,
        backends: Backends,
        threads: int | None = None,
        memory_limit: int | None = None,
        timeout: float | None = None,
        buffer_pool: BufferPool | None = None,
    ) -> None:
        self.router = Router(backends)
        self.pool = ThreadPool(threads)
        self.memory_limit = memory_limit or get_memory_limit()
        self.timeout = timeout
        self.buffer_pool = buffer_pool

    def start_run(self) -> Run:
        """Return a run with an unused budget, and a deadline that counts from now."""
        return Run(self.pool, MemoryBudget(self.memory_limit), self.timeout, self.buffer_pool)

    def check_options(self, backend: str, soc: str | None) -> None:
        self.router.check_backend_name(backend)
        if soc is not None:
            check_known("chip", soc, CHIPS, "soc")

    def execute(self, request: Request, run: Run) -> Reply:
        """Run a request, and return its outputs on the host."""
        _, reply = self.dispatch(request, run)
        if run.device is not HOST:
            run.check_deferred_constraints()
            outputs = reply.outputs.items()
            reply.outputs = {name: run.to_host(get_array(value)) for name, value in outputs}
            if run.timer:
                reply.timing.transfer_ms = run.timer.resolve_timings()
        return reply

    @np.errstate(all="ignore")  # NaN and overflow are valid values.
    def dispatch(self, request: Request, run: Run) -> tuple[Call, Reply]:
        """Run a request, and leave its outputs and deferred constraints on the backend's device."""
        start_time = perf_counter()
        timing, ascend = Timing(), None
        if request.soc is not None:
            self.check_options(request.backend, request.soc)
            ascend = _model_ascend_tiling(request, request.soc, run)
            timing.ascend_model_ms = (perf_counter() - start_time) * 1e3
        call, outputs, choice = self.router.run_request(request, run)
        outputs = _select_outputs(call, outputs, run)
        timing.total_ms = total_ms = (perf_counter() - start_time) * 1e3
        timing.compute_ms = total_ms - timing.ascend_model_ms
        if run.timer and run.device is not HOST:
            run.timer.finish_call(timing)
        tiling = run.collect_tiling()
        tiling.ascend = ascend
        return call, Reply(outputs, choice, tiling, timing)

    def warm_up(self, run: Run) -> None:
        with np.errstate(all="ignore"):
            # Lowest priority first, so that the CPU's kernels compile while the devices start.
            for backend in reversed(self.router.backends.values()):
                backend.wait_until_open(run)
                if not backend.unavailable():
                    backend.warm_up(run)

    def close(self) -> None:
        for backend in self.router.backends.values():
            backend.close()
        self.pool.close()


def _model_ascend_tiling(request: Request, soc: str, run: Run) -> AscendTiling:
    """Run the model before the call, which may overwrite its inputs, and apart from its stages."""
    memory_used = run.memory.used
    run.select_device(HOST, NUMPY_KERNELS if request.backend == "numpy" else NUMBA_KERNELS)
    report = build_ascend_report(request.operator.bind_request(run, request), run, soc)
    run.discard_attempt(memory_used)
    return report


def _select_outputs(call: Call, outputs: Mapping[str, Array], run: Run) -> dict[str, Any]:
    """Return the requested outputs, converted from their compute dtypes."""
    selected, requested = {}, run.requested_outputs
    for spec in call.request.operator.outputs:
        name = spec.name
        if name in outputs and (requested is None or name in requested):
            value = outputs[name]
            if spec.role in RESTORED_ROLES and (dtype := call.dtypes[spec.role]) != value.dtype:
                run.reserve(value.shape, dtype)
                value = run.device.convert(value, dtype)
            selected[name] = value
    return selected
