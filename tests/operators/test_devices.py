"""Plans on a device whose arrays raise on any host read."""

import numpy as np
import pytest

from examples import part_a2, pillar_encoder, set_abstraction
from pointserve import InputError, Pipeline, ops, simulate_scan
from pointserve.backends.kernel_backend import NumpyBackend
from pointserve.core.tensors import Role
from pointserve.engine import Engine, run_pipeline
from pointserve.operators import OPERATORS
from tests.support.guarded_device import create_guarded_backend


@pytest.fixture
def engine():
    return Engine([create_guarded_backend(), NumpyBackend()])


@pytest.fixture
def transfers(engine):
    return engine.router.backends["guarded"].device.transfers


def execute_request(engine, request):
    return engine.execute(request, engine.start_run())


def assert_equal_outputs(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name, strict=True)


def test_a_guarded_array_refuses_host_reads(engine):
    array = engine.router.backends["guarded"].device.upload(np.zeros(1))
    for read in np.asarray, np.max, bool, int, list, lambda a: a == 0, lambda a: a + 1:
        with pytest.raises(TypeError):
            read(array)


@pytest.mark.parametrize("name", OPERATORS)
def test_every_example_runs_without_host_reads(engine, transfers, name):
    for example in OPERATORS[name].examples:
        transfers.clear()
        request = example.build_request("guarded")
        reply = execute_request(engine, request)
        assert_equal_outputs(reply.outputs, ops.submit(example.build_request("numpy")).outputs)
        assert transfers["upload"] == len(request.inputs)
        assert transfers["download"] == len(reply.outputs)
        # One read for data-dependent sizes, and one for the constraints stated after it.
        assert transfers["read"] <= 2


@pytest.mark.parametrize("name", OPERATORS)
def test_invalid_values_get_the_error_of_the_host(engine, name):
    def get_outcome(request):
        try:
            return execute_request(engine, request).outputs
        except InputError as error:
            return str(error), error.field

    for example in OPERATORS[name].examples:
        for spec in OPERATORS[name].inputs:
            requests = [example.build_request(backend) for backend in ("guarded", "numpy")]
            if spec.name not in requests[0].inputs or spec.role is Role.ANY:
                continue
            for request in requests:
                request.inputs[spec.name].flat[-1:] = -7 if spec.role is Role.INDEX else np.nan
            np.testing.assert_equal(*map(get_outcome, requests))


@pytest.mark.parametrize("module", [pillar_encoder, set_abstraction, part_a2])
def test_a_pipeline_keeps_its_intermediates_on_the_device(engine, transfers, module):
    scan = simulate_scan(2500, seed=2)
    arguments = [[scan.points[::4]], scan.boxes[:2]] if module is part_a2 else [scan.points]
    request = module.build_pipeline(*arguments, module.create_random_weights()).build_request()
    reply = run_pipeline(engine, request, engine.start_run())
    assert {step.backend.name for step in reply.steps} == {"guarded"}
    host_engine = Engine([NumpyBackend()])
    expected = run_pipeline(host_engine, request, host_engine.start_run())
    assert_equal_outputs(reply.outputs, expected.outputs)
    assert transfers["upload"] == len(request.inputs)
    assert transfers["download"] == len(request.outputs)
    assert transfers["read"] <= 2


def test_a_deferred_constraint_names_its_own_step(engine):
    pipeline = Pipeline()
    rows = pipeline.gather(np.ones((2, 3)), np.array([0, -5], np.int32)).out
    pipeline.output(out=pipeline.relu(rows).out)
    with pytest.raises(InputError, match=r"^step 'gather_0': indices\[1\] \(row 1\) is -5"):
        run_pipeline(engine, pipeline.build_request(), engine.start_run())


def test_a_pipeline_moves_an_intermediate_between_devices(engine, transfers):
    pipeline = Pipeline()
    on_device = pipeline.relu(np.array([-1.0, 2.0])).out
    on_host = pipeline.add(on_device, on_device, backend="numpy").out
    pipeline.output(out=pipeline.relu(on_host).out)
    reply = run_pipeline(engine, pipeline.build_request(), engine.start_run())
    assert reply.outputs["relu_2.out"].tolist() == [0, 4]
    assert transfers["upload"] == 2
