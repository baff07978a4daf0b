"""Timing calls in turns, and the floor that memory bandwidth sets. Workers import this module."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.agreement import Array

# The main process sets the variable for its workers.
THREAD_COUNT = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)
MODES = "back to back", "after idleness"
IDLE_SECONDS = 0.03
# In a call this long, waking threads and filling caches is negligible, so both modes share it.
_LONG_CALL_SECONDS = 0.05
_OUTLIER_FACTOR = 1.1

_executor = ThreadPoolExecutor(THREAD_COUNT)


@dataclass(frozen=True)
class Schedule:
    """Each turn has back-to-back calls for `turn_seconds`, and then `idle_call_count` calls."""

    turn_count: int
    turn_seconds: float
    idle_call_count: int


class Samples(NamedTuple):
    """The seconds of each call, by mode."""

    back_to_back: list[float]
    after_idleness: list[float]


class Medians(NamedTuple):
    """The median milliseconds of a call, by mode."""

    back_to_back: float
    after_idleness: float


Call = Callable[[], object]
Turn = Callable[[Schedule], Samples]


def time_call(call: Call) -> float:
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def estimate_seconds(call: Call, first_seconds: float) -> float:
    """Return the shortest of a few calls, of which the first took `first_seconds`."""
    samples = [first_seconds]
    while len(samples) < 5 and sum(samples) < _LONG_CALL_SECONDS:
        samples.append(time_call(call))
    return min(samples)


def run_turn(call: Call, schedule: Schedule) -> Samples:
    """Time `call` in both modes after one warm-up call, and wait until its threads are idle."""
    samples = Samples([], [])
    if (first_seconds := time_call(call)) > _LONG_CALL_SECONDS:
        samples.back_to_back.append(first_seconds)
    else:
        end_time = time.perf_counter() + schedule.turn_seconds
        while not samples.back_to_back or time.perf_counter() < end_time:
            samples.back_to_back.append(time_call(call))
        for _ in range(schedule.idle_call_count):
            time.sleep(IDLE_SECONDS)
            samples.after_idleness.append(time_call(call))
    wait_until_idle()
    return samples


def time_in_turns(turns: Sequence[Turn], schedule: Schedule) -> list[Medians]:
    """Return each competitor's medians. Turns make drift affect all competitors alike."""
    all_samples = [Samples([], []) for _ in turns]
    wait_until_idle()
    for turn_index in range(schedule.turn_count + 1):
        for turn, samples in zip(turns, all_samples, strict=True):
            if turn_index < schedule.turn_count or _needs_third_sample(samples):
                for times, new_times in zip(samples, turn(schedule), strict=True):
                    times.extend(new_times)
    return [
        Medians(*(statistics.median(times or samples.back_to_back) * 1e3 for times in samples))
        for samples in all_samples
    ]


def _needs_third_sample(samples: Samples) -> bool:
    """A median of two is their mean, which one outlier spoils."""
    times = samples.back_to_back
    return len(times) == 2 and max(times) > _OUTLIER_FACTOR * min(times)


def wait_until_idle() -> None:
    """Wait until no thread of this process is spinning, for at most half a second."""
    for _ in range(100):
        cpu_time = time.process_time()
        time.sleep(0.005)
        if time.process_time() - cpu_time < 0.001:
            return


def create_floor_calls(inputs: Iterable[Array], outputs: Iterable[Array]) -> list[Call]:
    """Return calls that read the inputs once and fill new outputs, on one thread and on all."""
    sources = [array.reshape(-1).view(np.uint8) for array in inputs]
    sizes = [array.nbytes for array in outputs]

    def stream_part(targets: list[Array], part: int, part_count: int) -> None:
        def get_part(array: Array) -> Array:
            return array[len(array) * part // part_count : len(array) * (part + 1) // part_count]

        for array in sources:
            get_part(array).max(initial=0)
        for array in targets:
            get_part(array).fill(1)

    def stream(thread_count: int) -> None:
        targets = [np.empty(size, np.uint8) for size in sizes]
        futures = [
            _executor.submit(stream_part, targets, part, thread_count)
            for part in range(1, thread_count)
        ]
        stream_part(targets, 0, thread_count)
        for future in futures:
            future.result()

    return [partial(stream, 1), partial(stream, THREAD_COUNT)]
