"""Comparing one input of a row with its competitors, through each of its interfaces."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from benchmarks import interfaces
from benchmarks.draws import TINY, describe_input, shrink_target
from benchmarks.interfaces import PrivateEngine
from benchmarks.limits import LIMITS_SECTION
from benchmarks.measurement import Measurement
from benchmarks.peers import PEERS
from benchmarks.profiling import measure_peak_mb, measure_stage_times
from benchmarks.results import MISSED, Comparison, Quantity, Timing
from benchmarks.session import Session
from benchmarks.timing import MODES, Medians
from benchmarks.worker import LOCAL_WORKER, Worker
from benchmarks.workloads import WORKLOADS, Job
from benchmarks.workloads.registry import FASTEST_PEER, PLAIN_SERVICE, Goals, Interface, Target

REFERENCE, BASELINE = "NumPy backend", "baseline"
_PEER_SCRIPT = "a script of the fastest peer"
_MAX_SLOWDOWN = 1.1


def list_interfaces(target: Target) -> list[Interface]:
    """Return the interfaces of one input. Fixed shapes run only through the target's own."""
    if target.scene.seed is None or target.interface != Interface.IN_PROCESS:
        return [target.interface]
    name, is_drawn = target.workload, target.detail != TINY
    is_supported = {
        Interface.IN_PROCESS: True,
        Interface.TORCH: not WORKLOADS[name].program and bool(PEERS[name] and find_spec("torch")),
        Interface.DROP_IN: name in interfaces.DROP_IN_LIBRARIES and bool(find_spec("torch")),
        Interface.PIPELINE: name in interfaces.MAIN_OPERATORS,
        Interface.HTTP: name in interfaces.MAIN_OPERATORS and is_drawn,
        Interface.COMMAND: name in interfaces.COMMAND_OPERATORS and is_drawn,
    }
    return [interface for interface, supported in is_supported.items() if supported]


def measure_target(
    target: Target, selected: list[Interface], session: Session
) -> Iterator[Comparison | Quantity]:
    job = session.create_job(target)
    measurement = Measurement(job, lambda: session.create_job(shrink_target(target, 0)), session)
    worker = session.drop_in_worker if target.interface == Interface.DROP_IN else LOCAL_WORKER
    own_name = Interface.IN_PROCESS if target.over_http else target.interface
    measurement.outputs = measurement.add_job(_get_own_key(own_name), job, worker)
    for interface in selected:
        if interface != own_name:
            _add_interface(interface, measurement)
    available = [name for name in selected if _get_own_key(name) in measurement]
    goals = {name: _get_goals(target, name, session) for name in available}
    groups = {
        key: _add_competitors(key, target, measurement, worker)
        for key in dict.fromkeys(key for keys in goals.values() for key in keys)
    }
    contenders = {key: measurement.select_contenders(names) for key, names in groups.items()}
    # A goal whose peers are all absent is not evaluated, but shown against the NumPy backend.
    for key in [key for key, names in contenders.items() if not names]:
        contenders[key] = _add_competitors(REFERENCE, target, measurement, worker)
    peer_names = [name for names in contenders.values() for name in names]
    times = measurement.measure_times(peer_names, list(map(_get_own_key, goals)))
    comparisons = [
        Comparison(
            interface,
            target.row,
            target.case,
            describe_input(target, job),
            key if isinstance(key, str) else " or ".join(key) or "fastest peer",
            _create_timings(
                times[_get_own_key(interface)],
                {name: times[name] for name in contenders[key]},
                goal if groups[key] and all(n in measurement for n in groups[key]) else None,
            ),
        )
        for interface in goals
        for key, goal in goals[interface].items()
    ]
    _explain_misses(comparisons, measurement, worker)
    yield from comparisons
    if target.count_index_bytes and not session.baseline:
        output_bytes = sum(array.nbytes for array in measurement.outputs.values())
        limit_mb = (output_bytes + target.count_index_bytes(job.arguments)) / 1e6
        row, peak_mb = f"memory of {target.row}", measure_peak_mb(job)
        yield Quantity(
            LIMITS_SECTION, row, target.detail, peak_mb, limit_mb, "MB", "outputs + 1 MiB"
        )


