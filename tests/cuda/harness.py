"""Calling an operator on the `cuda` backend, and comparing the outcome with NumPy's."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

from pointserve import InputError, LimitError, ops
from pointserve.core.operator import Request
from pointserve.core.tensors import Role
from pointserve.kernels.triton.device import DEVICE, IS_INTERPRETED, TorchArray
from pointserve.operators import OPERATORS
from tests.operators.harness import (
    annotate_failure,
    assert_outputs_match,
    describe_call,
    run_operator,
)

requires_gpu = pytest.mark.skipif(IS_INTERPRETED, reason="needs a GPU")
requires_interpreter = pytest.mark.skipif(not IS_INTERPRETED, reason="needs the interpreter")

# Relative to the largest value of an output.
_TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-11}


def get_example_arguments(example, float_type=np.float32):
    with np.errstate(over="ignore"):
        request = example.build_request("cuda", float_type)
    return {**request.inputs, **request.attrs}


def has_exact_floats(name, arguments):
    """Return whether the call has no float sums, so that every bit must agree with the CPU."""
    operator = OPERATORS[name]
    attrs = {key: value for key, value in arguments.items() if key in operator.attribute_names}
    if reduction := operator.get_reduction(operator.bind_attributes(attrs)):
        return reduction in ("max", "min")
    is_exact_family = operator.family.endswith(("neighbors", "voxels", "glue"))
    return is_exact_family and name != "linear" and not name.endswith("_grad")


def compute_outcome(name, arguments, backend):
    """Return the outputs, or the message and field of the InputError."""
    try:
        return run_operator(name, arguments, backend)
    except LimitError as error:
        return "", error.code  # The message has the bytes in use, which depend on the backend.
    except InputError as error:
        return str(error), error.field


def assert_matches_numpy(name, arguments):
    """Assert the same outputs or InputError as NumPy and, on a GPU, the same bits twice."""
    with annotate_failure(describe_call(name, arguments, "cuda")):
        expected = compute_outcome(name, arguments, "numpy")
        actual = compute_outcome(name, arguments, "cuda")
        if isinstance(expected, tuple) or isinstance(actual, tuple):
            assert actual == expected
            return actual
        _assert_close(name, arguments, actual, expected)
        if not IS_INTERPRETED:
            repeated = run_operator(name, arguments, "cuda")
            assert [k for k in actual if actual[k].tobytes() != repeated[k].tobytes()] == []
        return actual


def assert_bfloat16_matches_numpy(name, arguments):
    """Run with bfloat16 features on the device, and compare with NumPy on the same values."""
    operator, arguments = OPERATORS[name], dict(arguments)
    inputs = {key: arguments[key] for key in operator.input_names if arguments.get(key) is not None}
    for spec in operator.inputs:
        if spec.role is Role.FEATURES and spec.name in inputs:
            tensor = torch.tensor(np.asarray(inputs[spec.name], np.float32)).bfloat16()
            inputs[spec.name] = TorchArray(tensor.to(DEVICE.torch_device))
            arguments[spec.name] = tensor.float().numpy()
    attrs = {key: value for key, value in arguments.items() if key in operator.attribute_names}
    with annotate_failure(describe_call(name, arguments, "cuda, in bfloat16")):
        actual = ops.submit(Request(operator, inputs, attrs, "cuda")).outputs
        _assert_close(name, arguments, actual, run_operator(name, arguments, "numpy"), "bfloat16")


def _assert_close(name, arguments, actual, expected, precision=None):
    assert list(actual) == list(expected)
    is_exact = has_exact_floats(name, arguments)
    for key, value in expected.items():
        tolerance = 0 if is_exact else _TOLERANCES.get(precision or value.dtype.name, 0)
        assert_outputs_match({key: actual[key]}, {key: value}, tolerance)


@contextmanager
def use_gpu_tensors():
    """Yield the GPU's device. Without a GPU, CPU tensors report `is_cuda` within the block."""
    if DEVICE.has_gpu:
        yield "cuda"
        return
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True, create=True),
        mock.patch.object(torch.Tensor, "is_cpu", False, create=True),
        mock.patch.object(torch.cuda, "device", nullcontext),
    ):
        yield "cpu"
