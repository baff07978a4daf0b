"""Where one job of ours spends its time and memory."""

import statistics
import tracemalloc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks.interfaces import PrivateEngine
from benchmarks.timing import time_call
from benchmarks.workloads import IN_PROCESS, Job
from pointserve import get_num_threads, set_num_threads
from pointserve.core.results import Stage

OUTSIDE_STAGES = "(outside)"
_MAX_RUN_COUNT = 7
_MAX_SECONDS = 0.2


@contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    previous_count = get_num_threads()
    set_num_threads(thread_count)
    try:
        yield
    finally:
        set_num_threads(previous_count)


def measure_median_ms(job: Job, min_seconds: float, min_call_count: int = 3) -> float:
    """Return the median of back-to-back calls, after a warm-up call."""
    call, samples = job.bind(IN_PROCESS), []
    call()
    while len(samples) < min_call_count or sum(samples) < min_seconds:
        samples.append(time_call(call))
    return statistics.median(samples) * 1e3


def measure_stage_times(job: Job, *, serial_only: bool = False) -> dict[str, float]:
    """Return the median milliseconds of each stage's busiest thread, and of the remainder.

    With `serial_only`, the stages that several threads ran are omitted.
    """
    api, samples, durations = PrivateEngine(), [], []
    while len(durations) < _MAX_RUN_COUNT and sum(durations) < _MAX_SECONDS * (1 + serial_only):
        api.stages.clear()
        durations.append(time_call(partial(job, api)))
        stage_ms: dict[str, float] = defaultdict(float)
        for stage in api.stages:
            if not (serial_only and sum(core.tasks > 0 for core in stage.per_core) > 1):
                stage_ms[stage.name] += _get_duration_ms(stage)
        outside_ms = durations[-1] * 1e3 - sum(map(_get_duration_ms, api.stages))
        samples.append({**stage_ms, OUTSIDE_STAGES: max(outside_ms, 0)})
    names = dict.fromkeys(name for sample in samples for name in sample)
    medians = {name: statistics.median(s.get(name, 0) for s in samples) for name in names}
    return {name: ms for name, ms in medians.items() if ms}


def _get_duration_ms(stage: Stage) -> float:
    return max((core.busy_ms for core in stage.per_core), default=0)


def measure_peak_mb(job: Job) -> float:
    """Return the peak memory of a call, including its outputs."""
    api = PrivateEngine()
    api.engine.buffer_pool = None  # tracemalloc would not see a reused buffer.
    tracemalloc.start()
    try:
        job(api)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
