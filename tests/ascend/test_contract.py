"""The real worker and adapters against the NumPy reference.

On the stand-in by default. On an NPU: POINTSERVE_TEST_NPU=1 pytest tests/ascend/test_contract.py
"""

import sys
from importlib.util import find_spec

import numpy as np
import pytest

from pointserve import BackendError, LimitError, Pipeline
from pointserve.backends.ascend.adapter import find_adapter
from pointserve.backends.settings import BackendSettings
from pointserve.core.memory import MemoryBudget
from pointserve.core.operator import Example
from pointserve.core.run import Run
from pointserve.engine import run_pipeline
from pointserve.operators import OPERATORS
from tests.ascend import random_calls
from tests.ascend.boundaries import (
    ADAPTED_OPERATORS,
    BOUNDARIES,
    make_avg_grad_call,
    make_noise,
    make_radius_call,
)
from tests.ascend.support import (
    ON_HARDWARE,
    StandIn,
    are_outputs_close,
    execute_call,
    get_ascend_backend,
    make_request,
    start_npu_engine,
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    real_torch = find_spec("torch") and BackendSettings().ascend_python == sys.executable
    settings = {} if ON_HARDWARE else StandIn(tmp_path_factory.mktemp("npu"), real_torch).settings
    with start_npu_engine(**settings) as started:
        assert get_ascend_backend(started).unavailable() is None
        yield started


def assert_matches_reference(engine, name, arguments):
    reply = execute_call(engine, name, "ascend", **arguments)
    assert reply.backend.name == "ascend"
    assert are_outputs_close(
        reply.outputs, execute_call(engine, name, "numpy", **arguments).outputs
    ), arguments
    assert all(np.asarray(array).flags.writeable for array in reply.outputs.values())


def test_every_operator_passes_self_test(engine):
    assert get_ascend_backend(engine).excluded() == {}
    assert {
        name for name in OPERATORS if get_ascend_backend(engine).implements(OPERATORS[name])
    } == set(ADAPTED_OPERATORS)


@pytest.mark.parametrize("name", ADAPTED_OPERATORS)
def test_self_test_cases_are_within_limits(engine, name):
    for case in find_adapter(OPERATORS[name]).generate_test_cases(np.random.default_rng(0)):
        request = Example(OPERATORS[name], case, {}).build_request()
        assert_matches_reference(engine, name, {**request.inputs, **request.attrs})


@pytest.mark.parametrize("boundary", BOUNDARIES, ids=str)
def test_call_is_correct_at_limit_and_declined_beyond_it(engine, boundary):
    assert_matches_reference(
        engine, boundary.operator, boundary.build_arguments(boundary.valid_value)
    )
    if not (ON_HARDWARE and "leaves" in boundary.message_part):  # Those sizes are for 40 cores.
        with pytest.raises(BackendError, match="ascend cannot run this call"):
            execute_call(
                engine,
                boundary.operator,
                "ascend",
                **boundary.build_arguments(boundary.invalid_value),
            )


@pytest.mark.parametrize("name", ADAPTED_OPERATORS)
def test_random_call_is_correct_or_violates_a_limit(engine, name):
    rng, run_count = np.random.default_rng(7), 0
    for _ in range(60):
        arguments = getattr(random_calls, f"draw_{name}_call")(rng)
        if execute_call(engine, name, "numpy", "910B3", **arguments).tiling.ascend.limits:
            with pytest.raises(BackendError):
                execute_call(engine, name, "ascend", **arguments)
        else:
            assert_matches_reference(engine, name, arguments)
            run_count += 1
    assert run_count >= 15


def test_reply_has_transfer_and_device_stages(engine):
    stages = execute_call(engine, "radius", "ascend", **make_radius_call()).tiling.stages
    assert [stage.name for stage in stages] == ["to_device", "device", "from_device"]
    assert all(stage.per_core[0].busy_ms > 0 for stage in stages)


def test_result_over_memory_limit_is_rejected_and_worker_survives(engine):
    request = make_request("radius", "ascend", **make_radius_call(x=500, y=500))
    with pytest.raises(LimitError):
        engine.execute(request, Run(engine.pool, MemoryBudget(1 << 20)))
    assert_matches_reference(engine, "radius", make_radius_call())


def test_pipeline_runs_glue_on_cpu(engine):
    feats, coors = make_noise(50, 4), np.arange(150).reshape(50, 3) % 4
    p = Pipeline(backend="ascend")
    p.output(sums=p.dynamic_scatter(p.relu(feats).out, coors, reduce_type="sum").voxel_feats)
    reply = p.rename_outputs(run_pipeline(engine, p.build_request(), engine.start_run()))
    assert [step.backend.name for step in reply.steps] == ["numpy", "ascend"]
    assert np.allclose(reply.outputs["sums"].sum(axis=0), feats.clip(0).sum(axis=0))


def test_operator_without_adapter_is_declined(engine):
    with pytest.raises(
        BackendError, match="ascend cannot run this call: it does not implement knn"
    ):
        execute_call(engine, "knn", "ascend", x=make_noise(4, 3), y=make_noise(4, 3), k=2)


@pytest.mark.parametrize("channel_count", [1, 3, 127, 128, 200])
def test_roi_gradients_are_correct_at_any_channel_count(engine, channel_count):
    grad_out = make_noise(2, 1, 2, 2, channel_count)
    argmax = np.random.default_rng(0).integers(-1, 300, grad_out.shape)
    argmax[0, 0, 0] = [[-1], [7]]
    max_arguments = {"argmax": argmax, "grad_out": grad_out, "npoints": 300}
    assert_matches_reference(engine, "roiaware_maxpool3d_grad", max_arguments)
    avg_arguments = make_avg_grad_call(channel_count=channel_count)
    assert_matches_reference(engine, "roiaware_avgpool3d_grad", avg_arguments)
