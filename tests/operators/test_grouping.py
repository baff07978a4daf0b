"""The Numba grouping kernels at sizes that they split into ranges, parts and bitmap levels."""

import numpy as np
import pytest

from pointserve import ops
from pointserve.backends import create_cpu_backends
from pointserve.engine import Engine
from pointserve.interface.functions import build_request
from pointserve.operators import OPERATORS
from tests.operators.harness import assert_outputs_match, run_with_settings

ROW_COUNT = 60_000


def assert_matches_numpy(name, **arguments):
    """Assert that Numba agrees with NumPy, and has the same bits at every thread count."""
    outputs = run_with_settings(name, arguments, "numba", threads=1)
    assert_outputs_match(outputs, run_with_settings(name, arguments, "numpy"), 1e-6)
    for thread_count in 2, 7:
        actual = run_with_settings(name, arguments, "numba", threads=thread_count)
        assert_outputs_match(actual, outputs, 0)


def draw_values(rng, *shape):
    """Return values with many ties."""
    return rng.integers(-99, 99, shape).astype(np.float32) / 7


@pytest.mark.parametrize("channel_count", [0, 1, 3, 5, 11, 24])
@pytest.mark.parametrize("group_count", [3, 400, 9000])
def test_reductions_and_gathers_at_every_width(rng, channel_count, group_count):
    src, out = (draw_values(rng, size, channel_count) for size in (ROW_COUNT, group_count))
    index = rng.integers(-1, group_count, ROW_COUNT)
    assert_matches_numpy("scatter_mean", src=src, index=index, out=out)
    count = rng.integers(3, size=group_count)
    assert_matches_numpy("scatter_mean_grad", grad_out=out, index=index, count=count)
    src[rng.integers(ROW_COUNT, size=4), ::2] = np.nan
    src[index == 1, 1::2] = np.inf
    assert_matches_numpy("scatter_min", src=src, index=index)


@pytest.mark.parametrize("channel_count", [1, 3, 5, 48])
@pytest.mark.parametrize("group_count", [3, 9000])
def test_a_reduction_has_a_tile_per_thread_at_every_width(rng, channel_count, group_count):
    src, index = draw_values(rng, 100_000, channel_count), rng.integers(group_count, size=100_000)
    engine = Engine(create_cpu_backends(), threads=4)
    request = build_request(OPERATORS["scatter_mean"], (src, index), {"backend": "numba"})
    stages = engine.execute(request, engine.start_run()).tiling.stages
    assert next(stage.tiles for stage in stages if stage.name == "reduce") >= 4


@pytest.mark.parametrize("shape", [(3, 40_000), (3000, 50), (2, 9000, 5)])
@pytest.mark.parametrize("group_count", [2, 3000])
@pytest.mark.parametrize("is_index_shared", [False, True])
def test_scatters_along_an_inner_axis(rng, shape, group_count, is_index_shared):
    group_count = min(group_count, shape[1])
    index = rng.integers(-1, group_count, shape[1] if is_index_shared else shape[:2])
    arguments = {"src": draw_values(rng, *shape), "index": index, "dim": 1}
    assert_matches_numpy("scatter_max", **arguments)
    out, count = ops.scatter_mean(**arguments, backend="numpy")
    assert_matches_numpy("scatter_mean", **arguments)
    assert_matches_numpy("scatter_mean_grad", grad_out=out, index=index, count=count, dim=1)


@pytest.mark.parametrize("channel_count", [1, 5, 19])
@pytest.mark.parametrize("segment_count", [2, 15_000])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_segments(rng, channel_count, segment_count, reduce):
    src = draw_values(rng, ROW_COUNT, channel_count)
    ptr = np.sort(rng.integers(ROW_COUNT, size=segment_count + 1))
    assert_matches_numpy("segment_csr", src=src, ptr=ptr, reduce=reduce)


@pytest.mark.parametrize("shape", [(1, 50_000, 1), (1, 9000, 27), (5001, 7, 3), (3, 9001, 11)])
@pytest.mark.parametrize("repeat_count", [0, 1, 5000])
def test_the_gradient_of_a_maximum(rng, shape, repeat_count):
    size = 2 * shape[1]
    argmax = rng.random((shape[0], size, shape[2])).argsort(axis=1)[:, : shape[1]].copy()
    argmax[rng.random(shape[:2]) < 0.5] = -1
    argmax[-1, -1 - repeat_count :, -1] = size - 1
    grad = draw_values(rng, *shape)
    assert_matches_numpy("scatter_max_grad", grad_out=grad, argmax=argmax, dim=1, size=size)


@pytest.mark.parametrize("extent", [20, 300, 1200, 5000, 100_000], ids="extent={}".format)
def test_unique_rows_at_every_density(rng, extent):
    cells = rng.integers(-1, extent, (40_000, 3))
    assert_matches_numpy("unique_voxel", coors=cells[rng.integers(len(cells), size=100_000)])
