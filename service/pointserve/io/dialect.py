"""Detect the delimiter, the decimal mark and the header of a text file from its first lines."""

import csv
import re
from itertools import islice
from statistics import mode
from typing import NamedTuple

from pointserve.core.errors import quote_value
from pointserve.io.table import XYZ

NUMBER_PATTERN = r"[-+]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?|nan|inf|infinity)"
# A spreadsheet's error value, such as #N/A or #DIV/0!, is a cell.
COMMENT_PATTERN = r"(?:#(?!N/A|[A-Z/0]+[!?])|//)"
MISSING_VALUES = ("", "na", "n/a", "#n/a", "null", "none")

# In order of precedence. A space stands for any run of spaces and tabs.
_DELIMITERS = ";\t|, "
_SAMPLE_LINE_COUNT = 200
_MAX_LINE_LENGTH = 100_000
_NUMBER = re.compile(NUMBER_PATTERN, re.IGNORECASE | re.ASCII)
_COMMENT_PREFIX = re.compile(rf"^\s*{COMMENT_PATTERN}+")
_UNIT_SUFFIX = re.compile(r" ?[(\[]\w{1,12}[)\]]$")
_GROUPED_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,2}(,\d{3})?)")


class Dialect(NamedTuple):
    """`first_row_line` is a 0-based line index. `names` is empty if there is no header."""

    delimiter: str
    decimal_mark: str
    first_row_line: int
    column_count: int
    names: list[str]
    numeric_columns: list[int]
    warnings: list[str]


def detect_dialect(text: str) -> Dialect:
    lines = _sample_lines(text)
    uncommented = {index: line for index, line in lines.items() if not _COMMENT_PREFIX.match(line)}
    delimiter = _detect_delimiter(list(uncommented.values()))
    rows = _find_data_rows({i: _split_line(line, delimiter) for i, line in uncommented.items()})
    column_count, warnings = mode(map(len, rows.values())), []
    header_lines = [line for index, line in lines.items() if index < min(rows)]
    # A trailing delimiter adds an empty column, which the header need not have.
    padding = [""] * all(row[-1] == "" for row in rows.values())
    names = _find_header(header_lines, delimiter, column_count, padding)
    first_column = 0
    if not names and _has_numbered_header(list(rows.values())):
        warnings.append(f"line {min(rows) + 1} numbers the columns, so it was read as a header")
        first_column = 0 if rows.pop(min(rows))[0] else 1
    columns = list(zip(*(row for row in rows.values() if len(row) == column_count), strict=True))
    numeric_columns = [
        index
        for index in range(first_column, len(columns))
        if _is_numeric_column(columns[index], names[index] if names else None)
    ]
    cells = [cell for index in numeric_columns for cell in columns[index]]
    decimal_mark = _detect_decimal_mark(cells, delimiter)
    return Dialect(
        delimiter, decimal_mark, min(rows), column_count, names, numeric_columns, warnings
    )


def _sample_lines(text: str) -> dict[int, str]:
    """Return the first non-blank lines by line index."""
    all_lines = enumerate(match[0].rstrip("\n") for match in re.finditer(".*\n|.+", text))
    lines = dict(islice(((i, line) for i, line in all_lines if line.strip()), _SAMPLE_LINE_COUNT))
    if not lines:
        raise ValueError("it is empty")
    if max(map(len, lines.values())) > _MAX_LINE_LENGTH:
        raise ValueError(f"it has a line of over {_MAX_LINE_LENGTH:,} characters")
    return lines


def _split_line(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = " ".join(line.split())
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]


