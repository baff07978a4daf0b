"""The `torch.library` operators that a traced backward pass consists of."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pointserve.core.backward import Backward
from pointserve.core.operator import Operator
from pointserve.operators import OPERATORS
from pointserve.torch.execution import BackwardCall, run_backward
from pointserve.torch.kernel_maps import restore_sites
from pointserve.torch.registry import define_operator, remove_aliases
from pointserve.torch.schemas import AttributeSchema, bind_attributes


class _BackwardOperator:
    """`torch.ops.pointserve.<name>_backward`, which runs the operator's declared backward.

    `saved` follows the backward's saved inputs and outputs. `templates` has an empty tensor of
    shape [0, *shape] for each input, which carries that shape without keeping the input alive.
    `requested` lists the inputs whose gradients are returned, separated by commas.
    """

    def __init__(self, operator: Operator) -> None:
        self.operator, self.attributes = operator, AttributeSchema(operator)
        parameters = [
            "Tensor grad_output, Tensor?[] saved, Tensor?[] templates, Tensor[] kernel_map",
            "str requested, str backend",
            *(["*", *self.attributes.parameters] if operator.attributes else []),
        ]
        signature = f"({', '.join(parameters)}) -> Tensor[]"
        name = f"{operator.name}_backward"
        self.overload = define_operator(name, signature, self.run, self.run_fake)

    def dispatch(self, call: BackwardCall, kernel_map: Sequence[Tensor]) -> dict[str, Tensor]:
        shapes = call.input_shapes
        templates = [
            call.grad_output.new_empty((0, *shapes[name]), dtype=call.requested_inputs.get(name))
            if name in shapes
            else None
            for name in self.operator.input_names
        ]
        gradients = self.overload(
            call.grad_output,
            [call.saved.get(name) for name in _list_saved_names(call.backward)],
            templates,
            list(kernel_map),
            ",".join(call.requested_inputs),
            call.backend,
            **self.attributes.encode(call.attrs),
        )
        return dict(zip(call.requested_inputs, gradients, strict=True))

    def run(
        self,
        grad_output: Tensor,
        saved: Sequence[Tensor | None],
        templates: Sequence[Tensor | None],
        kernel_map: Sequence[Tensor],
        requested: str,
        backend: str,
        **arguments: Any,
    ) -> list[Tensor]:
        operator, names = self.operator, requested.split(",")
        attrs = bind_attributes(operator, self.attributes.decode(arguments))
        backward = operator.find_backward(attrs)
        assert backward is not None
        tensors = _map_present(_list_saved_names(backward), saved)
        inputs = _map_present(operator.input_names, templates)
        with restore_sites(tensors, attrs, kernel_map) as restored:
            call = BackwardCall(
                operator,
                backward,
                grad_output,
                restored,
                {name: template.shape[1:] for name, template in inputs.items()},
                {name: inputs[name].dtype for name in names},
                attrs,
                backend,
            )
            gradients = run_backward(call)
        converted = [gradients[name].to(inputs[name].dtype) for name in names]
        return remove_aliases(converted, [grad_output, *saved])

    def run_fake(
        self,
        grad_output: Tensor,
        saved: Sequence[Tensor | None],
        templates: Sequence[Tensor | None],
        kernel_map: Sequence[Tensor],
        requested: str,
        backend: str,
        **arguments: Any,
    ) -> list[Tensor]:
        inputs = _map_present(self.operator.input_names, templates)
        return [inputs[name].new_empty(inputs[name].shape[1:]) for name in requested.split(",")]


def _list_saved_names(backward: Backward) -> tuple[str, ...]:
    return backward.saved_inputs + backward.saved_outputs


def _map_present(names: Sequence[str], tensors: Sequence[Tensor | None]) -> dict[str, Tensor]:
    return {name: t for name, t in zip(names, tensors, strict=True) if t is not None}


def _check_zero_gradient(gradient: Tensor, message: str) -> Tensor:
    # A compiled graph passes zeros for the outputs that the loss does not depend on.
    if gradient.any():
        raise NotImplementedError(message)
    return gradient.new_zeros(())


# Returns a scalar 0, or raises. As an operator, it raises when a graph runs, not when it is traced.
require_zero_gradient = define_operator(
    "require_zero_gradient",
    "(Tensor gradient, str message) -> Tensor",
    _check_zero_gradient,
    lambda gradient, message: gradient.new_empty(()),
)

_BACKWARD_OPERATORS = {
    operator: _BackwardOperator(operator) for operator in OPERATORS.values() if operator.backwards
}


def dispatch_backward(call: BackwardCall, kernel_map: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return what `run_backward` returns, through torch's dispatcher."""
    return _BACKWARD_OPERATORS[call.operator].dispatch(call, kernel_map)
