"""Connects an operator's outputs to its inputs in autograd's graph, from its declared backward."""

# Parts of torch have no annotations.
# mypy: allow-untyped-calls

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pointserve.core.backward import Backward
from pointserve.core.dtypes import INT32
from pointserve.core.operator import Operator, Request
from pointserve.core.prepared import PreparedIndex, get_array
from pointserve.core.tensors import Role
from pointserve.torch.backward_operators import dispatch_backward, require_zero_gradient
from pointserve.torch.execution import BackwardCall, ForwardPass, run_backward
from pointserve.torch.schemas import bind_attributes
from pointserve.torch.sites import Sites
from pointserve.torch.tensors import to_tensor
from pointserve.torch.tracing import hide_from_dynamo, is_tracing

# The inputs in which each output is not piecewise constant, by output name.
Dependencies = Mapping[str, frozenset[str]]


@dataclass(slots=True)
class _Node:
    """What a graph node stores besides its saved tensors."""

    operator: Operator
    backward: Backward | None
    attrs: Mapping[str, Any]
    backend: str
    dependencies: Dependencies
    input_shapes: Mapping[str, Sequence[int]]
    # The dtype of each input that requires a gradient.
    tracked_inputs: Mapping[str, torch.dtype]
    output_names: Sequence[str]
    # The saved tensors are these, then the kernel map, then the output sites.
    saved_names: Sequence[str]
    kernel_map_length: int


def run_with_autograd(request: Request, forward: Callable[[Request], ForwardPass]) -> ForwardPass:
    """Call `forward`, and record a graph node if an input requires a gradient."""
    operator = request.operator
    if not (tracked := _find_tracked_inputs(request.inputs)):
        return forward(request)

    attrs = bind_attributes(operator, request.attrs)
    requested = operator.output_names if request.outputs is None else request.outputs
    backward = operator.find_backward(attrs)
    if backward and backward.output not in requested:
        backward = None
    result = forward(_request_saved_outputs(request, backward) if backward else request)

    outputs = {name: result.outputs[name] for name in requested if name in result.outputs}
    if backward and backward.forward_attrs:
        shapes = operator.infer_output_shapes(result.inputs, attrs)
        outputs = {name: value for name, value in outputs.items() if shapes[name] is not None}
    declared = (backward.output, backward.inputs) if backward else (None, ())
    dependencies = _find_dependencies(operator, *declared)
    connected = {n: v for n, v in outputs.items() if not dependencies[n].isdisjoint(tracked)}
    if connected:
        saved = _collect_saved_tensors(backward, request.inputs, result) if backward else {}
        # A kernel map stays cached only while its output sites are alive.
        output_sites = [
            Sites.from_prepared(value, copy=False)
            for value in result.outputs.values()
            if isinstance(value, PreparedIndex)
        ]
        node = _Node(
            operator,
            backward,
            attrs,
            request.backend,
            dependencies,
            {name: get_array(value).shape for name, value in result.inputs.items()},
            {name: value.dtype for name, value in tracked.items()},
            list(connected),
            list(saved),
            len(result.kernel_map),
        )
        tensors = tuple(connected.values()), [*saved.values(), *result.kernel_map, *output_sites]
        attached = PointserveOperator.apply(node, tensors, *tracked.values())
        outputs.update(zip(connected, attached, strict=True))
    return ForwardPass(result.inputs, outputs, result.reply)


class PointserveOperator(torch.autograd.Function):
    """Makes outputs that are already computed a function of `inputs`."""

    @staticmethod
    def forward(ctx: Any, node: _Node, tensors: tuple[Any, Any], *inputs: Tensor) -> Any:
        outputs, saved = tensors
        ctx.node = node
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("pointserve.torch has no second derivatives; omit create_graph=True")
        node: _Node = ctx.node
        totals: dict[str, Tensor] = {}
        for output, grad_output in zip(node.output_names, grad_outputs, strict=True):
            if grad_output is not None:
                gradients = _compute_gradients(node, output, grad_output, ctx.saved_tensors)
                for name, gradient in gradients.items():
                    totals[name] = totals[name] + gradient if name in totals else gradient
        return None, None, *map(totals.get, node.tracked_inputs)


