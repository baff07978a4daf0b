"""PCL's PCD files, through pypcd4."""

import struct
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np

from pointserve.core.arrays import Array
from pointserve.io.optional import import_optional
from pointserve.io.records import (
    apply_declared_dtypes,
    check_point_count,
    parse_binary_records,
    parse_text_records,
    split_header,
    split_rows,
)
from pointserve.io.table import XYZ, Column, Table

_PADDING_FIELD = "_"
_FIELD_KEYWORDS = ("FIELDS", "SIZE", "TYPE", "COUNT")
# PCL's largest descriptor has 1,980 values.
_MAX_COLUMN_COUNT = 10_000


def read_pcd(file: BinaryIO, file_name: str, keep_holes: bool) -> Table:
    """Read a scan. Unless `keep_holes`, an organized cloud's NaN points are removed."""
    pypcd4 = import_optional("pypcd4")
    lines, body = split_header(file, "DATA", comment_prefix="#")
    header, names = _parse_header(pypcd4, lines)
    dtype = header.build_dtype()
    if header.data == "ascii":
        rows, dtypes = split_rows(body), [dtype[name] for name in dtype.names]
        check_point_count(len(rows), header.points)
        columns = apply_declared_dtypes(
            list(map(Column, names, parse_text_records(rows, dtypes))), dtypes
        )
    else:
        if header.data == "binary":
            records = parse_binary_records(body, dtype, header.points)
        else:
            records = _decompress_records(pypcd4, header, body)
        columns = list(map(Column, names, (records[name] for name in dtype.names)))
    columns = [column for column in columns if column.name != _PADDING_FIELD]
    table = Table.from_columns(columns)
    if header.height <= 1 or keep_holes or not table.is_scan:
        return table
    is_hole = np.isnan(table.to_array(XYZ)).any(axis=1)
    if not is_hole.any():
        return table
    warning = f"{file_name}: removed {is_hole.sum():,} NaN holes; {file_name}:holes keeps them"
    return Table.from_columns([Column(n, values[~is_hole]) for n, values in columns], [warning])


def _parse_header(pypcd4: Any, lines: list[str]) -> tuple[Any, list[str]]:
    """Return pypcd4's metadata, and the field name of each column."""
    entries = {words[0].upper(): words[1:] for words in map(str.split, lines)}
    entries.pop("VERSION", None)  # The versions differ only in which lines they have.
    entries.setdefault("COUNT", ["1"] * len(entries.get("FIELDS", ())))
    if missing := [keyword for keyword in _FIELD_KEYWORDS if not entries.get(keyword)]:
        raise ValueError(f"its header has no {missing[0]}")
    if len({len(entries[keyword]) for keyword in _FIELD_KEYWORDS}) > 1:
        raise ValueError("its header's FIELDS, SIZE, TYPE and COUNT differ in length")
    # pypcd4 rejects a COUNT of 0, and field names that repeat or contain punctuation.
    kept = [index for index, count in enumerate(entries["COUNT"]) if count != "0"]
    entries |= {keyword: [entries[keyword][i] for i in kept] for keyword in _FIELD_KEYWORDS}
    names, entries["FIELDS"] = entries["FIELDS"], [f"field{index}" for index in kept]
    try:
        header = pypcd4.MetaData.parse_header([" ".join([k, *v]) for k, v in entries.items()])
        fields = list(zip(names, header.size, header.type, header.count, strict=True))
        if sum(header.count) <= _MAX_COLUMN_COUNT:
            header.build_dtype()
            return header, [name for name, *_, count in fields for _ in range(count)]
    except (ValueError, LookupError) as error:
        location = f" at {error.errors()[0]['loc'][0].upper()}" if hasattr(error, "errors") else ""
        raise ValueError(f"its header is incomplete or invalid{location}") from None
    raise ValueError(f"its header's COUNT adds up to more than {_MAX_COLUMN_COUNT:,} columns")


def _decompress_records(pypcd4: Any, header: Any, body: bytes) -> Array:
    uncompressed_size = int.from_bytes(body[4:8], "little")
    check_point_count(uncompressed_size // header.build_dtype().itemsize, header.points)
    try:
        file = BytesIO(header.compose_header().encode() + body)
        records = pypcd4.PointCloud.from_fileobj(file).pc_data
    except (ValueError, TypeError, RuntimeError, struct.error):
        raise ValueError("its compressed points are truncated or corrupt") from None
    # PCL interleaves the values of a field with COUNT > 1, and pypcd4 reads them as planes.
    names = iter(records.dtype.names)
    for count in header.count:
        field_names = [next(names) for _ in range(count)]
        values = np.concatenate([records[name] for name in field_names]).reshape(-1, count)
        for name, column in zip(field_names, values.T, strict=True):
            records[name] = column
    return records
