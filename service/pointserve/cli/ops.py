"""`pointserve ops`: list the operators, or describe one."""

import shlex
import sys
from itertools import groupby
from typing import Annotated

import numpy as np
import typer

from pointserve.cli.service import ApiKey, Url, fetch_served_operators
from pointserve.core.errors import check_known
from pointserve.core.operator import Operator
from pointserve.core.tensors import TensorSpec
from pointserve.operators import OPERATORS, find_operator


def run_command(
    name: Annotated[str | None, typer.Argument(help="The operator to explain.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """With --url, also name the service's backends for each."""
    backends = {} if url is None else fetch_served_operators(url, api_key)
    if name is None:
        _print_operator_list(
            [o for o in OPERATORS.values() if url is None or o.name in backends], backends
        )
        return
    operator = find_operator(name)
    if url is not None:
        check_known("operator of this service", name, backends)
    _print_operator_details(operator, backends.get(name))


def _print_operator_list(operators: list[Operator], backends: dict[str, list[str]]) -> None:
    width = max((len(operator.name) for operator in operators), default=0)
    for family, members in groupby(operators, lambda operator: operator.declaration.__module__):
        print((sys.modules[family].__doc__ or "").partition("\n")[0])
        for operator in members:
            backend_list = f" [{', '.join(backends[operator.name])}]" if backends else ""
            print(f"  {operator.name:{width}}  {operator.summary}{backend_list}")


def _print_operator_details(operator: Operator, backends: list[str] | None) -> None:
    rows = [
        *(("input", spec.name, _describe_tensor(spec)) for spec in operator.inputs),
        *(("attribute", spec.name, spec.expected) for spec in operator.attributes),
        *(("output", spec.name, _describe_tensor(spec)) for spec in operator.outputs),
    ]
    width = max(len(name) for _, name, _ in rows)
    print(operator.signature_text, operator.doc, sep="\n\n", end="\n\n")
    for kind, name, text in rows:
        print(f"  {kind:9}  {name:{width}}  {text}")
    if backends is not None:
        print(f"\nBackends: {', '.join(backends)}")
    example_arguments = operator.examples[0].arguments
    pairs = [f"{name}={_format_argument(value)}" for name, value in example_arguments.items()]
    print(f"\nExample:\n  pointserve call {operator.name}", *pairs)


def _describe_tensor(spec: TensorSpec) -> str:
    return f"{spec.role.value} {spec.shape}{', optional' * spec.optional}"


def _format_argument(value: object) -> str:
    return shlex.quote(str(np.asarray(value).tolist()).replace(" ", ""))