def _compute_gradients(
    node: _Node, output: str, grad_output: Tensor, tensors: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Return the gradients that flow from `output`. One that is not declared raises."""
    operator, backward = node.operator, node.backward
    declared = backward.inputs if backward and backward.output == output else ()
    gradients, requested = {}, {}
    for name, dtype in node.tracked_inputs.items():
        if name in declared:
            requested[name] = dtype
        elif name in node.dependencies[output]:
            message = (
                f"{operator.name} has no gradient of {output} with respect to {name}; "
                f"pass {name}.detach(), or compute {output} with torch's operators"
            )
            zero = require_zero_gradient(grad_output, message)
            gradients[name] = zero.expand(node.input_shapes[name])
    if not (backward and requested):
        return gradients
    saved = dict(zip(node.saved_names, tensors, strict=False))
    call = BackwardCall(
        operator,
        backward,
        grad_output,
        saved,
        node.input_shapes,
        requested,
        node.attrs,
        node.backend,
    )
    if node.kernel_map_length or is_tracing([grad_output, *tensors]):
        return gradients | dispatch_backward(call, tensors[len(saved) :][: node.kernel_map_length])
    return gradients | run_backward(call)


def _find_tracked_inputs(inputs: Mapping[str, object]) -> dict[str, Tensor]:
    """Return the tensors that require a gradient.

    One with a forward-mode tangent counts too, so that autograd raises instead of dropping it.
    """
    is_recording, is_forward_mode = torch.is_grad_enabled(), forward_ad._current_level >= 0
    return {
        name: value
        for name, value in inputs.items()
        if isinstance(value, Tensor)
        and (
            (is_recording and value.requires_grad)
            or (is_forward_mode and forward_ad.unpack_dual(value).tangent is not None)
        )
    }


def _request_saved_outputs(request: Request, backward: Backward) -> Request:
    """Return `request` with the attributes and outputs that `backward` needs."""
    operator, outputs = request.operator, request.outputs
    if outputs is not None:
        sites = [spec.name for spec in operator.outputs if spec.prepared]
        outputs = [*outputs, *backward.saved_outputs, *sites]
    attrs = {**request.attrs, **backward.forward_attrs}
    return Request(operator, request.inputs, attrs, request.backend, outputs, request.soc)


def _collect_saved_tensors(
    backward: Backward, arguments: Mapping[str, object], result: ForwardPass
) -> dict[str, Tensor]:
    """Return each value that `backward` reads, as a private copy or a version-checked tensor."""
    saved: dict[str, Tensor] = {}
    for name in backward.saved_inputs:
        if name in arguments:
            argument, bound = arguments[name], result.inputs[name]
            if isinstance(bound, PreparedIndex):
                saved[name] = Sites.from_prepared(bound, copy=False)
            elif not isinstance(argument, Tensor):
                saved[name] = to_tensor(bound).clone()
            elif argument.dtype is torch.int64 and bound.dtype is INT32:
                saved[name] = to_tensor(bound)  # So the backward pass does not convert it again.
            else:
                saved[name] = argument
    for name in backward.saved_outputs:
        if (value := result.outputs.get(name)) is not None:
            is_prepared = isinstance(value, PreparedIndex)
            saved[name] = Sites.from_prepared(value, copy=False) if is_prepared else value
    return saved


@cache
def _find_dependencies(
    operator: Operator, declared_output: str | None, declared_inputs: tuple[str, ...]
) -> Dependencies:
    """Find the inputs in which each output is not piecewise constant.

    Indices and counts depend on none. The output of a backward depends on its declared inputs and
    on those of its own role: pooled features are piecewise constant in coordinates and boxes. Any
    other output is assumed to depend on every float input.
    """
    roles = {s.name: Role.COORDS if s.role is Role.BOXES else s.role for s in operator.inputs}
    dependencies: dict[str, frozenset[str]] = {}
    for spec in operator.outputs:
        if spec.role in (Role.INDEX, Role.COUNTS):
            names = []
        elif spec.name == declared_output:
            names = [*declared_inputs, *(name for name in roles if roles[name] is spec.role)]
        else:
            names = [name for name in roles if roles[name] is not Role.INDEX]
        dependencies[spec.name] = frozenset(names)
    return dependencies
