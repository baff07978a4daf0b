"""Calling an operator, and assertions on its outputs."""

import re
from contextlib import contextmanager
from functools import cache
from itertools import combinations

import numpy as np
import pytest

from pointserve import InputError, ops
from pointserve.backends import create_cpu_backends
from pointserve.core.tensors import Role
from pointserve.engine import Engine
from pointserve.interface.functions import build_request
from pointserve.operators import OPERATORS
from tests.operators.draw import cast
from tests.operators.oracles.rules import Approximate

BACKENDS = ["numpy", "numba"]


@cache
def _get_engine(**settings):
    return Engine(create_cpu_backends(), **settings)


def run_with_settings(name, arguments, backend, **settings):
    """Return the outputs from an engine with these `threads`, `memory_limit` or `timeout`."""
    engine, operator = _get_engine(**settings), OPERATORS[name]
    request = build_request(operator, (), {**arguments, "backend": backend})
    return operator.build_result(engine.execute(request, engine.start_run())).outputs


def run_operator(name, arguments, backend):
    """Return the outputs of `ops`, and assert that they alias nothing and no input changed."""
    inputs = {key: value for key, value in arguments.items() if isinstance(value, np.ndarray)}
    before = {key: value.tobytes() for key, value in inputs.items()}
    result = getattr(ops, name)(**arguments, backend=backend)
    assert result.backend.name == backend
    assert [key for key, value in inputs.items() if value.tobytes() != before[key]] == []
    for key, output in result.outputs.items():
        assert output.flags.writeable, key
        assert output.flags.c_contiguous, key  # A later step may reuse it as a flat buffer.
        assert [
            input_name for input_name in inputs if np.shares_memory(output, inputs[input_name])
        ] == [], key
    assert not any(np.shares_memory(a, b) for a, b in combinations(result.outputs.values(), 2))
    return result.outputs


@contextmanager
def annotate_failure(note):
    """Add `note` to any exception from the block."""
    try:
        yield
    except BaseException as error:
        error.add_note(note)
        raise


def describe_call(name, arguments, backend):
    parts = [
        f"{key}={value.dtype}{list(value.shape)}" if hasattr(value, "shape") else f"{key}={value!r}"
        for key, value in arguments.items()
    ]
    return f"in {name}({', '.join(parts)}) on {backend}"


def assert_near(actual, expected):
    exact, error, dtype = expected
    assert (actual.shape, actual.dtype) == (exact.shape, dtype)
    rounded, limits = cast(exact, dtype), np.finfo(dtype)
    with np.errstate(invalid="ignore"):
        allowed = error + float(limits.eps) * abs(exact) + float(limits.smallest_subnormal)
        close = np.isfinite(exact) & np.isfinite(actual) & (abs(actual - exact) <= allowed)
    np.testing.assert_array_equal(np.where(close, rounded, actual), rounded)


def assert_outputs(outputs, expected):
    expected = {key: value for key, value in expected.items() if value is not None}
    assert list(outputs) == list(expected)
    for key, value in expected.items():
        with annotate_failure(f"in the output {key}"):
            if isinstance(value, Approximate):
                assert_near(outputs[key], value)
            else:
                np.testing.assert_array_equal(outputs[key], value, strict=True)


def assert_outputs_match(outputs, reference, tolerance):
    """Assert equal integers, and floats within `tolerance` of the output's largest value."""
    assert list(outputs) == list(reference)
    for key, expected in reference.items():
        with annotate_failure(f"in the output {key}"):
            if tolerance and expected.dtype.kind == "f":
                largest = float(abs(expected[np.isfinite(expected)]).max(initial=0))
                limits = {"atol": tolerance * largest, "rtol": np.finfo(expected.dtype).eps}
                np.testing.assert_allclose(outputs[key], expected, **limits, strict=True)
            else:
                np.testing.assert_array_equal(outputs[key], expected, strict=True)


def call_oracle(oracle, **arguments):
    with np.errstate(all="ignore"):
        return oracle(**arguments)


def assert_matches_oracle(oracle, draw, **arguments):
    """Assert that both backends match the oracle, with random layouts and integer types."""
    name, expected = oracle.__name__, call_oracle(oracle, **arguments)
    for spec in OPERATORS[name].inputs:
        if (array := arguments.get(spec.name)) is not None:
            dtype = draw.draw_index_type(array) if spec.role is Role.INDEX else array.dtype
            arguments[spec.name] = draw.draw_layout(array.astype(dtype))
    for backend in BACKENDS:
        with annotate_failure(describe_call(name, arguments, backend)):
            assert_outputs(run_operator(name, arguments, backend), expected)


def assert_refused(name, arguments, field, row=None):
    """Assert that both backends refuse the call, naming `field` and its first invalid row."""
    for backend in BACKENDS:
        with annotate_failure(describe_call(name, arguments, backend)):
            with pytest.raises(InputError) as refusal:
                run_operator(name, arguments, backend)
            message = str(refusal.value)
            assert refusal.value.field == field
            assert field in message
            assert row is None or re.search(r"row (\d+)", message)[1] == str(row)


def assert_gradient(gradient, forward, point, grad_out):
    """Compare `gradient` with float64 central differences of sum(forward(point) * grad_out)."""
    step, numerical = 1e-6, np.zeros(point.shape)
    for index in np.ndindex(point.shape):
        perturbation = np.zeros(point.shape)
        perturbation[index] = step
        change = forward(point + perturbation) - forward(point - perturbation)
        numerical[index] = np.sum(change * grad_out) / (2 * step)
    assert numerical.any()
    np.testing.assert_allclose(gradient, numerical, rtol=1e-6, atol=1e-7, strict=True)
