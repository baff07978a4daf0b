"""The thread that starts, tests and restarts one device's worker, and sends it jobs."""

import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic

from pointserve.backends.ascend.adapter import find_adapter
from pointserve.backends.ascend.process import WorkerLostError, WorkerProcess
from pointserve.backends.ascend.selftest import run_self_test
from pointserve.backends.ascend.worker.channel import Message
from pointserve.backends.settings import BackendSettings
from pointserve.core.errors import PointserveError, WorkerError
from pointserve.operators import OPERATORS

# In seconds. The restart delay doubles with each failure, and resets after a stable uptime.
_INITIAL_DELAY, _MAX_DELAY, _STABLE_UPTIME = 0.5, 300, 60
POLL_SECONDS = 0.1

log = logging.getLogger("pointserve")


@dataclass
class Job:
    """A request for any idle worker. A caller that cancels it clears `request` to free memory."""

    operator_name: str
    request: Message | None
    response: Future[Message] = field(default_factory=Future)


class Supervisor(threading.Thread):
    """Starts a worker, tests it, sends it `jobs`, and replaces it when it fails.

    Only this thread uses the channel, so a cancelled call cannot leave a response unread.
    """

    def __init__(
        self, device_index: int, settings: BackendSettings, jobs: SimpleQueue[Job]
    ) -> None:
        super().__init__(name=f"pointserve-npu{device_index}", daemon=True)
        self.device_index, self._settings, self._jobs = device_index, settings, jobs
        self.core_count = 0
        # The operators that failed the self-test, with the reasons.
        self.exclusions: dict[str, str] = {}
        self.unavailable_reason: str | None = "the worker is starting"
        # Set once the first worker accepts jobs, or has failed to start.
        self.startup_finished = threading.Event()
        self._closing = threading.Event()
        self._worker: WorkerProcess | None = None
        self._restart_delay = _INITIAL_DELAY

    def close(self) -> None:
        self._closing.set()
        if worker := self._worker:
            worker.interrupt()
        self.join()

    def run(self) -> None:
        while not self._closing.is_set():
            try:
                self._run_worker()
            except Exception as error:
                self._record_failure(error)
                self.startup_finished.set()
                if not self._closing.is_set():
                    is_unexpected = not isinstance(error, WorkerLostError)
                    log.warning(
                        "NPU %d: %s",
                        self.device_index,
                        self.unavailable_reason,
                        exc_info=is_unexpected,
                    )
                self._closing.wait(self._restart_delay)
                self._restart_delay = min(2 * self._restart_delay, _MAX_DELAY)
                self.exclusions = {}  # The device's failure may have been transient.

    def _run_worker(self) -> None:
        self._worker = worker = WorkerProcess(self._settings.ascend_python, self.device_index)
        try:
            if self._closing.is_set():
                return
            chip = worker.exchange_messages(None, self._settings.ascend_start_timeout).fields
            self.core_count = chip["cores"]
            if self._run_self_tests(worker):
                log.info("NPU %d: %s is ready", self.device_index, chip["name"])
                self._serve_jobs(worker)
        finally:
            worker.stop()

    def _run_self_tests(self, worker: WorkerProcess) -> bool:
        """Return False if an operator killed the worker. The next worker skips that operator."""
        # The first call of a kernel may compile it.
        exchange = partial(worker.exchange_messages, timeout=self._settings.ascend_start_timeout)
        operators = {
            name: operator for name, operator in OPERATORS.items() if find_adapter(operator)
        }
        for name, operator in operators.items():
            if name not in self.exclusions:
                try:
                    if failure := run_self_test(operator, self.core_count, exchange):
                        self._exclude_operator(name, failure)
                except PointserveError as error:
                    self._exclude_operator(name, str(error))
                    if isinstance(error, WorkerLostError):
                        return False
        if self.exclusions.keys() == operators.keys():
            raise WorkerLostError("every operator failed the self-test")
        return True

    def _exclude_operator(self, name: str, failure: str) -> None:
        if not self._closing.is_set():
            reason = f"it failed the self-test on NPU {self.device_index}: {failure}"
            self.exclusions = {**self.exclusions, name: reason}  # Other threads may be reading.
            log.warning("%s is not routed to ascend, since %s", name, reason)

    def _serve_jobs(self, worker: WorkerProcess) -> None:
        self.unavailable_reason, start_time = None, monotonic()
        self.startup_finished.set()
        while not self._closing.is_set():
            if monotonic() - start_time > _STABLE_UPTIME:
                self._restart_delay = _INITIAL_DELAY
            worker.check_alive()
            with suppress(Empty):
                self._run_job(self._jobs.get(timeout=POLL_SECONDS), worker)

    def _run_job(self, job: Job, worker: WorkerProcess) -> None:
        if not job.response.set_running_or_notify_cancel():
            return
        try:
            # The job may have been queued during this device's self-test.
            if job.operator_name in self.exclusions:
                raise WorkerError(self.exclusions[job.operator_name])
            job.response.set_result(
                worker.exchange_messages(job.request, self._settings.ascend_timeout)
            )
        except Exception as error:
            is_fatal = isinstance(error, WorkerLostError) or not isinstance(error, PointserveError)
            if is_fatal:
                self._record_failure(error)  # Before the caller can send another call.
            job.response.set_exception(error)
            if is_fatal:
                raise

    def _record_failure(self, error: Exception) -> None:
        self.unavailable_reason = f"{error}; a new worker starts after {self._restart_delay:g} s"
