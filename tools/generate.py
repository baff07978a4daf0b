"""Writes the files generated from the source. Run it with `make generate`."""

import json
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pointserve.core.operator import Operator
from pointserve.core.tensors import TensorSpec
from pointserve.operators import FAMILIES, OPERATORS
from pointserve.server.openapi import build_openapi
from tools.compat_page import build_compat_page

ROOT = Path(__file__).parents[1]
NOTICE = "Generated from the operators' declarations by `make generate`. Do not edit."


def generate_files() -> dict[Path, str]:
    # The drop-in modules import torch, which is optional.
    compat_page = {ROOT / "docs/compat.md": build_compat_page()} if find_spec("torch") else {}
    return compat_page | {
        ROOT / "openapi/openapi.json": json.dumps(build_openapi(), indent=1) + "\n",
        ROOT / "service/pointserve/ops.pyi": _format_stub(_build_ops_stub()),
        ROOT / "service/pointserve/interface/methods.pyi": _format_stub(_build_methods_stub()),
        ROOT / "service/pointserve/torch/functional.pyi": _format_stub(_build_torch_stub()),
        ROOT / "docs/operators.md": _run_ruff(_build_reference_page(), "page.md", "format"),
    }


def _format_stub(stub: str) -> str:
    return _run_ruff(
        _run_ruff(stub, "stub.pyi", "check", "--select=I", "--fix-only"), "stub.pyi", "format"
    )


def _run_ruff(text: str, name: str, *command: str) -> str:
    ruff = [sys.executable, "-m", "ruff", *command, "--quiet", f"--stdin-filename={name}"]
    return subprocess.check_output(ruff, input=text, text=True, cwd=ROOT)


def _format_type(annotation: Any) -> str:
    """Format an attribute's type for callers: without constraints, and Sequence for a tuple."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _format_type(args[0])
    if origin in (Union, UnionType):
        return " | ".join(map(_format_type, args))
    if origin is Literal:
        return f"Literal[{', '.join(map(json.dumps, args))}]"
    if origin is tuple:
        return f"Sequence[{_format_type(args[0])}]"
    return "None" if annotation is NoneType else annotation.__name__


def _build_function_stub(operator: Operator, result_type: str | None = None) -> str:
    inputs = [f"{s.name}: ArrayLike" + " | None = None" * s.optional for s in operator.inputs]
    attrs = [
        f"{a.name}: {_format_type(a.annotation)}" + ("" if a.required else f" = {a.default!r}")
        for a in operator.attributes
    ]
    parameters = ", ".join([*inputs, *["*"] * bool(attrs), *attrs, "**options: Unpack[_Options]"])
    result_type = result_type or operator.result.__name__
    doc = textwrap.indent(f'"""{operator.doc}\n"""', "    ")
    return f"def {operator.name}({parameters}) -> {result_type}:\n{doc}\n"


def _build_ops_stub() -> str:
    results = {f"from {o.result.__module__} import {o.result.__name__}" for o in OPERATORS.values()}
    header = f"""\
        # {NOTICE}
        from collections.abc import Sequence
        from typing import Literal, TypedDict, Unpack
        from numpy.typing import ArrayLike
        from pointserve.core.operator import Request
        from pointserve.core.pipeline import PipelineReply
        from pointserve.core.pipeline import PipelineRequest
        from pointserve.core.results import Result
        from pointserve.engine import Engine
    """
    definitions = """\
        engine: Engine
        class _Options(TypedDict, total=False):
            backend: str
            outputs: Sequence[str] | None
            soc: str | None
        def submit(request: Request) -> Result: ...
        def submit_pipeline(request: PipelineRequest) -> PipelineReply: ...
    """
    functions = map(_build_function_stub, OPERATORS.values())
    return "\n".join(
        [textwrap.dedent(header), *sorted(results), textwrap.dedent(definitions), *functions]
    )


def _build_torch_stub() -> str:
    header = f"""\
        # {NOTICE}
        from collections.abc import Sequence
        from typing import Literal, Unpack
        from numpy.typing import ArrayLike
        from torch import Tensor
        from pointserve.core.results import BackendChoice, Tiling, Timing
        from pointserve.ops import _Options
        class _TensorResult:
            backend: BackendChoice
            tiling: Tiling
            timing: Timing
            outputs: dict[str, Tensor]
            def __getattr__(self, output: str) -> Tensor: ...
    """
    operators = [operator for operator in OPERATORS.values() if not operator.glue]
    functions = [_build_function_stub(operator, "_TensorResult") for operator in operators]
    return "\n".join([textwrap.dedent(header), *functions])


def _build_methods_stub() -> str:
    header = f"""\
        # {NOTICE}
        from collections.abc import Callable, Coroutine
        from typing import Any
        from pointserve import ops
        def _as_async[**P, R](function: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]: ...
    """
    lines = [textwrap.dedent(header), "class Methods:"]
    lines += [f"    {name} = staticmethod(ops.{name})" for name in OPERATORS]
    lines += ["class AsyncMethods:"]
    lines += [f"    {name} = staticmethod(_as_async(ops.{name}))" for name in OPERATORS]
    return "\n".join(lines)


def _format_tensor_row(kind: str, spec: TensorSpec) -> str:
    shape = str(spec.shape).replace("|", " or ")
    return f"| {kind}{', optional' * spec.optional} | `{spec.name}` | {spec.role.value} {shape} |"


def _build_operator_section(operator: Operator) -> list[str]:
    example = operator.examples[0]
    arguments = "".join(f"    {name}={value!r},\n" for name, value in example.arguments.items())
    outputs = "".join(f"# {name}: {value}\n" for name, value in example.outputs.items())
    rows = [
        *(_format_tensor_row("input", spec) for spec in operator.inputs),
        *(f"| attribute | `{spec.name}` | {spec.expected} |" for spec in operator.attributes),
        *(_format_tensor_row("output", spec) for spec in operator.outputs),
    ]
    return [
        f"### {operator.name}",
        f"`{operator.signature_text}`",
        operator.doc,
        "\n".join(["| | name | type |", "|---|---|---|", *rows]),
        f"```python\nops.{operator.name}(\n{arguments})\n{outputs}```",
    ]


def _build_reference_page() -> str:
    index, sections = ["| family | operators |", "|---|---|"], []
    for family in FAMILIES:
        operators = [o for o in OPERATORS.values() if o.declaration.__module__ == family.__name__]
        title, _, introduction = (family.__doc__ or "").strip().partition("\n\n")
        index.append(f"| {title} | {', '.join(f'[{o.name}](#{o.name})' for o in operators)} |")
        sections += filter(None, [f"## {title}", introduction])
        sections += [block for operator in operators for block in _build_operator_section(operator)]
    preamble = (
        "Types, ties, NaN and boxes follow the [rules for all operators](rules.md).\n"
        "The examples need `from pointserve import ops`."
    )
    return (
        "\n\n".join([f"<!-- {NOTICE} -->\n# Operators", preamble, "\n".join(index), *sections])
        + "\n"
    )


if __name__ == "__main__":
    for path, text in generate_files().items():
        path.write_text(text)
