"""Delimited text files (CSV, XYZ, TXT), through pyarrow."""

import re
from io import TextIOWrapper
from itertools import islice
from typing import Any, BinaryIO

from pointserve.core.arrays import Array
from pointserve.core.errors import quote_value
from pointserve.io.dialect import (
    COMMENT_PATTERN,
    MISSING_VALUES,
    NUMBER_PATTERN,
    Dialect,
    detect_dialect,
)
from pointserve.io.optional import import_optional
from pointserve.io.table import XYZ, Column, Table
from pointserve.io.text_values import narrow_floats


def read_delimited(file: BinaryIO, file_name: str) -> Table:
    """Read the numeric columns. An empty cell becomes NaN, and a single column a vector."""
    with TextIOWrapper(file, "utf-8-sig", errors="replace") as text_file:
        text = text_file.read()
    if "\0" in text:
        raise ValueError(
            "it is binary or UTF-16; save it as UTF-8 text, or state its binary layout, as in "
            f"{file_name}:COUNT"
        )
    dialect = detect_dialect(text)
    body = _normalize_body(text, dialect)
    cells = _split_cells(body, dialect)
    parsed = {i: _parse_numbers(cells[i], i, body, dialect) for i in dialect.numeric_columns}
    arrays = {i: array for i, array in parsed.items() if array is not None}
    if not arrays:
        raise ValueError("it has no column of numbers")
    warnings = [f"{file_name}: {warning}" for warning in dialect.warnings]
    # x, y and z must share a dtype. Every other column has its own.
    xyz = [i for i in arrays if dialect.names[i].lower() in XYZ] if dialect.names else [*arrays][:3]
    for group in xyz, *([i] for i in arrays if i not in xyz):
        if any(arrays[i].dtype.kind == "f" for i in group):
            narrowed = narrow_floats([arrays[i].astype(float, copy=False) for i in group])
            arrays.update(zip(group, narrowed, strict=True))
    if len(arrays) == 1:
        return Table(next(iter(arrays.values())), tuple(warnings))
    if dialect.names:
        return Table.from_columns(
            [Column(dialect.names[i], a) for i, a in arrays.items()], warnings
        )
    return Table.from_unnamed_columns(list(arrays.values()), warnings)


def _normalize_body(text: str, dialect: Dialect) -> str:
    """Return `text` with every line but the data rows emptied, which preserves line numbers."""
    body = "\n" * (dialect.first_row_line + 1) + text.split("\n", dialect.first_row_line)[-1] + "\n"
    body = re.sub(rf"\n[ \t]*{COMMENT_PATTERN}.*|\n[ \t,;|\"]+(?=\n)", "\n", body)
    if dialect.delimiter == " ":
        body = (
            re.sub(r"  +", " ", body.replace("\t", " ")).replace("\n ", "\n").replace(" \n", "\n")
        )
    return body[1:]


def _split_cells(body: str, dialect: Dialect) -> list[Any]:
    """Return one pyarrow string array per column."""
    pyarrow, csv = import_optional("pyarrow"), import_optional("pyarrow.csv")
    names, invalid_rows = [str(index) for index in range(dialect.column_count)], []

    def record_invalid_row(row: Any) -> str:
        invalid_rows.append(row)
        return "error"

    try:
        return csv.read_csv(
            pyarrow.BufferReader(body.encode()),
            csv.ReadOptions(column_names=names, use_threads=False),
            csv.ParseOptions(delimiter=dialect.delimiter, invalid_row_handler=record_invalid_row),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string())),
        ).columns
    except pyarrow.ArrowInvalid:
        if not invalid_rows:
            raise
    row = invalid_rows[0]
    raise ValueError(
        f"line {_find_line_number(body, row.number - 1)} has {row.actual_columns} values; "
        f"expected {row.expected_columns}, separated by {dialect.delimiter!r}: "
        f"{quote_value(row.text)}"
    )


def _parse_numbers(cells: Any, column_index: int, body: str, dialect: Dialect) -> Array | None:
    """Return the cells as int64 or float64, or None for the empty column after a delimiter."""
    pyarrow, compute = import_optional("pyarrow"), import_optional("pyarrow.compute")
    cells = compute.utf8_trim_whitespace(cells)
    is_last = column_index == dialect.column_count - 1
    if is_last and compute.all(compute.equal(cells, "")).as_py():
        return None
    is_missing = compute.is_in(compute.utf8_lower(cells), pyarrow.array(MISSING_VALUES))
    pattern = NUMBER_PATTERN.replace("[.,]", f"[{dialect.decimal_mark}]")
    is_number = compute.match_substring_regex(cells, f"^({pattern})$", ignore_case=True)
    if (row := compute.index(compute.or_(is_number, is_missing), False).as_py()) >= 0:
        raise ValueError(
            f"line {_find_line_number(body, row)}, column {column_index + 1} is "
            f"{quote_value(cells[row].as_py())}; expected a number with {dialect.decimal_mark!r} "
            "as its decimal mark, and no unit or thousands separator"
        )
    numbers = compute.replace_substring(compute.utf8_ltrim(cells, "+"), ",", ".")
    numbers = compute.if_else(is_missing, "nan", numbers)
    try:
        return numbers.cast(pyarrow.int64()).to_numpy()
    except pyarrow.ArrowInvalid:
        return numbers.cast(pyarrow.float64()).to_numpy()


def _find_line_number(body: str, row_index: int) -> int:
    row = next(islice(re.finditer(".+", body), row_index, None))
    return body.count("\n", 0, row.start()) + 1
