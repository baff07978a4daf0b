"""The functions of `pointserve.ops`, apart from the glue operators, on tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pointserve.core.operator import Operator, Request
from pointserve.core.results import Result
from pointserve.interface.functions import create_function
from pointserve.operators import OPERATORS
from pointserve.torch.autograd import run_with_autograd
from pointserve.torch.execution import run_forward, to_output_tensor
from pointserve.torch.forward_operators import ForwardOperator
from pointserve.torch.tracing import hide_from_dynamo, is_tracing


def _submit(forward_operator: ForwardOperator, request: Request) -> Result:
    """Run a request directly, unless it is traced: the dispatcher is slow, and drops the report."""
    if is_tracing(request.inputs.values()):
        return _submit_traced(forward_operator, request)
    return _submit_eager(request)


def _submit_convolution(forward_operator: ForwardOperator, request: Request) -> Result:
    """Under CUDA autocast, cast the operands as torch's convolutions do, to use tensor cores."""
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        inputs = {name: _autocast(value, dtype) for name, value in request.inputs.items()}
        operator, attrs = request.operator, request.attrs
        request = Request(operator, inputs, attrs, request.backend, request.outputs, request.soc)
    return _submit(forward_operator, request)


def _autocast(value: object, dtype: torch.dtype) -> object:
    if isinstance(value, Tensor) and value.is_cuda and value.is_floating_point():
        return value if value.dtype is torch.float64 else value.to(dtype)
    return value


@hide_from_dynamo
def _submit_eager(request: Request) -> Result:
    result = run_with_autograd(request, run_forward)
    assert result.reply is not None
    outputs = {name: to_output_tensor(value) for name, value in result.outputs.items()}
    return request.operator.build_result(result.reply, outputs)


def _submit_traced(forward_operator: ForwardOperator, request: Request) -> Result:
    operator = request.operator
    inputs = {name: _to_traced_tensor(value) for name, value in request.inputs.items()}
    request = Request(operator, inputs, request.attrs, request.backend, request.outputs)
    if torch.compiler.is_dynamo_compiling():
        # The autograd kernel adds the kernel map when AOTAutograd traces Dynamo's graph.
        outputs = forward_operator.dispatch(request)
    else:
        outputs = forward_operator.dispatch_with_kernel_map(request).outputs
    return operator.result(*[outputs.get(name) for name in operator.output_names])


def _to_traced_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    tensor = torch.as_tensor(value)
    # As in NumPy, a Python float is float64.
    is_python_float = tensor.is_floating_point() and isinstance(value, (list, tuple, float))
    return torch.as_tensor(value, dtype=torch.float64) if is_python_float else tensor


def _create_function(operator: Operator) -> Callable[..., Any]:
    submit = _submit_convolution if "weight" in operator.input_names else _submit
    function = create_function(operator, partial(submit, ForwardOperator(operator)))
    function.__module__ = "pointserve.torch"
    return function


__all__ = [name for name, operator in OPERATORS.items() if not operator.glue]
globals().update({name: _create_function(OPERATORS[name]) for name in __all__})
