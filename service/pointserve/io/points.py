"""Read a file as an array of points."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

from pointserve.core.arrays import Array, as_array
from pointserve.core.errors import InputError
from pointserve.io.source import Source, report_read_errors
from pointserve.io.table import Table


def read_points(
    path: str | os.PathLike[str], columns: int | str | Sequence[str | int] | None = None
) -> Array:
    """Read a scan as an [N, C] array: x, y and z, followed by the file's other fields.

    `path` accepts the command line's formats and selectors. `columns` is either the names or
    indices of the columns to return, or the file's column count, which a `.bin` file does not
    store. Raises InputError if the file cannot be read.
    """
    source = Source.parse(os.fsdecode(path))
    column_count, selection = None, None
    if isinstance(columns, Integral):
        column_count = int(columns)
        if column_count < 3:
            raise InputError(f"columns is {columns}; expected at least 3", field="columns")
        if source.can_be_raw:
            source = replace(source, selectors=[str(column_count), *source.selectors])
    elif columns is not None:
        selection = columns.split(",") if isinstance(columns, str) else list(map(str, columns))  # type: ignore[arg-type]
    table = source.read_table("points")
    with report_read_errors(source.path):
        points = as_array(str(source.path), table.to_array(selection))
    if selection is None:
        _check_shape(source, points.shape, column_count)
    for message in table.warnings:
        warnings.warn(message, stacklevel=2)
    return points if points.flags.writeable else points.copy()


def extract_points(source: Source, table: Table, *, xyz_only: bool) -> Array:
    """Return a scan as an array. With `xyz_only`, its other fields are not converted."""
    _check_shape(source, table.shape)
    with report_read_errors(source.path):
        table.check_coordinate_names()
        return as_array(str(source.path), table.to_array(["0", "1", "2"] if xyz_only else None))


def _check_shape(source: Source, shape: tuple[int, ...], column_count: int | None = None) -> None:
    if len(shape) != 2 or shape[1] < 3 or column_count not in (None, shape[1]):
        expected = f"[N, {column_count or '3 or more'}]"
        raise InputError(f"{source.path} has shape {list(shape)}; expected {expected}")
