"""What the rows of one run share."""

import os
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from benchmarks import terminal
from benchmarks.plain_service import PlainClient
from benchmarks.results import Omission, Record, append_record
from benchmarks.scenes import REAL_SCANS, Scene
from benchmarks.servers import PLAIN_SERVICE, POINTSERVE, run_server
from benchmarks.timing import Schedule
from benchmarks.worker import Worker, find_peer_python
from benchmarks.workloads import WORKLOADS, Job, Target
from pointserve import Client, compat

_SCHEDULE = Schedule(turn_count=2, turn_seconds=0.012, idle_call_count=2)
# Differences of a few percent need more samples.
_BASELINE_SCHEDULE = Schedule(turn_count=10, turn_seconds=0.03, idle_call_count=2)
_TRIAL_SCHEDULE = Schedule(turn_count=1, turn_seconds=0, idle_call_count=0)
_TRIAL_SCALE = 0.1
# Idle OpenMP threads spin for 200 ms by default, and the next turn must wait for them. This
# still keeps them awake through the 30 ms of idleness.
_PEER_SPIN_MS = "35"


@dataclass
class Session:
    """The user's options, the records so far, and the processes, which start on first use.

    A `trial` shrinks every input and rarely repeats a call.
    """

    seed: int = 0
    scan_directory: Path | None = None
    results_file: Path | None = None
    baseline: Path | None = None
    trial: bool = False
    profiles_all: bool = False
    records: list[Record] = field(default_factory=list)
    workers: list[Worker] = field(default_factory=list)
    # The (worker, peer, workload) triples whose code is loaded and compiled.
    warm_peers: set[tuple[Worker, str, str]] = field(default_factory=set)
    _resources: ExitStack = field(default_factory=ExitStack)

    @property
    def schedule(self) -> Schedule:
        return _TRIAL_SCHEDULE if self.trial else _BASELINE_SCHEDULE if self.baseline else _SCHEDULE

    def add_record(self, record: Record) -> None:
        self.records.append(record)
        if self.results_file:
            append_record(self.results_file, record)
        terminal.print_record(record, self.profiles_all)

    def record_omission(self, reason: str) -> None:
        if Omission(reason) not in self.records:
            self.add_record(Omission(reason))

    def load_scene(self, scene: Scene) -> Scene:
        """Return the scene with this run's scans."""
        scale = min(scene.scale, _TRIAL_SCALE) if self.trial else scene.scale
        scene = replace(scene, scan_directory=self.scan_directory, scale=scale)
        if scene.cloud in REAL_SCANS and not scene.file:
            self.record_omission(f"the {scene.cloud} scan: a simulated one replaces it")
        return scene

    def create_job(self, target: Target) -> Job:
        scene = self.load_scene(target.scene)
        return WORKLOADS[target.workload].create_job(scene, **target.options)

    def close(self) -> None:
        """Stop the servers and workers. They start again on their next use."""
        self.workers.clear()
        for name, attribute in vars(Session).items():
            if isinstance(attribute, cached_property):
                vars(self).pop(name, None)
        self._resources.close()

    @cached_property
    def temporary_directory(self) -> Path:
        return Path(self._resources.enter_context(tempfile.TemporaryDirectory()))

    @cached_property
    def client(self) -> Client:
        server = self._resources.enter_context(run_server(POINTSERVE, ready_path="/readyz"))
        return self._resources.enter_context(Client(server.url))

    @cached_property
    def plain_client(self) -> PlainClient:
        server = self._resources.enter_context(run_server(PLAIN_SERVICE, ready_path="/docs"))
        return self._resources.enter_context(PlainClient(base_url=server.url, timeout=300))

    @cached_property
    def peer_worker(self) -> Worker:
        return self._start_worker(find_peer_python(), KMP_BLOCKTIME=_PEER_SPIN_MS)

    @cached_property
    def torch_worker(self) -> Worker:
        """A process with torch, whose threads pointserve would share if it were loaded here."""
        return self._start_own_worker()

    @cached_property
    def drop_in_worker(self) -> Worker:
        """A process in which the peers' code imports the drop-in modules, with default settings."""
        worker = self._start_own_worker()
        worker.call(compat.install)
        return worker

    @cached_property
    def baseline_worker(self) -> Worker:
        return self._start_worker(sys.executable, PYTHONPATH=f"{self.baseline}/service")

    def _start_own_worker(self) -> Worker:
        return self._start_worker(sys.executable, PYTHONPATH=os.environ.get("PYTHONPATH", ""))

    def _start_worker(self, python: str, **environment: str) -> Worker:
        self.workers.append(self._resources.enter_context(closing(Worker(python, environment))))
        return self.workers[-1]
