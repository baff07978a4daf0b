"""Encode test files. PCD and PLY follow their specifications, without the readers' libraries."""

import io
import struct

import numpy as np

_PLY_TYPES = {"f4": "float", "f8": "double", "u1": "uchar", "u2": "ushort", "i4": "int"}


def build_records(**columns):
    dtype = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    table = np.empty(len(next(iter(columns.values()))), dtype)
    for name, column in columns.items():
        table[name] = column
    return table


def build_scan_records(points):
    return build_records(**dict(zip(("x", "y", "z", "intensity"), points.T, strict=False)))


def encode_npy(array):
    content = io.BytesIO()
    np.lib.format.write_array(content, array)
    return content.getvalue()


def _encode_text(table):
    rows = (" ".join(str(value) for field in row for value in np.ravel(field)) for row in table)
    return "".join(f"{row}\n" for row in rows).encode()


def _encode_lzf(data):
    """Encode `data` as literal runs only, which is valid LZF."""
    runs = (data[start : start + 32] for start in range(0, len(data), 32))
    return b"".join(bytes([len(run) - 1]) + run for run in runs)


def encode_pcd(table, data="binary", height=1):
    names = table.dtype.names
    types = [table.dtype[name] for name in names]
    header = [
        "# .PCD v0.7 - Point Cloud Data file format",
        "VERSION 0.7",
        "FIELDS " + " ".join("_" if name.startswith("pad") else name for name in names),
        "SIZE " + " ".join(str(kind.base.itemsize) for kind in types),
        "TYPE " + " ".join(kind.base.kind.upper() for kind in types),
        "COUNT " + " ".join(str(kind.itemsize // kind.base.itemsize) for kind in types),
        f"WIDTH {len(table) // height}",
        f"HEIGHT {height}",
        "VIEWPOINT 0 0 0 1 0 0 0",
        f"POINTS {len(table)}",
        f"DATA {data}\n",
    ]
    body = _encode_text(table) if data == "ascii" else table.tobytes()
    if data == "binary_compressed":
        packed = _encode_lzf(b"".join(table[name].tobytes() for name in names))
        body = struct.pack("<II", len(packed), table.nbytes) + packed
    return "\n".join(header).encode() + body


def encode_ply(table, encoding="binary_little_endian", before=None, after=None):
    """`before` and `after` are other elements: their header lines and their bytes."""
    (head, first), (tail, last) = before or ([], b""), after or ([], b"")
    header = [
        "ply",
        f"format {encoding} 1.0",
        "comment made for a test",
        *head,
        f"element vertex {len(table)}",
        *(f"property {_PLY_TYPES[table.dtype[n].str[1:]]} {n}" for n in table.dtype.names),
        *tail,
        "end_header\n",
    ]
    order = ">" if "big" in encoding else "<"
    body = (
        _encode_text(table)
        if encoding == "ascii"
        else table.astype(table.dtype.newbyteorder(order))
    )
    return "\n".join(header).encode() + first + bytes(body) + last
