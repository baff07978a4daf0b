"""Compiling every kernel, by running every operator's examples in both float dtypes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pointserve.backends.warm_up.compiler_pool import compile_calls
from pointserve.backends.warm_up.manifest import write_manifest
from pointserve.core.device import HOST
from pointserve.core.memory import MIB, MemoryBudget
from pointserve.core.operator import Operator
from pointserve.core.primitive import NUMBA_KERNELS
from pointserve.core.run import Run
from pointserve.core.thread_pool import ThreadPool
from pointserve.operators import OPERATORS

_MEMORY_LIMIT = 1024 * MIB


def compile_all_kernels(worker_count: int, report_progress: Callable[[int, int], None]) -> None:
    """Compile or load every kernel.

    `report_progress(finished_count, step_count)` is called regularly, and may raise to cancel.
    """
    calls = [
        partial(_run_examples, operator, float_type)
        for float_type in (np.float32, np.float64)
        for operator in OPERATORS.values()
    ]
    compile_calls(calls, worker_count, lambda count: report_progress(count, len(calls)))
    write_manifest()


def _run_examples(operator: Operator, float_type: type) -> None:
    for example in operator.examples:
        run = Run(ThreadPool(1), MemoryBudget(_MEMORY_LIMIT))
        run.select_device(HOST, NUMBA_KERNELS)
        with np.errstate(all="ignore"):
            operator.bind_request(run, example.build_request("numba", float_type)).plan()
