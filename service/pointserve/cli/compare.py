"""`pointserve compare`: read the results to check, and compare them with `pointserve.testing`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from pointserve.cli.arguments import OperatorName, Pairs, read_arguments, read_table
from pointserve.cli.service import ApiKey, Url, submit_request
from pointserve.cli.summary import print_limits
from pointserve.cli.terminal import show_progress
from pointserve.core.arrays import Array, as_array
from pointserve.core.errors import BackendError, InputError, describe_unknown
from pointserve.core.operator import Operator, Request
from pointserve.io import Source
from pointserve.io.source import report_read_errors
from pointserve.operators import find_operator
from pointserve.testing.case import Case, Tolerance
from pointserve.testing.comparison import compare_outputs
from pointserve.testing.report import format_findings, get_verdict


def run_command(
    op: OperatorName,
    against: Annotated[
        list[str],
        typer.Option(
            metavar="RESULTS",
            help="A .npz with arrays named as the outputs, or OUTPUT=FILE (may be repeated), "
            "or a backend's name.",
        ),
    ],
    pairs: Pairs = None,
    allow_borderline: Annotated[
        bool,
        typer.Option(
            "--allow-borderline", help="Accept differences on rounding boundaries or ties."
        ),
    ] = False,
    rtol: Annotated[
        float | None,
        typer.Option(
            help="Relative to the sum of the absolute values of an element's terms. "
            "Default: 1e-3, 1e-5 and 1e-12 for float16, float32 and float64."
        ),
    ] = None,
    atol: Annotated[float, typer.Option(help="Added to that tolerance.")] = 0.0,
    rows: Annotated[int, typer.Option(min=0, help="How many differing rows to show.")] = 5,
    backend: Annotated[
        str | None,
        typer.Option(help="The reference. Default: numba, or numpy when numba is being checked."),
    ] = None,
    soc: Annotated[str, typer.Option(help="The Ascend chip whose limits to show.")] = "910B3",
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Exits with 0 on agreement, 1 on disagreement and 2 on a usage error. For example:

    pointserve compare radius x=scan.bin y=scan.bin r=0.8 --against actual.npz
    """
    tolerance, operator = Tolerance(rtol, atol), find_operator(op)
    arguments = read_arguments(operator, pairs or ())
    if widened := arguments.widened_input:  # Cells are computed in the dtype of x, y and z.
        arguments.inputs[widened] = arguments.inputs[widened].astype(np.float32)
    tested_backend = against[0] if len(against) == 1 and _is_backend_name(against[0]) else None
    backend = backend or ("numpy" if tested_backend in ("numba", "auto") else "numba")
    if tested_backend == backend:
        raise InputError(f"{backend} would be checked against itself; name another --backend")
    request = Request(operator, arguments.inputs, arguments.attrs, backend)
    submit = partial(submit_request, url=url, api_key=api_key)

    actual = {} if tested_backend else _read_results(operator, against)
    expected = submit(replace(request, soc=soc))
    assert expected.tiling.ascend
    if tested_backend:
        try:
            actual = submit(replace(request, backend=tested_backend)).outputs
        except BackendError:  # The limits can explain why it declined.
            print_limits(expected.tiling.ascend)
            raise
    case = Case(request, submit, expected.outputs, actual, tolerance, rows)
    with show_progress("Comparing"):
        findings = compare_outputs(case)

    print(f"{op}: {', '.join(against)} against the reference on {request.backend}")
    arguments.print_files()
    print(f"\n{format_findings(case, findings)}\n")
    print_limits(expected.tiling.ascend)
    verdict = get_verdict(findings, allow_borderline, "--allow-borderline")
    print(f"\n{verdict.text}")
    raise typer.Exit(0 if verdict.agrees else 1)


def _is_backend_name(text: str) -> bool:
    return bool(re.fullmatch(r"[\w-]+", text)) and not Path(text).is_file()


def _read_results(operator: Operator, texts: list[str]) -> dict[str, Array]:
    results: dict[str, Array] = {}
    for text in texts:
        for name, source in _find_output_sources(operator, text):
            if name in results:
                raise InputError(f"--against gives {name} twice")
            table = read_table(source, name)
            with report_read_errors(source.path):
                results[name] = as_array(name, table.to_array())
    if not results:
        raise InputError(f"{texts[0]} contains none of {', '.join(operator.output_names)}")
    return results


def _find_output_sources(operator: Operator, text: str) -> Iterator[tuple[str, Source]]:
    """Yield the outputs in one `--against` value. An array with no output name is the first."""
    outputs = operator.output_names
    name, _, rest = text.partition("=")
    if name in outputs and rest:
        yield name, Source.parse(rest)
        return
    if rest and name.isidentifier() and not Path(text.partition(":")[0]).exists():
        raise InputError(describe_unknown(f"output of {operator.name}", name, outputs))
    source = Source.parse(text)
    if source.suffix != ".npz":
        yield source.path.stem if source.path.stem in outputs else outputs[0], source
    elif len(names := source.selectors[:1] or source.list_arrays()) == 1:
        yield names[0] if names[0] in outputs else outputs[0], source
    else:
        # A misspelled output is an error, but the file can also contain the call's arguments.
        for name in names:
            if name in outputs:
                yield name, source
            elif name not in (*operator.input_names, *operator.attribute_names):
                unknown = describe_unknown(f"output of {operator.name}", name, outputs)
                raise InputError(f"{text}: {unknown} (--against OUTPUT={text}:{name} assigns it)")
