"""The absolute limits: per-call cost, first use, and the server's memory, start and models."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.agreement import Array
from benchmarks.draws import shrink_target
from benchmarks.interfaces import create_command
from benchmarks.profiling import measure_median_ms
from benchmarks.results import Quantity
from benchmarks.scenes import Scene
from benchmarks.servers import POINTSERVE, run_server
from benchmarks.session import Session
from benchmarks.timing import Medians, Schedule, run_turn, time_call, time_in_turns
from benchmarks.workloads.neighbors import RADIUS_TARGETS
from benchmarks.workloads.registry import KITTI, Target
from benchmarks.workloads.scatter import SMALL_CALL_TARGET
from pointserve import Client

LIMITS_SECTION = "limits"
_START_SECONDS = 3
_MODELS_MODULE = "benchmarks.served_models"


@dataclass(frozen=True)
class Limit:
    """`measure_usage` returns the measured value and its limit, or None if unsupported."""

    row: str
    case: str
    unit: str
    measure_usage: Callable[[Session], tuple[float, float] | None]
    rule: str = ""

    def measure(self, session: Session) -> Iterator[Quantity]:
        if usage := self.measure_usage(session):
            yield Quantity(LIMITS_SECTION, self.row, self.case, *usage, self.unit, self.rule)


def _measure_call_cost(session: Session) -> tuple[float, float]:
    return measure_median_ms(session.create_job(SMALL_CALL_TARGET), 0.2) * 1e3, 35


def _time_with_empty_cache(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as directory:
        environment = {**os.environ, "POINTSERVE_CACHE_DIR": directory}
        options = dict(check=True, cwd=directory, env=environment, capture_output=True)
        return time_call(partial(subprocess.run, command, **options))


def _measure_first_demo(_: Session) -> tuple[float, float]:
    return _time_with_empty_cache([sys.executable, "-m", "pointserve", "demo"]), 15


def _measure_first_call(target: Target, session: Session) -> tuple[float, float]:
    command = create_command(session.create_job(target), session.temporary_directory)
    return _time_with_empty_cache(command), 4


def _measure_peak_memory(target: Target, session: Session) -> tuple[float, float] | None:
    """Measure the peak above a new server's idle size. The limit allows for no index."""
    if not Path("/proc/self/clear_refs").exists():
        session.record_omission("the server's peak memory: it is read from Linux's /proc")
        return None
    job = session.create_job(target)
    with run_server(POINTSERVE, ready_path="/readyz") as server, Client(server.url) as client:
        session.create_job(shrink_target(target, 0))(client)  # Loads the kernels.
        proc = Path(f"/proc/{server.process.pid}")
        (proc / "clear_refs").write_text("5")  # Resets the peak.
        idle = _read_peak_mb(proc)
        body_bytes = sum(array.nbytes for array in [*job.tensors.values(), *job(client).values()])
        return max(_read_peak_mb(proc) - idle, 0.001), 2.5 * body_bytes / 1e6


def _read_peak_mb(proc: Path) -> float:
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", (proc / "status").read_text())
    return int(kibibytes) * 1024 / 1e6


def _measure_cached_start(session: Session) -> tuple[float, float]:
    start_times = []
    for _ in range(2 if session.trial else 4):
        with run_server(POINTSERVE, ready_path="/readyz") as server:
            start_times.append(server.uptime)
    # The first start may have had to fill the cache.
    return statistics.median(start_times[1:]), _START_SECONDS


def _measure_first_start(session: Session) -> tuple[float, float]:
    """Measure the time to the first reply, with an empty kernel cache."""
    job = session.create_job(Target("radius", "", Scene(scale=0.01)))
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        run_server(
            POINTSERVE, ready_path="/healthz", POINTSERVE_CACHE_DIR=cache_directory
        ) as server,
        Client(server.url) as client,
    ):
        job(client)
        return server.uptime, _START_SECONDS


def _measure_served_model(name: str, session: Session) -> tuple[float, float] | None:
    """Measure a request, against the limit that a direct call of the model's function sets."""
    if not find_spec("torch"):
        session.record_omission("torch: not installed")
        return None
    points, setting = session.load_scene(KITTI).points, f"{name}={_MODELS_MODULE}:{name}"
    schedule = session.schedule
    if not session.trial:  # The limit is within a few percent of the time.
        schedule = replace(schedule, turn_count=10)
    with run_server(POINTSERVE, ready_path="/readyz", POINTSERVE_MODEL=setting) as server:
        remote, local = session.drop_in_worker.call(_time_model, name, server.url, points, schedule)
    usages = [(ms, 1.15 * local_ms + 2) for ms, local_ms in zip(remote, local, strict=True)]
    return max(usages, key=lambda usage: usage[0] / usage[1])


def _time_model(name: str, url: str, points: Array, schedule: Schedule) -> list[Medians]:
    """Return the times of a request, and of a call of the model's function."""
    import torch

    function = torch.no_grad()(getattr(import_module(_MODELS_MODULE), name).function)
    with Client(url) as client:
        call_remote = partial(client.infer, name, points=points)
        call_local = partial(function, torch.tensor(points))
        for key, expected in call_local().items():
            np.testing.assert_allclose(call_remote().outputs[key], expected, rtol=1e-4, atol=1e-4)
        turns = [partial(run_turn, call) for call in (call_remote, call_local)]
        return time_in_turns(turns, schedule)


LIMITS = [
    Limit("per-call cost", "scatter_mean of 200 rows", "us", _measure_call_cost),
    Limit("first demo", "empty kernel cache", "s", _measure_first_demo),
    *(
        Limit(
            "first call", f"{t.workload}, empty kernel cache", "s", partial(_measure_first_call, t)
        )
        for t in (
            RADIUS_TARGETS[0],
            *(Target(name, "", KITTI) for name in ("scatter_mean", "knn", "subm_conv3d")),
        )
    ),
    Limit("server start", "ready, kernels cached", "s", _measure_cached_start),
    Limit("server start", "first reply, empty kernel cache", "s", _measure_first_start),
    *(
        Limit(
            "served model",
            f"{title}, KITTI",
            "ms",
            partial(_measure_served_model, name),
            "1.15 x in process + 2 ms",
        )
        for name, title in [("second", "SECOND's backbone"), ("detector", "the example detector")]
    ),
    *(
        Limit("server memory", t.title, "MB", partial(_measure_peak_memory, t), "2.5 x the bodies")
        for t in (
            RADIUS_TARGETS[1],
            Target("scatter_mean", "C=64", Scene("street", 64)),
            Target("subm_conv3d", "C=64", Scene("street", 64)),
        )
    ),
]