def _get_own_key(interface: Interface) -> str:
    """Return the competitor name of our `interface`. "torch" alone is also a peer's name."""
    return f"pointserve {interface}"


def _get_goals(target: Target, interface: Interface, session: Session) -> Goals:
    if session.baseline:
        return {BASELINE: 1 / _MAX_SLOWDOWN}
    if interface == Interface.COMMAND:
        return {_PEER_SCRIPT: 1}
    if interface == Interface.HTTP and not target.over_http:
        return {PLAIN_SERVICE: 1}
    goals = target.goals or ({FASTEST_PEER: 2} if PEERS[target.workload] else {REFERENCE: 5})
    if target.detail == TINY:
        return {tuple(name for key in goals for name in _list_names(key, target.workload)): 1}
    return goals


def _list_names(key: str | tuple[str, ...], workload: str) -> list[str]:
    """Return the competitors that a key of `Goals` stands for."""
    return [key] if isinstance(key, str) else list(key or PEERS[workload])


def _add_interface(interface: Interface, measurement: Measurement) -> None:
    job, session, key = measurement.job, measurement.session, _get_own_key(interface)
    match interface:
        case Interface.TORCH:
            measurement.add_interface(key, interface, session.torch_worker)
        case Interface.DROP_IN:
            library = interfaces.DROP_IN_LIBRARIES[job.name]
            measurement.add_peer(key, library, session.drop_in_worker)
        case Interface.PIPELINE:
            call = interfaces.create_pipeline_call(job, measurement.outputs)
            measurement.add_call(key, call)
        case Interface.HTTP:
            measurement.add_call(key, partial(job, session.client))
        case Interface.COMMAND:
            call = interfaces.create_command_call(job, session.temporary_directory)
            measurement.add_call(key, call)


def _add_competitors(
    key: str | tuple[str, ...], target: Target, measurement: Measurement, worker: Worker
) -> list[str]:
    """Add the competitors that a goal's key names, and return their names."""
    job, session = measurement.job, measurement.session
    if key == _PEER_SCRIPT:
        peer_names = _add_competitors(FASTEST_PEER, target, measurement, worker)
        for name in filter(measurement.__contains__, peer_names):
            call = interfaces.create_peer_script_call(name, job, session.temporary_directory)
            # The same code was checked in the peers' worker.
            measurement.add_call(f"{name} script", call, check=lambda *_: None)
        return [f"{name} script" for name in peer_names]
    names = _list_names(key, job.name)
    for name in (name for name in names if name not in measurement):
        if name == BASELINE:
            measurement.add_interface(name, target.interface, session.baseline_worker)
        elif name == REFERENCE:
            measurement.add_call(name, partial(job, PrivateEngine("numpy")))
        elif name == PLAIN_SERVICE:
            measurement.add_call(name, partial(session.plain_client.call, job.name, job.arguments))
        elif name in WORKLOADS:
            measurement.add_job(name, Job(name, job.arguments), worker)
        else:
            measurement.add_peer(name, name, session.peer_worker)
    return names


def _create_timings(ours: Medians, theirs: dict[str, Medians], goal: float | None) -> list[Timing]:
    timings = []
    for index, mode in enumerate(MODES):
        ms, name = min((medians[index], name) for name, medians in theirs.items())
        timings.append(Timing(mode, ours[index], name, ms, goal))
    return timings


def _explain_misses(
    comparisons: list[Comparison], measurement: Measurement, worker: Worker
) -> None:
    """Fill in the floor and the stage profile, which only a missed goal needs."""
    missed = [
        comparison
        for comparison in comparisons
        if any(timing.outcome == MISSED for timing in comparison.timings)
        and comparison.section not in (Interface.HTTP, Interface.COMMAND)
    ]
    if missed and not measurement.session.baseline:
        floor = measurement.measure_floor()
        for comparison in missed:
            for timing, floor_ms in zip(comparison.timings, floor, strict=True):
                timing.floor = floor_ms
    is_requested = measurement.session.profiles_all
    if profiled := [
        comparison
        for comparison in comparisons
        if is_requested or any(timing.outcome == MISSED for timing in comparison.timings)
    ]:
        stage_ms = worker.call(measure_stage_times, measurement.job)
        for comparison in profiled:
            comparison.stage_ms = stage_ms
