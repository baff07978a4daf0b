"""Work grows near-linearly with size, and a checkpoint is never far away. `make test-bounds` runs
these tests, since they count the kernels' bounds checks.
"""

from contextlib import suppress
from functools import cache, lru_cache

import numpy as np
import pytest

from pointserve.backends import create_cpu_backends
from pointserve.engine import Engine
from pointserve.interface.functions import build_request
from pointserve.operators import OPERATORS
from tests.operators import growth
from tests.operators.harness import describe_call
from tests.operators.workloads import import_family_module, list_limit_calls
from tests.support.work_counter import IS_AVAILABLE, count_accesses

pytestmark = pytest.mark.skipif(not IS_AVAILABLE, reason="needs NUMBA_BOUNDSCHECK=1")

SMALL, LARGE = 8_000, 80_000
# Work per element may grow by this factor at ten times the size. Quadratic work grows by 10.
MAX_GROWTH = 2.5
# About half a second of work in a kernel without bounds checks.
MAX_ACCESSES_BETWEEN_CHECKPOINTS = 1_000_000_000

ENGINE = Engine(create_cpu_backends(), threads=1)
get_scene = cache(growth.GrowthScene)


def execute_request(name, arguments, run):
    return ENGINE.execute(build_request(OPERATORS[name], (), arguments), run)


@lru_cache(maxsize=2)
def generate_family_calls(module, point_count, distortion):
    return list(module.generate_calls(get_scene(point_count, distortion)))


def measure_work(name, arguments):
    """Return the elements of the inputs and outputs, the kernels' accesses, and NumPy's tiles."""
    with count_accesses() as get_count:
        reply = execute_request(name, arguments, ENGINE.start_run())
        access_count = get_count()
    element_count = sum(map(np.size, [*arguments.values(), *reply.outputs.values()]))
    tile_count = sum(stage.tiles for stage in reply.tiling.stages if stage.kernels == "numpy")
    # Every element is touched at least once, by NumPy if not by a kernel.
    return element_count, access_count + element_count, max(tile_count, 4)


def test_the_counter_counts_each_access():
    arguments = {"src": np.ones(50_000, np.float32), "index": np.arange(50_000) % 7}
    element_count, work, _ = measure_work("scatter_add", arguments)
    assert work - element_count >= 50_000


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("distortion", growth.DISTORTIONS)
def test_ten_times_the_size_takes_about_ten_times_the_work(distortion, name):
    module = import_family_module(growth.__name__, name)
    small_calls, large_calls = (
        [call for call in generate_family_calls(module, size, distortion) if call[0] == name]
        for size in (SMALL, LARGE)
    )
    assert small_calls, f"{name} has no growth case"
    for small, large in zip(small_calls, large_calls, strict=True):
        size_ratio, *work_ratios = np.divide(measure_work(*large), measure_work(*small))
        assert max(work_ratios) <= MAX_GROWTH * size_ratio, describe_call(*large, "numba")


@pytest.mark.parametrize(("name", "create_arguments"), list_limit_calls("LONG_CALLS"))
def test_the_work_between_two_checkpoints_is_bounded(name, create_arguments):
    run, counts = ENGINE.start_run(), [0]

    def record_checkpoint():
        counts.append(get_count())
        if counts[-1] > MAX_ACCESSES_BETWEEN_CHECKPOINTS // 5:
            raise TimeoutError

    run.checkpoint, arguments = record_checkpoint, create_arguments()
    with count_accesses() as get_count:
        with suppress(TimeoutError):
            execute_request(name, arguments, run)
        counts.append(get_count())
    assert 0 < max(np.diff(counts)) <= MAX_ACCESSES_BETWEEN_CHECKPOINTS
