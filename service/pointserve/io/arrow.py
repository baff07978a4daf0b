"""Feather and Parquet files, through pyarrow."""

from collections.abc import Callable
from typing import Any, BinaryIO

from pointserve.io.optional import import_optional
from pointserve.io.table import Column, Table


def read_feather(file: BinaryIO) -> Table:
    ipc = import_optional("pyarrow.ipc")
    options = ipc.IpcReadOptions(use_threads=False)
    return _read_table(
        file, "Feather", lambda data: ipc.open_file(data, options=options).read_all()
    )


def read_parquet(file: BinaryIO) -> Table:
    parquet = import_optional("pyarrow.parquet")
    return _read_table(
        file, "Parquet", lambda data: parquet.ParquetFile(data).read(use_threads=False)
    )


def _read_table(file: BinaryIO, format_name: str, parse: Callable[[Any], Any]) -> Table:
    """Return the numeric columns. A null becomes NaN."""
    pyarrow = import_optional("pyarrow")
    if not (data := file.read()):
        raise ValueError("it is empty")
    try:
        table = parse(pyarrow.BufferReader(data))
        table.validate(full=True)
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"it is truncated, or not a valid {format_name} file ({error})") from None
    types = pyarrow.types
    columns = [
        Column(field.name, values.to_numpy())
        for field, values in zip(table.schema, table.columns, strict=True)
        if types.is_integer(field.type) or types.is_floating(field.type)
        if not field.name.startswith("__index_level_")  # pandas' row index.
    ]
    return Table.from_columns(columns)
