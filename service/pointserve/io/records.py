"""The header and the records of a PCD or PLY file.

NumPy parses text records, because the formats' libraries round them to the declared float32.
"""

import codecs
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from pointserve.core.arrays import Array
from pointserve.io.table import XYZ, Column, is_exact_in
from pointserve.io.text_values import narrow_floats


def split_header(
    file: BinaryIO, last_keyword: str, comment_prefix: str | tuple[str, ...]
) -> tuple[list[str], bytes]:
    """Return the header's lines up to the one with `last_keyword`, and the remaining bytes."""
    lines = []
    for raw_line in file:
        line = raw_line.removeprefix(codecs.BOM_UTF8).decode(errors="replace").strip()
        if line and not line.startswith(comment_prefix):
            lines.append(line)
        if line.startswith(last_keyword):
            return lines, file.read()
    if not file.tell():
        raise ValueError("it is empty")
    raise ValueError(f"it has no {last_keyword} line: it is truncated, or in another format")


def is_padding(data: bytes) -> bool:
    """Return whether `data` can follow the records. PCL pads its files with zeros."""
    return not data.strip(b"\0\r\n")


def parse_binary_records(body: bytes, dtype: np.dtype[Any], point_count: int) -> Array:
    size = point_count * dtype.itemsize
    if len(body) < size or not is_padding(body[size:]):
        check_point_count(len(body) / max(dtype.itemsize, 1), point_count)
    return np.frombuffer(body, dtype, point_count)


def split_rows(body: bytes) -> list[bytes]:
    return [row for row in body.splitlines() if row.strip()]


def parse_text_records(rows: list[bytes], dtypes: Sequence[np.dtype[Any]]) -> list[Array]:
    """Return one float64 array per column. Integers that float64 rounds keep their dtype."""
    if not rows:
        return [np.empty(0) for _ in dtypes]
    try:
        columns = list(np.loadtxt(rows, np.float64, ndmin=2, comments=None).T)
        for index, (dtype, values) in enumerate(zip(dtypes, columns, strict=False)):
            if dtype.kind in "iu" and dtype.itemsize == 8 and np.abs(values).max() >= 2**53:
                columns[index] = np.loadtxt(rows, dtype, ndmin=1, usecols=index, comments=None)
    except ValueError as error:
        raise ValueError(f"among its points, {str(error).partition(';')[0]}") from None
    if len(columns) != len(dtypes):
        raise ValueError(f"its points have {len(columns)} values, and its header {len(dtypes)}")
    return columns


def apply_declared_dtypes(
    columns: Sequence[Column], dtypes: Sequence[np.dtype[Any]]
) -> list[Column]:
    """Convert each parsed column to its declared dtype, unless that changes a written value."""
    arrays = [column.values for column in columns]
    is_float32 = [dtype.kind == "f" and dtype.itemsize == 4 for dtype in dtypes]
    xyz = [i for i, column in enumerate(columns) if is_float32[i] and column.name.lower() in XYZ]
    coordinates = narrow_floats([arrays[i] for i in xyz], ignore_extra_digits=True)
    for index, dtype in enumerate(dtypes):
        if index in xyz:
            arrays[index] = coordinates[xyz.index(index)]
        elif is_float32[index]:
            [arrays[index]] = narrow_floats([arrays[index]])
        elif is_exact_in(arrays[index], dtype):
            arrays[index] = arrays[index].astype(dtype)
    return [Column(column.name, array) for column, array in zip(columns, arrays, strict=True)]


def check_point_count(actual: float, expected: int) -> None:
    if actual != expected:
        cause = ": it is truncated" if actual < expected else ""
        raise ValueError(f"it has {actual:,.10g} points, and its header says {expected:,}{cause}")
