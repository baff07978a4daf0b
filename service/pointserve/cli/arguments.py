"""The `name=value` arguments of `call` and `compare`."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from pointserve.cli.precision import has_wider_attributes
from pointserve.cli.terminal import print_note, show_progress
from pointserve.core.arrays import Array, as_array
from pointserve.core.errors import InputError, check_known, quote_value
from pointserve.core.operator import Operator
from pointserve.core.tensors import Role, TensorSpec
from pointserve.io import Source, Table
from pointserve.io.source import report_read_errors
from pointserve.io.table import XYZ

OperatorName = Annotated[str, typer.Argument(metavar="OP", help="See `pointserve ops`.")]
Pairs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="NAME=VALUE...",
        help="Tensors as files or lists (x=scan.bin, y=frame.npz:queries, ptr_x=[0,500]), "
        "and attributes (r=0.8, voxel_size=0.1,0.1,0.2).",
    ),
]

_KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None}


@dataclass
class Arguments:
    """`attrs` is validated and includes the defaults."""

    attrs: dict[str, Any]
    inputs: dict[str, Array] = field(default_factory=dict)
    # The path and the shape of the file that each input was read from.
    files: dict[str, tuple[Path, tuple[int, ...]]] = field(default_factory=dict)
    # The input that is float64 only because of a column other than x, y and z.
    widened_input: str | None = None

    def print_files(self) -> None:
        for name, (path, shape) in self.files.items():
            array = self.inputs[name]
            file_shape = f" {list(shape)}" * (shape != array.shape)
            print(f"  input    {name} {array.dtype} {list(array.shape)} from {path}{file_shape}")


def read_arguments(operator: Operator, pairs: Iterable[str]) -> Arguments:
    """Parse `pairs`. Names and attributes are validated before any file is read."""
    texts = _split_pairs(operator, pairs)
    specs = [spec for spec in operator.inputs if spec.name in texts]
    operator.check_input_names([spec.name for spec in specs])
    attrs = {n: _parse_literal(texts[n]) for n in operator.attribute_names if n in texts}
    arguments = Arguments(operator.bind_attributes(attrs))
    tables: dict[str, Table] = {}
    for spec in specs:
        text = texts[spec.name]
        value = _parse_literal(text)
        if isinstance(value, str):
            if text.startswith("[") and text.endswith("]"):
                raise InputError(
                    f"{spec.name} is {quote_value(text)}; expected a list of finite numbers"
                )
            source = Source.parse(text)
            if text not in tables or source.suffix == ".npz":
                tables[text] = read_table(source, spec.name)
            with report_read_errors(source.path):
                value = _select_input(operator, spec, tables[text], text)
                if _is_copied_to_output(operator, spec) and has_wider_attributes(
                    tables[text], value
                ):
                    arguments.widened_input = spec.name
            arguments.files[spec.name] = source.path, tables[text].shape
        arguments.inputs[spec.name] = as_array(spec.name, value)
    return arguments


def read_table(source: Source, tensor_name: str) -> Table:
    """Read a file with a progress display, and print the reader's warnings."""
    with show_progress(f"Reading {source.path.name}"):
        table = source.read_table(tensor_name)
    for warning in table.warnings:
        print_note(warning)
    return table


def _split_pairs(operator: Operator, pairs: Iterable[str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        if not name or not text:
            raise InputError(
                f"{quote_value(pair)} is not NAME=VALUE; expected {operator.signature_text}"
            )
        known = [*operator.input_names, *operator.attribute_names]
        check_known(f"argument of {operator.name}", name, known)
        if name in texts:
            raise InputError(f"{name} is given twice")
        texts[name] = text
    return texts


def _parse_literal(text: str) -> object:
    """Parse a Python or JSON number or list, with optional brackets. Otherwise return `text`."""
    if text.lower() in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def _get_coordinate_width(spec: TensorSpec) -> str | None:
    """Return the last dimension of a coordinate input's pattern, such as "3", "3+" or "D"."""
    return spec.shape.dims[-1] if spec.role is Role.COORDS and spec.shape.dims else None


def _is_copied_to_output(operator: Operator, spec: TensorSpec) -> bool:
    """Return whether the operator returns whole rows of this input, as `hard_voxelize` does."""
    return (
        _get_coordinate_width(spec) == "3+"
        and any(output.role is Role.COORDS for output in operator.outputs)
        and not any(other.role is Role.FEATURES for other in operator.inputs)
    )


def _select_input(operator: Operator, spec: TensorSpec, table: Table, text: str) -> Array:
    """Return the columns of `table` that this input takes."""
    width = _get_coordinate_width(spec)
    if table.is_scan and width in ("3", "3+", "D") and not _is_copied_to_output(operator, spec):
        return table.to_array(XYZ)
    array = table.to_array()
    if len(spec.shape.dims or ()) == 1 and array.shape[1:] == (1,):
        return array[:, 0]
    if array.ndim == 2 and array.shape[1] > 3:
        # A plain array does not name its columns, and the first can be a batch index.
        problem = f"{text} has {array.shape[1]} columns"
        hint = f"{text}:0,1,2 takes the first three"
        if width == "3":
            raise InputError(f"{problem}, and {spec.name} takes only x, y and z; {hint}")
        if width == "D" and "," not in text:
            print_note(f"{problem}, and all of them count as coordinates of {spec.name}; {hint}")
    return array
