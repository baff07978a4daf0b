"""How an operator declares its backward pass, independently of any autograd library."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pointserve.core.arrays import Array

# Gradients by input name.
Gradients = Mapping[str, Array]


@dataclass(slots=True)
class BackwardContext:
    """The arguments of a backward function.

    `call(operator, **arguments)` runs an operator on the forward call's backend, and returns its
    result. It takes the option `outputs`.
    """

    grad_output: Array
    saved: Mapping[str, Any]
    input_shapes: Mapping[str, tuple[int, ...]]
    attrs: Mapping[str, Any]
    requested_inputs: Collection[str]
    call: Callable[..., Any]


@dataclass(frozen=True)
class Backward:
    """`function` maps the gradient of `output` to the gradients of `inputs`.

    It reads the tensors in `saved_inputs` and `saved_outputs`, where the call has them. It applies
    to the calls whose attributes include `when`, which must run with `forward_attrs` set.
    """

    function: Callable[[BackwardContext], Gradients]
    output: str
    inputs: tuple[str, ...]
    saved_inputs: tuple[str, ...] = ()
    saved_outputs: tuple[str, ...] = ()
    when: Mapping[str, object] = field(default_factory=dict)
    forward_attrs: Mapping[str, object] = field(default_factory=dict)
