"""The backends that run an operator's own plan: a device, and the kernels registered for it."""

import logging
from collections.abc import Mapping

from pointserve.core.arrays import Array
from pointserve.core.backend import Backend
from pointserve.core.device import HOST, Device
from pointserve.core.native_sync import find_native_sync
from pointserve.core.operator import Call
from pointserve.core.primitive import NUMBA_KERNELS, NUMPY_KERNELS, KernelTable
from pointserve.core.run import Run

log = logging.getLogger("pointserve")


class KernelBackend(Backend):
    def __init__(self, name: str, priority: int, device: Device, kernels: KernelTable) -> None:
        self.name, self.priority, self.device, self.kernels = name, priority, device, kernels

    def run(self, call: Call, run: Run) -> Mapping[str, Array]:
        return call.plan().outputs


class NumpyBackend(KernelBackend):
    def __init__(self) -> None:
        super().__init__("numpy", 0, HOST, NUMPY_KERNELS)


class NumbaBackend(KernelBackend):
    def __init__(self, *, lazy_compile: bool = False) -> None:
        super().__init__("numba", 50, HOST, NUMBA_KERNELS)
        self._lazy_compile = lazy_compile
        self.is_warm = False

    def warm_up(self, run: Run) -> None:
        """Load Numba, and compile the kernels that are not in the cache."""
        from pointserve.backends.warm_up.examples import compile_all_kernels
        from pointserve.backends.warm_up.manifest import is_cache_complete

        logged_tenths = -1

        def report_progress(finished_count: int, step_count: int) -> None:
            nonlocal logged_tenths
            run.checkpoint()
            if (tenths := 10 * finished_count // step_count) > logged_tenths:
                logged_tenths = tenths
                log.info("compiling the kernels: %d%%", 10 * tenths)

        if not (self._lazy_compile or is_cache_complete()):
            compile_all_kernels(run.thread_count, report_progress)
        find_native_sync()  # Otherwise the first parallel stage compiles it.
        self.is_warm = True
