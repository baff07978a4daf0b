"""Timing a run's calls and transfers with CUDA events."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pointserve.core.device import DeviceTimer
from pointserve.core.results import Timing
from pointserve.kernels.triton.device import DEVICE

# A start event and a stop event.
type _Interval = tuple[Any, Any]


class EventTimer(DeviceTimer):
    """Records events as the work is enqueued, and reads them once, when the run ends."""

    def __init__(self) -> None:
        self._transfers: list[_Interval] = []
        self._calls: list[tuple[Timing, _Interval, list[_Interval]]] = []
        self._call_start: Any = None
        self._first_transfer_index = 0

    def start_call(self) -> None:
        self._call_start, self._first_transfer_index = _record_event(), len(self._transfers)

    def finish_call(self, timing: Timing) -> None:
        transfers = self._transfers[self._first_transfer_index :]
        self._calls.append((timing, (self._call_start, _record_event()), transfers))

    @contextmanager
    def time_transfer(self) -> Iterator[None]:
        start = _record_event()
        yield
        self._transfers.append((start, _record_event()))

    def resolve_timings(self) -> float:
        if DEVICE.fatal_error:
            return 0.0
        try:
            _record_event().synchronize()
        except RuntimeError as error:
            DEVICE.raise_converted(error)
        for timing, interval, transfers in self._calls:
            timing.transfer_ms = _sum_intervals(transfers)
            timing.compute_ms = max(_sum_intervals([interval]) - timing.transfer_ms, 0.0)
        return _sum_intervals(self._transfers)


def _record_event() -> Any:
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    try:
        event.record()
    except RuntimeError as error:
        DEVICE.raise_converted(error)
    return event


def _sum_intervals(intervals: list[_Interval]) -> float:
    return sum((start.elapsed_time(stop) for start, stop in intervals), 0.0)
