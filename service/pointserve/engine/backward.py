"""Running the operator calls of a backward function."""

from collections.abc import Callable
from functools import cache
from typing import Any

from pointserve.core.backward import Backward
from pointserve.core.operator import Operator, Request
from pointserve.core.results import Result
from pointserve.core.run import Run
from pointserve.core.tensors import Role
from pointserve.engine.engine import Engine


def create_backward_caller(
    engine: Engine, operator: Operator, backward: Backward, backend: str, run: Run
) -> Callable[..., Result]:
    """Return the `call` of a `BackwardContext`.

    Constraints are skipped, since the forward call checked or produced the saved tensors. The
    exception is an index of the caller's, which may have been overwritten since.
    """
    run.trusted = not _saves_index(operator, backward.saved_inputs)

    def call(callee: Operator, outputs: list[str] | None = None, **arguments: Any) -> Result:
        inputs = {
            name: value
            for name in callee.input_names
            if (value := arguments.pop(name, None)) is not None
        }
        _, reply = engine.dispatch(Request(callee, inputs, arguments, backend, outputs), run)
        return callee.build_result(reply)

    return call


@cache
def _saves_index(operator: Operator, saved_inputs: tuple[str, ...]) -> bool:
    return any(
        spec.role is Role.INDEX and not spec.prepared and spec.name in saved_inputs
        for spec in operator.inputs
    )
