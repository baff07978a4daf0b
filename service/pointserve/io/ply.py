"""The vertices of a PLY file, through plyfile."""

import re
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np

from pointserve.io.optional import import_optional
from pointserve.io.records import (
    apply_declared_dtypes,
    check_point_count,
    is_padding,
    parse_binary_records,
    parse_text_records,
    split_header,
    split_rows,
)
from pointserve.io.table import Column, Table


def read_ply(file: BinaryIO) -> Table:
    plyfile = import_optional("plyfile")
    lines, body = split_header(file, "end_header", comment_prefix=("comment", "obj_info"))
    header = "".join(f"{line}\n" for line in lines).encode("ascii", "backslashreplace")
    try:
        # With every count set to 0, plyfile parses only the layout.
        layout = plyfile.PlyData.read(BytesIO(_clear_element_counts(header)))
        if "vertex" not in layout:
            raise ValueError("it has no element named vertex")
        counts = [int(line.split()[2]) for line in lines if line.startswith("element")]
        if layout.text:
            return _read_text_vertices(plyfile, layout, counts, body)
        return _read_binary_vertices(plyfile, layout, counts, header, body)
    except plyfile.PlyParseError as error:
        raise ValueError(f"it is truncated, or not a valid PLY file ({error})") from None


def _clear_element_counts(header: bytes) -> bytes:
    return re.sub(rb"(?m)^(element\s+\S+\s+)\d+", rb"\g<1>0", header)


def _read_text_vertices(plyfile: Any, layout: Any, counts: list[int], body: bytes) -> Table:
    vertex = layout["vertex"]
    vertex_index, rows = layout.elements.index(vertex), split_rows(body)
    start, point_count = sum(counts[:vertex_index]), counts[vertex_index]
    if sum(counts) == point_count:
        check_point_count(len(rows), point_count)
    elif len(rows) != sum(counts):
        cause = ": it is truncated" if len(rows) < sum(counts) else ""
        raise ValueError(f"it has {len(rows):,} rows, and its header says {sum(counts):,}{cause}")
    rows = rows[start : start + point_count]
    is_list = [isinstance(p, plyfile.PlyListProperty) for p in vertex.properties]
    if any(is_list):
        rows = [_remove_lists(row, is_list) for row in rows]
    scalars = [p for p, skip in zip(vertex.properties, is_list, strict=True) if not skip]
    dtypes = [np.dtype(scalar.dtype()) for scalar in scalars]
    columns = list(map(Column, (p.name for p in scalars), parse_text_records(rows, dtypes)))
    return Table.from_columns(apply_declared_dtypes(columns, dtypes))


def _remove_lists(row: bytes, is_list: list[bool]) -> bytes:
    """Return a text row without its list properties, each of which starts with its length."""
    tokens, position = row.split(), 0
    for is_list_property in is_list:
        if not is_list_property:
            position += 1
        elif position < len(tokens) and 0 <= int(tokens[position]) < len(tokens) - position:
            del tokens[position : position + 1 + int(tokens[position])]
        else:
            raise ValueError(
                f"its vertex {row[:80].decode(errors='replace')!r} has an invalid list"
            )
    return b" ".join(tokens)


def _read_binary_vertices(
    plyfile: Any, layout: Any, counts: list[int], header: bytes, body: bytes
) -> Table:
    """Read the vertices if the header accounts for every byte, which verifies its dtypes."""
    vertex = layout["vertex"]
    vertex_index, dtype = layout.elements.index(vertex), vertex.dtype(layout.byte_order)
    point_count = counts[vertex_index]
    if not dtype.hasobject:
        if sum(counts) == point_count:
            return Table.from_records(parse_binary_records(body, dtype, point_count))
        # A triangle mesh's size is known without plyfile's slow loop over its faces.
        sizes = [
            count * _get_triangle_row_size(plyfile, element)
            for count, element in zip(counts, layout.elements, strict=True)
        ]
        if vertex_index == 0 and sum(sizes) == len(body):
            return Table.from_records(np.frombuffer(body, dtype, point_count))
    if sum(counts) > len(body):
        raise ValueError(f"it is truncated: its header says {sum(counts):,} rows")
    file = BytesIO(header + body)
    records = plyfile.PlyData.read(file)["vertex"].data
    if not is_padding(remainder := file.read()):
        raise ValueError(
            f"{len(remainder):,} bytes follow its last element, so its header has a wrong "
            "count or type, such as float for double"
        )
    return Table.from_records(records)


def _get_triangle_row_size(plyfile: Any, element: Any) -> int:
    """Return the bytes per row of `element` if each of its lists has three values."""
    size = 0
    for ply_property in element.properties:
        if isinstance(ply_property, plyfile.PlyListProperty):
            length_dtype, value_dtype = map(np.dtype, ply_property.list_dtype())
            size += length_dtype.itemsize + 3 * value_dtype.itemsize
        else:
            size += np.dtype(ply_property.dtype()).itemsize
    return size