def _count_numbers(cells: list[str] | tuple[str, ...]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _detect_delimiter(lines: list[str]) -> str:
    # Between semicolons, commas and spaces can be thousands separators, which must not split cells.
    if 2 * sum(line.count(";") >= 2 for line in lines) > len(lines):
        return ";"
    return max(_DELIMITERS, key=lambda delimiter: _score_delimiter(lines, delimiter))


def _score_delimiter(lines: list[str], delimiter: str) -> tuple[int, int]:
    """Return the count of numeric cells and, to break ties, the negated count of text cells."""
    cells = [cell for line in lines for cell in _split_line(line, delimiter) if cell]
    # "1," is a number followed by its delimiter.
    number_count = _count_numbers([cell for cell in cells if not cell.endswith(",")])
    return number_count, number_count - len(cells)


def _find_data_rows(rows: dict[int, list[str]]) -> dict[int, list[str]]:
    """Return the non-empty rows that follow any title, point count and header."""
    numeric_rows = {index: row for index, row in rows.items() if _count_numbers(row)}
    if not numeric_rows:
        raise ValueError("it has no row of numbers separated by commas, semicolons, tabs or spaces")
    column_count = mode(map(len, reversed(numeric_rows.values())))
    # A malformed first row must cause an error, so it counts as data.
    start = next(
        index
        for index, row in numeric_rows.items()
        if len(row) == column_count
        or _count_numbers(row) == len(row) > 1
        or _count_numbers(row) > 2
    )
    return {index: row for index, row in rows.items() if index >= start and any(row)}


def _find_header(
    lines: list[str], delimiter: str, column_count: int, padding: list[str]
) -> list[str]:
    """Return the names in the line that has x, y and z, or else in the last line of this width."""
    fallback: list[str] = []
    for line in reversed(lines):
        uncommented = _COMMENT_PREFIX.sub("", line)
        for candidate in dict.fromkeys(delimiter + _DELIMITERS):
            names = [_UNIT_SUFFIX.sub("", name) for name in _split_line(uncommented, candidate)]
            if candidate == " ":  # "x [m]" is one name.
                names = [name for name in names if name]
            names += padding * (len(names) < column_count)
            has_xyz = {name.lower() for name in names} >= set(XYZ)
            if has_xyz and len(names) == column_count:
                return names
            if has_xyz and uncommented == line:
                raise ValueError(
                    f"its header {quote_value(line)} has {len(names)} names, and its rows have "
                    f"{column_count} values separated by {delimiter!r}"
                )
            is_full_row = len(names) == column_count and all(names[1:-1]) and any(names)
            if is_full_row and candidate == delimiter and uncommented == line:
                fallback = fallback or names
    return fallback


def _has_numbered_header(rows: list[list[str]]) -> bool:
    """Return whether the first row is pandas' default header, with or without its index column."""
    first_column = 0 if rows[0][0] else 1
    names = rows[0][first_column:]
    is_numbered = len(names) >= 3 and names == [str(index) for index in range(len(names))]
    xyz_cells = [cell for row in rows[1:] for cell in row[first_column : first_column + 3]]
    return is_numbered and bool(xyz_cells) and not any(c.lstrip("-").isdigit() for c in xyz_cells)


def _is_numeric_column(cells: tuple[str, ...], name: str | None) -> bool:
    """Return False for labels and for pandas' unnamed index. Any other column must parse."""
    if name is None:
        return not all(map(_is_label, cells))
    is_missing = all(cell.lower() in MISSING_VALUES for cell in cells)
    return bool(name) and (name.lower() in XYZ or is_missing or _count_numbers(cells) > 0)


def _is_label(cell: str) -> bool:
    return cell[:1].isalpha() and not _NUMBER.fullmatch(cell) and cell.lower() not in MISSING_VALUES


def _detect_decimal_mark(cells: list[str], delimiter: str) -> str:
    numbers = list(filter(_NUMBER.fullmatch, cells))
    with_comma = [number for number in numbers if "," in number]
    if len(with_comma) <= sum("." in number for number in numbers):
        return "."
    is_grouped = len(with_comma) < len(numbers) and all(map(_GROUPED_INTEGER.fullmatch, numbers))
    if is_grouped and delimiter != ";":
        raise ValueError(
            f"the comma in {with_comma[0]!r} can be a decimal mark or a thousands separator; "
            "save it with decimal points and no thousands separators"
        )
    return ","
