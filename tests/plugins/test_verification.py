"""`auto` uses a plug-in only where its results on the examples are correct."""

import numpy as np
import pytest

from pointserve import BackendError
from pointserve.backends import extensions
from pointserve.backends.verification import find_mismatch
from pointserve.operators import OPERATORS
from tests.ascend.support import execute_call
from tests.plugins.support import compute_with_numpy

SCATTER = {"src": np.float32([1, 2]), "index": [1, 1]}


def run_with_wrong_sums(self, call, run):
    outputs = compute_with_numpy(call, run)
    return {"out": outputs["out"] + 1} if call.operator.name == "scatter_add" else outputs


def test_auto_skips_only_the_operator_with_wrong_examples(create_engine):
    engine = create_engine(run=run_with_wrong_sums)
    reply = execute_call(engine, "scatter_add", **SCATTER)
    assert (reply.backend.name, reply.outputs["out"].tolist()) == ("numpy", [0, 3])
    assert reply.backend.skipped["mine"].startswith("it failed example 1 in float32: out[0")
    assert execute_call(engine, "scatter_mean", **SCATTER).backend.name == "mine"
    assert execute_call(engine, "scatter_add", "mine", **SCATTER).outputs["out"].tolist() == [1, 4]


def test_warm_up_lists_failures_before_any_call(create_engine):
    engine = create_engine(run=run_with_wrong_sums)
    engine.warm_up(engine.start_run())
    assert list(engine.router.backends["mine"].excluded()) == ["scatter_add"]


def test_examples_run_once(create_engine):
    calls = []
    engine = create_engine(
        run=lambda _, call, run: calls.append(call) or compute_with_numpy(call, run)
    )
    execute_call(engine, "scatter_add", **SCATTER)
    assert len(calls) > 1
    calls.clear()
    execute_call(engine, "scatter_add", **SCATTER)
    assert len(calls) == 1


def test_declined_examples_are_not_failures(create_engine):
    engine = create_engine(declines=lambda _, call, run: call.inputs["src"].size < 999 and "small")
    reply = execute_call(engine, "scatter_add", src=np.ones(999), index=np.zeros(999, int))
    assert reply.backend.name == "mine"


def test_auto_does_not_send_integer_features(create_engine):
    reply = execute_call(create_engine(), "scatter_add", src=[2**60, 1], index=[0, 0])
    assert "integers" in reply.backend.skipped["mine"]
    assert reply.outputs["out"].tolist() == [2**60 + 1]


@pytest.mark.parametrize(
    ("name", "arguments", "extension"),
    [
        ("scatter_max", {**SCATTER, "out": np.float32([5, 0])}, "out"),
        ("scatter_add", {"src": np.ones((2, 2)), "index": [[0, 1]], "dim": 1}, "broadcast_index"),
        ("ball_query", {"x": [[0.0]], "y": [[0.0]], "r": 2, "k": 1, "min_radius": 1}, "min_radius"),
        ("furthest_point_sampling", {"points": [[0.0]], "num_points": 1}, "any_dimension"),
        (
            "subm_conv3d",
            {"features": [[1.0]], "indices": [[0, 0, 0]], "weight": np.ones((1, 1, 1, 1))},
            "2d_sites",
        ),
    ],
)
def test_extension_requires_opt_in(create_engine, name, arguments, extension):
    engine = create_engine()
    assert extension in execute_call(engine, name, **arguments).backend.skipped["mine"]
    with pytest.raises(BackendError, match=f"the call uses {extension}"):
        execute_call(engine, name, "mine", **arguments)
    engine = create_engine(supported_extensions=[extension])
    assert execute_call(engine, name, **arguments).backend.name == "mine"


def test_base_options_exist():
    for name, options in extensions._BASE_OPTIONS.items():
        operator = OPERATORS[name]
        assert set(options.split()) <= {*operator.input_names, *operator.attribute_names}


@pytest.mark.parametrize(
    ("actual", "expected", "mismatch"),
    [
        ([1e6, 0.01], [1e6, 0.0], None),
        ([np.nan, np.inf], [np.nan, np.inf], None),
        ([1e-9, 0.0], [1e-9, 2e-9], "out[1] is 0; expected 2e-09"),
        ([1.001], [1.0], "out[0] is 1.001; expected 1"),
        ([2**60], [2**60 + 1], f"out[0] is {2**60}; expected {2**60 + 1}"),
        (1.0, 2.0, "out[] is 1; expected 2"),
        ([1.0], [[1.0]], "out has shape [1]; expected [1, 1]"),
    ],
)
def test_find_mismatch(actual, expected, mismatch):
    assert find_mismatch({"out": np.array(actual)}, {"out": np.array(expected)}) == mismatch
