import numpy as np
import pytest

from pointserve import DeadlineError, LimitError, Pipeline
from pointserve.backends.kernel_backend import NumpyBackend
from pointserve.core.memory import MIB
from pointserve.core.pipeline import MAX_STEPS
from pointserve.engine import Engine, run_pipeline
from tests.support.memory import measure_memory


def run_with_limits(pipeline, **limits):
    engine = Engine([NumpyBackend()], threads=1, **limits)
    return run_pipeline(engine, pipeline.build_request(), engine.start_run())


def build_add_chain(output_all):
    """Return a pipeline of 40 steps, each with a result of 1 MiB."""
    pipeline, x = Pipeline(), np.zeros(MIB // 8)
    for n in range(40):
        x = pipeline.add(x, 1).out
        pipeline.output(**{f"x{n if output_all else ''}": x})
    return pipeline


def test_an_intermediate_is_freed_after_its_last_use():
    request = build_add_chain(output_all=False).build_request()
    engine = Engine([NumpyBackend()], threads=1, memory_limit=4 * MIB)
    with measure_memory() as get_peak:
        reply = run_pipeline(engine, request, engine.start_run())
        peak = get_peak()
    assert reply.outputs["add_39.out"][0] == 40
    assert peak < 4 * MIB


def test_retained_outputs_count_against_the_budget():
    with pytest.raises(LimitError, match="step 'add_4'"):
        run_with_limits(build_add_chain(output_all=True), memory_limit=4 * MIB)


def test_kernel_maps_count_against_the_budget_until_their_sites_are_freed():
    def build_layers(same_sites):
        pipeline, x = Pipeline(), np.ones((2000, 1), np.float32)
        sites = np.pad(np.arange(2000, dtype=np.int32)[:, None], [(0, 0), (3, 0)])
        for dilation in range(1, 30):
            indices = sites if same_sites else sites + dilation
            x = pipeline.subm_conv3d(
                x, indices, np.zeros((3, 3, 3, 1, 1), "f"), dilation=dilation
            ).features
        pipeline.output(x=x)
        return pipeline

    run_with_limits(build_layers(same_sites=False), memory_limit=3 * MIB)
    with pytest.raises(LimitError, match="step 'subm_conv3d_"):
        run_with_limits(build_layers(same_sites=True), memory_limit=3 * MIB)


def test_the_longest_chain_of_strided_layers_runs():
    pipeline, first, weight = Pipeline(), np.zeros((1, 4), np.int32), np.ones((1,) * 5)
    x, sites = [[2.0]], first
    for _ in range(MAX_STEPS - 1):
        coarse = pipeline.sparse_conv3d(x, sites, weight, spatial_shape=1)
        x, sites = coarse.features, coarse.indices
    pipeline.output(x=pipeline.subm_conv3d(x, first, weight).features)
    assert list(run_with_limits(pipeline).outputs.values()) == [[[2]]]


def test_the_deadline_covers_the_whole_pipeline():
    with pytest.raises(DeadlineError, match="step 'add_0'"):
        run_with_limits(build_add_chain(output_all=False), timeout=0)


def test_a_step_overwrites_only_an_intermediate_at_its_last_use(backend):
    constant = np.float32([[-1, 2], [3, -4]])
    pipeline = Pipeline(backend=backend)
    retained, temporary = pipeline.multiply(constant, 2).out, pipeline.multiply(constant, 3).out
    pipeline.output(
        first=pipeline.relu(constant).out, retained=retained, second=pipeline.relu(retained).out
    )
    pipeline.output(
        third=pipeline.relu(
            pipeline.subtract(temporary, pipeline.relu(temporary).out).out + retained + 9
        ).out
    )
    outputs = {name: value.tolist() for name, value in pipeline.run().outputs.items()}
    assert constant.tolist() == [[-1, 2], [3, -4]]
    assert outputs == {
        "first": [[0, 2], [3, 0]],
        "retained": [[-2, 4], [6, -8]],
        "second": [[0, 4], [6, 0]],
        "third": [[4, 13], [15, 0]],
    }


@pytest.mark.parametrize("axis", [None, (), (0, 1), (2, 0), (-1,)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_axis_and_shape_follow_numpy(backend, axis, keepdims):
    a = np.arange(24.0).reshape(2, 3, 4)
    pipeline = Pipeline(backend=backend)
    pipeline.output(sums=pipeline.reduce(a, op="sum", axis=axis, keepdims=keepdims).out)
    pipeline.output(flat=pipeline.reshape(a, shape=-1).out)
    outputs = pipeline.run().outputs
    np.testing.assert_array_equal(outputs["sums"], a.sum(axis, keepdims=keepdims), strict=True)
    np.testing.assert_array_equal(outputs["flat"], a.reshape(-1), strict=True)
