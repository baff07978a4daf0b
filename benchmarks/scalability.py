"""Measurements that need no peer: the serial share, cost cliffs, and scaling over threads."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from benchmarks.draws import describe_tensors
from benchmarks.machine import describe_machine
from benchmarks.profiling import measure_median_ms, measure_stage_times, use_threads
from benchmarks.results import Quantity, Scaling
from benchmarks.scenes import Scene
from benchmarks.session import Session
from benchmarks.workloads import IN_PROCESS, Job, Target

SERIAL_SHARE, CLIFFS, SCALING = "serial share", "cliffs", "scaling"
USUAL_SIZE, LARGE_SIZE = "usual size", "10 times"
CHANNELS, SIZES = "channels", "sizes"

# Convolution, neighbor search and the scatters.
LARGE_SIZE_OPERATORS = (
    *("subm_conv3d", "sparse_conv3d", "sparse_inverse_conv3d"),
    *("radius", "ball_query", "knn"),
    *("dynamic_scatter", "scatter_add", "scatter_mean", "scatter_max", "scatter_mean_grad"),
)
_MAX_SERIAL_PERCENT = 10
_MAX_CLIFF = 2
_LARGE_SIZE_CHANNELS = 16
_SIZE_STEP, _SIZE_COUNT = 1.4, 9
# Kernels tend to change their method at a multiple of the vector length.
_CHANNEL_PAIRS = (3, 4), (4, 5), (7, 8), (8, 9), (15, 16), (16, 17), (32, 33), (64, 65)
_CHANNEL_CLIFF_SCALE = 0.25


def _enlarge_target(target: Target) -> Target:
    scene = replace(target.scene, scale=10, channels=_LARGE_SIZE_CHANNELS)
    return replace(target, scene=scene)


def measure_serial_share(target: Target, case: str, session: Session) -> Iterator[Quantity]:
    """Measure the time outside stages that several threads ran, over the time on one thread."""
    is_large = case == LARGE_SIZE
    job = session.create_job(_enlarge_target(target) if is_large else target)
    with use_threads(1):
        total_ms = measure_median_ms(job, 0.03)
    stage_ms = measure_stage_times(job, serial_only=True)
    percent = min(100 * sum(stage_ms.values()) / total_ms, 100)
    limit = _MAX_SERIAL_PERCENT if is_large else None
    detail = f"of {total_ms:.3g} ms"
    yield Quantity(SERIAL_SHARE, target.workload, case, percent, limit, "%", detail, stage_ms)


def measure_cliff(target: Target, case: str, session: Session) -> Iterator[Quantity]:
    """Measure the largest factor between the costs per element of two neighboring shapes."""
    rng, scene = np.random.default_rng(session.seed), replace(target.scene, seed=session.seed)
    if case == CHANNELS:
        scene = replace(scene, scale=_CHANNEL_CLIFF_SCALE)
        drawn = int(rng.integers(9, 64))
        counts = [*_CHANNEL_PAIRS, (drawn, drawn + 1)]
        pairs = [tuple(replace(scene, channels=count) for count in pair) for pair in counts]
    else:
        scales = rng.uniform(1, _SIZE_STEP) / _SIZE_STEP ** np.arange(_SIZE_COUNT)[::-1]
        scenes = [replace(scene, scale=float(scale), channels=11) for scale in scales]
        pairs = list(pairwise(scenes))
    factor, detail = max(_compare_costs(target, pair, session) for pair in pairs)
    yield Quantity(CLIFFS, target.workload, case, factor, _MAX_CLIFF, "x", detail)


def _compare_costs(target: Target, scenes: Sequence[Scene], session: Session) -> tuple[float, str]:
    """Return the factor between two scenes' costs per element, timed in turns, and their names."""
    jobs = [session.create_job(replace(target, scene=scene)) for scene in scenes]
    times = np.median([[measure_median_ms(job, 0.002, 1) for job in jobs] for _ in range(3)], 0)
    costs = times / list(map(_count_elements, jobs))
    if scenes[0].channels != scenes[1].channels:
        names = [f"C={scene.channels}" for scene in scenes]
    else:
        names = [f"{len(next(iter(job.tensors.values()))):,} rows" for job in jobs]
    return float(max(costs) / min(costs)), f"{names[costs.argmax()]} over {names[costs.argmin()]}"


def _count_elements(job: Job) -> int:
    return sum(array.size for array in [*job.tensors.values(), *job(IN_PROCESS).values()])


def measure_scaling(
    target: Target, case: str, thread_counts: list[int], session: Session
) -> Iterator[Scaling]:
    target = _enlarge_target(target) if case == LARGE_SIZE else target
    job, times = session.create_job(target), {}
    for thread_count in thread_counts:
        with use_threads(thread_count):
            times[thread_count] = measure_median_ms(job, 0.04)
    cloud = target.scene.cloud if session.load_scene(target.scene).file else "simulated"
    label = f"{cloud}, {case}: {describe_tensors(job)}"
    yield Scaling(SCALING, target.workload, label, describe_machine(), times)
