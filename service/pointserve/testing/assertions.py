"""Assertions for users' test suites."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pointserve import ops
from pointserve.core.arrays import Array, as_array
from pointserve.core.errors import InputError, check_known
from pointserve.core.operator import Operator
from pointserve.core.results import Result
from pointserve.interface.functions import build_request
from pointserve.operators import find_operator
from pointserve.testing.case import Case, Tolerance
from pointserve.testing.comparison import compare_outputs
from pointserve.testing.report import format_findings, get_verdict


def assert_outputs_close(
    operator_name: str,
    actual: object,
    *,
    rtol: float | None = None,
    atol: float = 0.0,
    allow_borderline: bool = False,
    backend: str = "numba",
    **arguments: Any,
) -> None:
    """Raise AssertionError unless `actual` agrees with the operator's outputs for `arguments`.

    `actual` is a mapping by output name, a result, a tuple in the operator's output order, or one
    array for the first output. Omitted outputs are not checked. Torch tensors can be on any device.
    `allow_borderline` accepts the differences that a tie or rounding explains. `backend` computes
    the expected outputs.
    """
    __tracebackhide__ = True  # pytest reports the caller's line.
    operator, tolerance = find_operator(operator_name), Tolerance(rtol, atol)
    actual_outputs = _collect_outputs(operator, actual)
    request = build_request(operator, (), {**arguments, "backend": backend})
    inputs = {name: _to_host_array(name, value) for name, value in request.inputs.items()}
    request = replace(request, inputs=inputs, attrs=operator.bind_attributes(request.attrs))
    case = Case(request, ops.submit, ops.submit(request).outputs, actual_outputs, tolerance)
    findings = compare_outputs(case)
    verdict = get_verdict(findings, allow_borderline, "allow_borderline=True")
    if not verdict.agrees:
        raise AssertionError(f"{operator_name}: {verdict.text}\n{format_findings(case, findings)}")


def _collect_outputs(operator: Operator, actual: object) -> dict[str, Array]:
    names = operator.output_names
    if isinstance(actual, Result):
        actual = actual.outputs
    elif not isinstance(actual, Mapping):
        values = actual if isinstance(actual, tuple) else (actual,)
        if len(values) > len(names):
            raise InputError(f"actual has {len(values)} outputs; expected {', '.join(names)}")
        actual = dict(zip(names, values, strict=False))
    for name in actual:
        check_known(f"output of {operator.name}", name, names)
    outputs = {name: _to_host_array(name, v) for name, v in actual.items() if v is not None}
    if not outputs:
        raise InputError(f"actual has no output; expected at least one of {', '.join(names)}")
    return outputs


def _to_host_array(name: str, value: Any) -> Array:
    return as_array(name, value.detach().cpu() if hasattr(value, "detach") else value)
