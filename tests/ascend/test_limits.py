"""The reported `limits`, and the stand-in's behavior beyond each one."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from pointserve import PointserveError, ops
from pointserve.backends import create_cpu_backends
from pointserve.backends.ascend import build_ascend_report
from pointserve.backends.ascend.adapter import find_adapter
from pointserve.backends.ascend.offload import find_first_violation, offload_call
from pointserve.backends.ascend.process import WorkerLostError, WorkerProcess
from pointserve.engine import Engine
from pointserve.operators import OPERATORS
from tests.ascend.boundaries import (
    ADAPTED_OPERATORS,
    BOUNDARIES,
    make_mean_grad_call,
    make_radius_call,
    make_rulebook_call,
    make_voxel_call,
)
from tests.ascend.support import StandIn, are_outputs_close, execute_call, make_request

CPU = Engine(create_cpu_backends(), threads=1)
# Limits that affect direct users of the SDK, but that the adapters avoid or the stand-in omits.
NOT_REPRODUCED = {
    "radius-max_neighbors-536870912",
    "radius-r-1e+20",
    "sparse_inverse_conv3d-out_channel_count-4",
    "sparse_inverse_conv3d-dilation-2",
}


def get_report(name, arguments, soc="910B3"):
    return execute_call(CPU, name, "numpy", soc, **arguments).tiling.ascend


@pytest.mark.parametrize("boundary", BOUNDARIES, ids=str)
def test_limit_is_reported_just_beyond_its_boundary(boundary):
    assert (
        get_report(boundary.operator, boundary.build_arguments(boundary.valid_value)).limits == []
    )
    limits = get_report(boundary.operator, boundary.build_arguments(boundary.invalid_value)).limits
    assert boundary.code in [
        limit.code for limit in limits if boundary.message_part in limit.message
    ], limits


@pytest.fixture(scope="module")
def run_unchecked(tmp_path_factory):
    """A function that runs a call on the stand-in without limit checks, or returns None."""
    python, live_workers = str(StandIn(tmp_path_factory.mktemp("npu")).python), []

    def run_call(name, arguments):
        if not live_workers:
            live_workers.append(WorkerProcess(python, 0))
            live_workers[0].exchange_messages(None, 60)
        run = CPU.start_run()
        call = OPERATORS[name].bind_request(run, make_request(name, **arguments))
        try:
            return offload_call(call, run, partial(live_workers[0].exchange_messages, timeout=60))
        except WorkerLostError:
            live_workers.pop().stop()
        except PointserveError:
            pass

    yield run_call
    for worker in live_workers:
        worker.stop()


@pytest.mark.parametrize(
    "boundary",
    [boundary for boundary in BOUNDARIES if str(boundary) not in NOT_REPRODUCED],
    ids=str,
)
def test_stand_in_fails_or_is_wrong_beyond_limit(run_unchecked, boundary):
    arguments = boundary.build_arguments(boundary.invalid_value)
    outputs = run_unchecked(boundary.operator, arguments)
    assert outputs is not None or boundary.code == "unsupported"
    assert not outputs or not are_outputs_close(
        outputs, execute_call(CPU, boundary.operator, "numpy", **arguments).outputs
    )


def test_reported_gradient_rows_are_lost(run_unchecked):
    grad = run_unchecked("scatter_mean_grad", make_mean_grad_call(row_count=29500))["grad_in"]
    assert np.count_nonzero(~grad.any(axis=1)) == 14720


def test_lost_rows_depend_on_chip():
    assert (
        get_report("scatter_mean_grad", make_mean_grad_call(row_count=29500), "910B1").limits == []
    )


def test_every_violated_limit_is_reported():
    limits = get_report(
        "radius", make_radius_call(x=600, y=700, dimension_count=9, dtype=np.float64)
    ).limits
    assert len(limits) == 4


@pytest.mark.parametrize(
    "arguments",
    [
        make_voxel_call(point_count=0),
        make_voxel_call(site=(-1, 0, 0)),
        make_voxel_call(channel_count=0),
    ],
)
def test_call_succeeds_where_tiling_is_undefined(arguments):
    result = ops.dynamic_scatter(**arguments, backend="numpy", soc="910B3")
    report = result.tiling.ascend
    assert (report.key, report.cores, report.data) == (None, None, None)
    assert report.limits
    assert len(result.point_to_voxel) == len(arguments["feats"])


@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - set(ADAPTED_OPERATORS)))
def test_operator_without_adapter_is_reported(name):
    request = OPERATORS[name].examples[0].build_request()
    report = get_report(name, {**request.inputs, **request.attrs})
    assert report.data is None
    assert [(limit.code, limit.message) for limit in report.limits] == [
        ("unsupported", f"pointserve has no Ascend adapter for {name}")
    ]


def list_signature_violations(name, arguments, inputs=(), attrs=()):
    """Return the limits of a call that is modified after binding, as a new option would be."""
    run = CPU.start_run()
    call = OPERATORS[name].bind_request(run, make_request(name, **arguments))
    call = replace(call, inputs=call.inputs | dict(inputs), attrs=call.attrs | dict(attrs))
    messages = [limit.message for limit in build_ascend_report(call, run, "910B3").limits]
    assert find_first_violation(call, run, {40}) == next(iter(messages), None)
    return messages


def test_unlisted_input_is_declined():
    messages = list_signature_violations("radius", make_radius_call(), {"weights": np.ones(3)})
    assert messages == ["the Ascend adapter does not support weights"]


def test_unlisted_attribute_is_declined_unless_it_is_the_default(monkeypatch):
    monkeypatch.setattr(find_adapter(OPERATORS["radius"]), "attribute_names", ("r",))
    assert list_signature_violations("radius", make_radius_call()) == []
    messages = list_signature_violations("radius", make_radius_call(max_neighbors=2))
    assert messages == ["the Ascend adapter does not support max_num_neighbors"]


def test_unlisted_attribute_value_is_declined():
    attrs = {"reduce_type": "min"}
    messages = list_signature_violations("dynamic_scatter", make_voxel_call(), attrs=attrs)
    assert messages == ["the Ascend adapter does not support reduce_type='min'"]


def test_unlisted_shape_is_declined():
    inputs = {"indices": np.zeros((1, 3), np.int32)}
    messages = list_signature_violations("sparse_conv3d_rulebook", make_rulebook_call(), inputs)
    assert messages == ["indices has shape [1, 3]; expected [N, 4] for the Ascend adapter"]


@pytest.mark.parametrize("shape", [(1, 6), (2, 1), (1,)])
def test_broadcast_index_is_declined(shape):
    arguments = {"src": np.ones((2, 6), np.float32), "index": np.zeros(6, int), "dim": 1}
    inputs = {"index": np.zeros(shape, np.int32)}
    (message,) = list_signature_violations("scatter_mean", arguments, inputs)
    assert "does not support broadcasting" in message


def test_integer_features_are_declined():
    arguments = make_voxel_call() | {"feats": np.ones((4, 2), np.int16)}
    (limit,) = get_report("dynamic_scatter", arguments).limits
    assert limit.message == "feats is computed in int64; the device supports only float32"
