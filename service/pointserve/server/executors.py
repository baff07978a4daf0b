"""The threads that run requests. Small bodies have their own, so large ones cannot starve them."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pointserve.core.memory import MIB

_MAX_SMALL_BODY_BYTES = MIB
_MAX_SLOT_SECONDS = 0.5


class SlotExecutor:
    """Runs `slot_count` calls at a time, not counting those older than `max_slot_seconds`.

    A long call keeps its thread and releases its slot. Only the event loop's thread may submit.
    """

    def __init__(self, slot_count: int, max_thread_count: int, max_slot_seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(max_thread_count, "pointserve-small")
        self._slot_count, self._max_slot_seconds = slot_count, max_slot_seconds
        self._pending: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        # The calls that hold a slot, each with the timer that releases it.
        self._slot_timers: dict[Future[Any], asyncio.TimerHandle] = {}

    def submit[T](self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._pending.append((future, function))
        self._start_pending_calls()
        return future

    def close(self) -> None:
        while self._pending:
            self._pending.pop()[0].cancel()
        self._threads.shutdown(wait=False)

    def _start_pending_calls(self) -> None:
        while self._pending and len(self._slot_timers) < self._slot_count:
            future, function = self._pending.popleft()
            if future.set_running_or_notify_cancel():
                timer = self._loop.call_later(self._max_slot_seconds, self._release_slot, future)
                self._slot_timers[future] = timer
                future.add_done_callback(self._schedule_release)
                self._threads.submit(self._run_call, future, function)

    def _run_call[T](self, future: Future[T], function: Callable[[], T]) -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        del future  # The traceback refers to this frame, which would form a cycle.

    def _schedule_release(self, future: Future[Any]) -> None:
        with suppress(RuntimeError):  # The event loop is closed.
            self._loop.call_soon_threadsafe(self._release_slot, future)

    def _release_slot(self, future: Future[Any]) -> None:
        if timer := self._slot_timers.pop(future, None):
            timer.cancel()
            self._start_pending_calls()


class RequestExecutors:
    def __init__(self, thread_count: int, max_request_count: int) -> None:
        self._small = SlotExecutor(thread_count + 2, max_request_count, _MAX_SLOT_SECONDS)
        self._large = ThreadPoolExecutor(thread_count + 1, "pointserve-large")

    def select_executor(self, body_size: int) -> SlotExecutor | ThreadPoolExecutor:
        return self._large if body_size > _MAX_SMALL_BODY_BYTES else self._small

    def close(self) -> None:
        self._small.close()
        self._large.shutdown(wait=False, cancel_futures=True)
