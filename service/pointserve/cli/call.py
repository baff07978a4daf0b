"""`pointserve call`: run one operator on files."""

import textwrap
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from pointserve.cli.arguments import OperatorName, Pairs, read_arguments
from pointserve.cli.output import check_output, write_output
from pointserve.cli.precision import replace_attributes_with_row_numbers, restore_attributes
from pointserve.cli.service import ApiKey, Url, submit_request
from pointserve.cli.summary import print_run
from pointserve.core.errors import InputError, check_known
from pointserve.core.operator import Request
from pointserve.core.tensors import Role
from pointserve.operators import find_operator


def run_command(
    op: OperatorName,
    pairs: Pairs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .npz, or a .npy for one output. Default: print."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="OUTPUT", help="Keep this output. May be repeated.")
    ] = None,
    backend: Annotated[
        str, typer.Option(help="auto, numpy, numba, cuda, ascend or a plug-in.")
    ] = "auto",
    soc: Annotated[
        str | None, typer.Option(help="Also show the tiling and limits of this Ascend chip.")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """For example:

    pointserve call radius x=scan.bin y=queries.npy r=0.8 -o edges.npz
    """
    operator = find_operator(op)
    for name in only or ():
        check_known(f"output of {op}", name, operator.output_names)
    arguments = read_arguments(operator, pairs or ())
    if output:
        output_names = only or [spec.name for spec in operator.outputs if not spec.optional]
        check_output(output, output_names, [path for path, _ in arguments.files.values()])
    inputs = dict(arguments.inputs)
    if widened := arguments.widened_input:
        inputs[widened] = replace_attributes_with_row_numbers(inputs[widened])
    request = Request(operator, inputs, arguments.attrs, backend, only or None, soc)
    result = submit_request(request, url, api_key)
    outputs = dict(result.outputs)
    if missing := [name for name in only or () if name not in outputs]:
        raise InputError(f"this call returns no {missing[0]}; see `pointserve ops {op}`")
    for spec in operator.outputs:
        if widened and spec.role is Role.COORDS and spec.name in outputs:
            outputs[spec.name] = restore_attributes(outputs[spec.name], arguments.inputs[widened])
    if output:
        write_output(output, outputs)

    print(f"{op} -> {output}" if output else op)
    arguments.print_files()
    for name, array in outputs.items():
        print(f"  output   {name} {array.dtype} {list(array.shape)}")
        if not output:
            values = np.array2string(array, threshold=200, edgeitems=3 if array.ndim < 3 else 1)
            print(textwrap.indent(values, " " * 11))
    print_run(result, is_warm=url is not None)
