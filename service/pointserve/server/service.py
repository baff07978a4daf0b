"""The service's state, and the lifecycle of a request: admit, receive, compute, respond."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from time import perf_counter

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pointserve.backends import create_service_backends
from pointserve.core.buffer_pool import BufferPool
from pointserve.core.errors import BusyError, DeadlineError
from pointserve.core.memory import MIB, MemoryBudget
from pointserve.core.run import Run
from pointserve.engine.first_call import ServiceEngine
from pointserve.server.access import AccessPolicy
from pointserve.server.budget import ServiceRun, SharedBudget
from pointserve.server.executors import RequestExecutors
from pointserve.server.job import BodyHandler, Job
from pointserve.server.request_queue import QueueSlot, RequestQueue
from pointserve.server.responses import BufferResponse
from pointserve.server.settings import Settings
from pointserve.server.telemetry import RequestContext, Telemetry
from pointserve.server.upload import check_body_headers, receive_body, wait_for_disconnect

# Most calls end within this delay, and so avoid the cost of a task that detects a disconnect.
_DISCONNECT_CHECK_DELAY_SECONDS = 0.05
_BUFFER_POOL_CLEAR_SECONDS = 10

log = logging.getLogger("pointserve")


class Service:
    def __init__(self, settings: Settings) -> None:
        log.setLevel(settings.log_level.upper())
        self.settings = settings
        self.access_policy = AccessPolicy(settings)
        self.queue = RequestQueue(settings.max_queue, settings.max_queue_mb * MIB)
        self.budget = SharedBudget(settings.max_memory_mb * MIB)
        backends = create_service_backends(settings)
        self.engine = ServiceEngine(backends, settings.threads, self.budget.limit)
        self.is_draining = False
        self._buffer_pool = BufferPool(min(256 * MIB, self.budget.limit // 8))
        self._cleanup_task = asyncio.create_task(self._clear_buffer_pool_periodically())
        self._executors = RequestExecutors(settings.threads, settings.max_queue)
        self._is_warmed_up = False
        self._warm_up_run = Run(self.engine.pool, MemoryBudget(1024 * MIB))
        threading.Thread(target=self._warm_up, name="pointserve-warm-up").start()

        self.telemetry = Telemetry()
        add_gauge = self.telemetry.add_gauge
        add_gauge("ready", "1 when warmed up and accepting requests.", lambda: self.is_ready)
        add_gauge("queue_requests", "In-flight requests.", lambda: self.queue.request_count)
        add_gauge("queue_bytes", "Bytes of in-flight bodies.", lambda: self.queue.byte_count)
        add_gauge("memory_bytes", "Bytes of results and intermediates.", lambda: self.budget.used)

    @property
    def is_ready(self) -> bool:
        return self._is_warmed_up and not self.is_draining

    def check_ready(self) -> None:
        self._check_not_draining()
        if not self._is_warmed_up:
            raise BusyError("the service is still warming up", code="warming_up")

    def close(self) -> None:
        self.is_draining = True
        self._cleanup_task.cancel()
        self._warm_up_run.cancel()
        self._executors.close()
        self.engine.close()

    async def handle_request(
        self, handler: BodyHandler, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Receive a body and run `handler` on it, within the queue, memory budget and deadline."""
        context: RequestContext = scope["context"]
        limit, settings = handler.max_body_size, self.settings
        content_length = check_body_headers(context.headers, limit)
        self._check_not_draining()
        run = ServiceRun(self.engine.pool, self.budget, self._buffer_pool, settings.timeout)
        slot = QueueSlot(self.queue)
        job = future = None

        def release_resources(_: object = None) -> None:
            run.release_memory()
            slot.release()

        try:
            body = await receive_body(
                scope, receive, content_length, limit, slot, self._buffer_pool, settings
            )
            context.request_size, context.body_end_time = len(body), perf_counter()
            job = Job(handler, body, run)
            del body
            executor = handler.executor or self._executors.select_executor(context.request_size)
            future = executor.submit(job)
            await self._wait_for_job(future, context, receive)
            await future.result().send(send)
        finally:
            if job:
                job.cancel()
            if future and not future.cancel():
                # A thread stops only at a checkpoint, so its resources are counted until then.
                future.add_done_callback(release_resources)
            else:
                release_resources()

    async def _wait_for_job(
        self, future: Future[BufferResponse], context: RequestContext, receive: Receive
    ) -> None:
        """Wait until the job ends. Raise if the client disconnects or the deadline passes first."""
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(event.set))
        await _wait_for_event(event, _DISCONNECT_CHECK_DELAY_SECONDS)
        if not future.done():
            disconnect_task = asyncio.create_task(wait_for_disconnect(receive))
            disconnect_task.add_done_callback(lambda _: event.set())
            try:
                event.clear()
                deadline = context.start_time + self.settings.timeout
                await _wait_for_event(event, deadline - perf_counter())
                if disconnect_task.done():
                    raise ClientDisconnect
            finally:
                disconnect_task.cancel()
        if not future.done():
            raise DeadlineError(f"the call did not finish within {self.settings.timeout:g} s")

    def _check_not_draining(self) -> None:
        if self.is_draining:
            raise BusyError("the service is shutting down", code="draining")

    async def _clear_buffer_pool_periodically(self) -> None:
        while True:
            await asyncio.sleep(_BUFFER_POOL_CLEAR_SECONDS)
            self._buffer_pool.clear()

    def _warm_up(self) -> None:
        try:
            self.engine.warm_up(self._warm_up_run)
        except Exception:
            if not self.is_draining:
                log.exception("warm-up failed, so the service will not become ready")
        else:
            self._is_warmed_up = True
            log.info("warmed up and ready")


async def _wait_for_event(event: asyncio.Event, timeout: float) -> None:
    """Wait until `event` is set, and set it after `timeout` seconds."""
    timer = asyncio.get_running_loop().call_later(timeout, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
