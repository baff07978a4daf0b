"""A broken plug-in is listed with its error, and does not affect other backends."""

import sys

import numpy as np
import pytest

from pointserve import BackendError, LimitError, WorkerError
from pointserve.backends import Backend
from pointserve.core.operator import Request
from pointserve.operators import OPERATORS
from pointserve.server.listing import describe_backend, describe_operator
from tests.plugins.support import compute_with_numpy, list_example_extensions


def raise_error(*_):
    raise RuntimeError("boom")


def run_dynamic_scatter(engine, backend="auto", outputs=None):
    inputs = {"feats": np.float32([[1], [2]]), "coors": np.zeros((2, 3), np.int32)}
    request = Request(OPERATORS["dynamic_scatter"], inputs, {}, backend, outputs)
    reply = engine.execute(request, engine.start_run())
    assert reply.outputs["voxel_feats"].tolist() == [[2]]
    return reply


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"target": raise_error}, "loading their_module:target raised RuntimeError: boom"),
        ({"target": lambda: sys.exit(3)}, "SystemExit: 3"),
        ({"target": dict}, "it returned a dict; expected a Backend"),
        ({"target": Backend}, "abstract"),
        ({"priority": "high"}, "ValueError"),
        ({"unavailable": lambda self: "no GPU here"}, "no GPU here"),
        *[
            ({method: raise_error}, f"{method}() raised RuntimeError: boom")
            for method in ("unavailable", "implements", "wait_until_open", "warm_up")
        ],
    ],
)
def test_error_outside_call_disables_plugin(create_engine, members, reason):
    engine = create_engine(**members)
    engine.warm_up(engine.start_run())
    assert run_dynamic_scatter(engine).backend.name == "numpy"
    description = describe_backend(engine.router.backends["mine"])
    assert not description.available
    assert reason in description.reason
    with pytest.raises(BackendError) as caught:
        run_dynamic_scatter(engine, "mine")
    assert reason in str(caught.value)
    engine.close()


def override_outputs(**overrides):
    return lambda self, call, run: compute_with_numpy(call, run) | overrides


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"declines": raise_error}, r"declines\(\) raised RuntimeError: boom"),
        ({"run": raise_error}, r"run\(\) raised RuntimeError: boom"),
        ({"run": lambda *_: None}, "AttributeError"),
        ({"run": lambda self, call, run: call.inputs["feats"].fill(0)}, "read-only"),
        ({"run": override_outputs(count=None)}, "count is missing"),
        ({"run": override_outputs(count=np.int64([2]))}, "count has dtype int64; expected int32"),
        ({"run": override_outputs(voxel_feats=np.float64([[2]]))}, "expected float32"),
        ({"run": override_outputs(point_to_voxel=np.int32([0]))}, "with N = 2"),
    ],
)
def test_error_in_call_fails_only_that_call(create_engine, members, reason):
    engine = create_engine(**members)
    choice = run_dynamic_scatter(engine).backend
    assert choice.name == "numpy"
    assert choice.skipped["mine"].startswith("it failed")
    with pytest.raises(WorkerError, match=reason):
        run_dynamic_scatter(engine, "mine")
    assert describe_backend(engine.router.backends["mine"]).available


@pytest.mark.parametrize("name", ["numpy", "auto"])
def test_reserved_name_is_rejected(create_engine, name):
    engine = create_engine(name=name, run=raise_error)
    assert run_dynamic_scatter(engine, name).backend.name == "numpy"
    backends = engine.router.backends
    assert (
        describe_backend(backends[f"{name}@their_module"]).reason
        == f"the name {name} is already in use"
    )
    assert describe_operator(OPERATORS["radius"], backends.values()).backends == ["numpy"]


def test_error_in_close_is_logged(create_engine, caplog):
    create_engine(close=raise_error).close()
    assert "close() raised RuntimeError: boom" in caplog.text


def test_memory_limit_applies_to_plugin(create_engine):
    with pytest.raises(LimitError):
        run_dynamic_scatter(
            create_engine(run=lambda self, call, run: run.zeros(1 << 50, np.uint8)), "mine"
        )


def test_plugin_may_omit_unrequested_outputs(create_engine):
    engine = create_engine(run=lambda *_: {"voxel_feats": np.float32([[2]])})
    assert run_dynamic_scatter(engine, "mine", ["voxel_feats"]).backend.name == "mine"


def test_non_automatic_plugin_runs_only_when_named(create_engine):
    engine = create_engine(automatic=False)
    assert (
        run_dynamic_scatter(engine).backend.name,
        run_dynamic_scatter(engine, "mine").backend.name,
    ) == ("numpy", "mine")


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("float_type", [np.float16, np.float32, np.float64])
def test_output_validation_accepts_every_example(create_engine, name, float_type):
    engine = create_engine(supported_extensions=list_example_extensions(name))
    for example in OPERATORS[name].examples:
        reply = engine.execute(example.build_request("mine", float_type), engine.start_run())
        assert reply.outputs.keys() == example.outputs.keys()
