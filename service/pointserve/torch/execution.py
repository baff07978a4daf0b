"""Runs an operator's forward and backward passes on tensors, without autograd or the dispatcher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pointserve import ops
from pointserve.core.arrays import as_array
from pointserve.core.backward import Backward, BackwardContext
from pointserve.core.device import HOST
from pointserve.core.operator import Operator, Request
from pointserve.core.prepared import PreparedIndex, get_array
from pointserve.core.results import Reply
from pointserve.core.run import Run
from pointserve.core.tensors import Role
from pointserve.engine import create_backward_caller
from pointserve.torch.placement import find_gpu, use_gpu
from pointserve.torch.sites import Sites
from pointserve.torch.tensors import to_array, to_tensor


@dataclass(slots=True)
class ForwardPass:
    """A completed call. A prepared index in `inputs` or `outputs` stands for a `Sites` tensor."""

    inputs: Mapping[str, Any]
    outputs: dict[str, Any]
    # The engine's report, which a call through the dispatcher does not have.
    reply: Reply | None = None
    # In a traced graph, the tensors from `kernel_maps.get_shared_kernel_map`.
    kernel_map: Sequence[Tensor] = ()


@dataclass(slots=True)
class BackwardCall:
    """The arguments of `run_backward`. `saved` is by input or output name."""

    operator: Operator
    backward: Backward
    grad_output: Tensor
    saved: Mapping[str, Any]
    input_shapes: Mapping[str, Any]
    # The dtype of each input whose gradient is requested.
    requested_inputs: Mapping[str, torch.dtype]
    attrs: Mapping[str, Any]
    backend: str


def run_forward(request: Request) -> ForwardPass:
    """Run a request whose inputs are tensors or arrays."""
    run = ops.engine.start_run()
    run.is_torch_call = True
    if gpu := find_gpu(request.inputs):
        with use_gpu(run, gpu, request.backend):
            return _run_forward(request, "cuda", run, is_on_gpu=True)
    return _run_forward(request, request.backend, run, is_on_gpu=False)


def run_backward(call: BackwardCall) -> dict[str, Tensor]:
    """Return the gradients of `call.requested_inputs`."""
    run = ops.engine.start_run()
    run.is_torch_call = True
    if call.grad_output.is_cuda:
        with use_gpu(run, call.grad_output.device, call.backend):
            return _run_backward(call, "cuda", run, is_on_gpu=True)
    return _run_backward(call, call.backend, run, is_on_gpu=False)


def _run_forward(request: Request, backend: str, run: Run, is_on_gpu: bool) -> ForwardPass:
    operator, values = request.operator, request.inputs
    arrays: dict[str, Any] = {**values}
    has_bfloat16 = False
    for spec in operator.inputs:
        if (name := spec.name) in values:
            value = arrays[name]
            is_tensor = isinstance(value, Tensor)
            has_bfloat16 |= is_tensor and value.dtype is torch.bfloat16
            if spec.prepared:
                arrays[name] = _to_private_index(name, value)
            elif is_tensor:
                arrays[name] = to_array(name, value)
    call, reply = ops.engine.dispatch(
        Request(operator, arrays, request.attrs, backend, request.outputs, request.soc), run
    )
    results = _complete_outputs(run, reply.outputs, is_on_gpu)
    for name, value in values.items():
        if isinstance(value, Sites) and isinstance(call.inputs[name], PreparedIndex):
            value.set_prepared(call.inputs[name])
    outputs: dict[str, Any] = {
        name: value if isinstance(value, PreparedIndex) else to_tensor(value)
        for name, value in results.items()
    }
    if has_bfloat16:
        for name in list_bfloat16_outputs(operator, values) & outputs.keys():
            outputs[name] = outputs[name].bfloat16()
    return ForwardPass(call.inputs, outputs, reply)


def _run_backward(call: BackwardCall, backend: str, run: Run, is_on_gpu: bool) -> dict[str, Tensor]:
    context = BackwardContext(
        to_array("the gradient", call.grad_output),
        {name: _to_array_or_index(name, value) for name, value in call.saved.items()},
        {name: tuple(shape) for name, shape in call.input_shapes.items()},
        call.attrs,
        call.requested_inputs,
        create_backward_caller(ops.engine, call.operator, call.backward, backend, run),
    )
    gradients = _complete_outputs(run, call.backward.function(context), is_on_gpu)
    return {name: to_tensor(gradients[name]) for name in call.requested_inputs}


def list_bfloat16_outputs(operator: Operator, inputs: Mapping[str, Any]) -> set[str]:
    """Return the feature and coordinate outputs whose role has only bfloat16 inputs."""
    dtypes: dict[Role, set[object]] = {Role.FEATURES: set(), Role.COORDS: set()}
    for spec in operator.inputs:
        if spec.role in dtypes and spec.name in inputs:
            dtypes[spec.role].add(getattr(inputs[spec.name], "dtype", None))
    return {spec.name for spec in operator.outputs if dtypes.get(spec.role) == {torch.bfloat16}}


def to_output_tensor(value: Tensor | PreparedIndex) -> Tensor:
    return Sites.from_prepared(value) if isinstance(value, PreparedIndex) else value


def _complete_outputs(run: Run, values: Mapping[str, Any], is_on_gpu: bool) -> Mapping[str, Any]:
    """Check the deferred constraints, and return `values` on the device of the call's tensors."""
    if run.device is HOST:
        return values
    run.check_deferred_constraints()
    if is_on_gpu:
        return values
    # A call on CPU tensors can name a backend on another device.
    return {n: run.to_host(get_array(value)) for n, value in values.items() if value is not None}


def _to_array_or_index(name: str, value: Any) -> Any:
    if isinstance(value, Sites) and (prepared := value.get_current_index(name)) is not None:
        return prepared
    return to_array(name, value) if isinstance(value, Tensor) else value


def _to_private_index(name: str, value: Any) -> Any:
    converted = _to_array_or_index(name, value)
    if isinstance(converted, PreparedIndex):
        return converted
    # The prepared index outlives the call, and the caller may overwrite `value`.
    if isinstance(value, Tensor):
        return to_array(name, value.clone(memory_format=torch.contiguous_format))
    return as_array(name, value).copy()
