"""The backend `ascend`."""

import logging
import os
from collections.abc import Hashable, Mapping
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from time import monotonic

import numpy as np

from pointserve.backends.ascend.adapter import find_adapter, run_on_cpu
from pointserve.backends.ascend.offload import classify_call, find_first_violation, offload_call
from pointserve.backends.ascend.supervisor import POLL_SECONDS, Job, Supervisor
from pointserve.backends.ascend.worker.channel import Message
from pointserve.backends.settings import BackendSettings
from pointserve.backends.verification import find_mismatch
from pointserve.core.arrays import Array
from pointserve.core.backend import Backend
from pointserve.core.errors import LimitError, WorkerError
from pointserve.core.memory import MIB
from pointserve.core.operator import Call, Operator
from pointserve.core.prepared import get_array
from pointserve.core.run import Run

_VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"

log = logging.getLogger("pointserve")


def find_devices(setting: str, device_directory: Path = Path("/dev")) -> list[int]:
    """Return the torch_npu indices of the NPUs to use, without loading the SDK."""
    if setting != "auto":
        return [] if setting in ("none", "") else sorted(set(map(int, setting.split(","))))
    count = len(list(device_directory.glob("davinci[0-9]*")))
    if (visible := os.environ.get(_VISIBLE_DEVICES)) is not None:
        count = min(count, len(visible.replace(",", " ").split()))
    return list(range(count))


class AscendBackend(Backend):
    name = "ascend"
    priority = 100

    def __init__(self, settings: BackendSettings) -> None:
        self._settings = settings
        # Allows for loading the SDK and the self-test. A slower device becomes available later.
        self._startup_deadline = monotonic() + 2 * settings.ascend_start_timeout
        self._verified_classes: set[Hashable] = set()
        self._verification_failures: dict[str, str] = {}
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._supervisors = [
            Supervisor(device_index, settings, self._jobs)
            for device_index in find_devices(settings.ascend_devices)
        ]
        for supervisor in self._supervisors:
            supervisor.start()

    def wait_until_open(self, run: Run) -> None:
        for supervisor in self._supervisors:
            startup_finished = supervisor.startup_finished
            while monotonic() < self._startup_deadline and not startup_finished.wait(POLL_SECONDS):
                run.checkpoint()

    def unavailable(self) -> str | None:
        if not self._supervisors:
            if self._settings.ascend_devices != "auto":
                return "it is disabled by ascend_devices"
            is_hidden = os.environ.get(_VISIBLE_DEVICES) == ""
            return f"{_VISIBLE_DEVICES} is empty" if is_hidden else "no NPU found"
        # A forked child has the supervisors' state, but not their threads.
        reasons = {
            supervisor.device_index: (
                supervisor.unavailable_reason if supervisor.is_alive() else "it is closed"
            )
            for supervisor in self._supervisors
        }
        if not all(reasons.values()):
            return None
        return "; ".join(f"NPU {index}: {reason}" for index, reason in reasons.items())

    def implements(self, operator: Operator) -> bool:
        return find_adapter(operator) is not None

    def excluded(self) -> dict[str, str]:
        exclusions = self._verification_failures.copy()
        for supervisor in self._supervisors:
            exclusions |= supervisor.exclusions
        return exclusions

    def declines(self, call: Call, run: Run) -> str | None:
        if reason := self.excluded().get(call.operator.name):
            return reason
        is_auto, min_mb = call.request.backend == "auto", self._settings.ascend_min_mb
        if is_auto and sum(get_array(v).nbytes for v in call.inputs.values()) < min_mb * MIB:
            return f"the inputs are smaller than ascend_min_mb, which is {min_mb:g} MiB"
        core_counts = {s.core_count for s in self._supervisors if s.core_count}
        if (reason := find_first_violation(call, run, core_counts)) or not is_auto:
            return reason
        call_class = classify_call(call, run, core_counts)
        if call_class in self._verified_classes:
            return None
        return self._verify_call(call, run, call_class)

    def run(self, call: Call, run: Run) -> Mapping[str, Array]:
        return offload_call(call, run, partial(self._exchange_messages, call, run))

    def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.close()

    def _verify_call(self, call: Call, run: Run, call_class: Hashable) -> str:
        """Compare the device's result with the CPU's, and return the reason to decline `call`.

        The call is declined even if they match, so that the reply has the CPU's result and name.
        """
        request = replace(call.request, outputs=None)
        try:
            actual = self.run(replace(call, request=request), run)
            expected = run_on_cpu(request, run)
            run.check_allocation(max(array.nbytes for array in actual.values()), np.uint8, copies=4)
        except LimitError:
            return "verifying this call against the CPU would exceed the memory limit"
        if mismatch := find_mismatch(actual, expected):
            reason = f"its result differed from the CPU's: {mismatch}"
            self._verification_failures[call.operator.name] = reason
            log.warning("%s is not routed to ascend, since %s", call.operator.name, reason)
            return reason
        self._verified_classes.add(call_class)
        return "this is the first call of its class; the NPU's result matched the CPU's"

    def _exchange_messages(self, call: Call, run: Run, request: Message) -> Message:
        job = Job(call.operator.name, request)
        self._jobs.put(job)
        try:
            while not wait([job.response], POLL_SECONDS).done:
                run.checkpoint()
                if (reason := self.unavailable()) and job.response.cancel():
                    raise WorkerError(reason)
            return job.response.result()
        finally:
            if job.response.cancel():
                job.request = None
