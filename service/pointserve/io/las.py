"""LAS and LAZ files, through laspy."""

import struct
from typing import Any, BinaryIO

import numpy as np

from pointserve.io.optional import import_optional
from pointserve.io.records import check_point_count
from pointserve.io.table import XYZ, Column, Table

# Reading in chunks keeps a corrupt point count from determining the allocation.
_CHUNK_BYTES = 2**24
_VLR_COUNT_OFFSET, _VLR_HEADER_BYTES = 100, 54


def read_las(file: BinaryIO) -> Table:
    """Read the scaled float64 coordinates, followed by the point format's other dimensions."""
    laspy = import_optional("laspy")
    file_size = _check_header(file)
    try:
        reader = laspy.LasReader(
            file, closefd=False, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False
        )
        header = reader.header
        if header.are_points_compressed:
            import_optional("lazrs")
            _check_chunk_table(file, header, file_size)
        else:
            stored_count = (file_size - header.offset_to_point_data) // header.point_format.size
            check_point_count(min(stored_count, header.point_count), header.point_count)
        chunks = reader.chunk_iterator(_CHUNK_BYTES // header.point_format.size)
        records = [np.empty(0, header.point_format.dtype()), *(chunk.array for chunk in chunks)]
        points = laspy.ScaleAwarePointRecord(
            np.concatenate(records), header.point_format, header.scales, header.offsets
        )
    except (laspy.LaspyException, struct.error, LookupError, RuntimeError) as error:
        raise ValueError(f"it is truncated, or not a valid LAS file ({error})") from None
    check_point_count(len(points), header.point_count)
    columns = []
    # X, Y and Z are the unscaled integers.
    for name in [*XYZ, *list(header.point_format.dimension_names)[3:]]:
        values = np.asarray(points[name])
        columns += [Column(name, column) for column in np.atleast_2d(values.T)]
    return Table.from_columns(columns)


def _check_header(file: BinaryIO) -> int:
    """Return the file's size. laspy loops over the VLR count without comparing it with that."""
    file_size = file.seek(0, 2)
    file.seek(_VLR_COUNT_OFFSET)
    vlr_count = int.from_bytes(file.read(4), "little")
    file.seek(0)
    if file.read(4) != b"LASF":
        raise ValueError("it does not start with LASF" if file_size else "it is empty")
    if vlr_count * _VLR_HEADER_BYTES > file_size:
        raise ValueError(f"it is truncated or corrupt: its header says {vlr_count:,} VLRs")
    file.seek(0)
    return file_size


def _check_chunk_table(file: BinaryIO, header: Any, file_size: int) -> None:
    """Refuse an impossible chunk count, for which lazrs would abort the process."""
    position = file.tell()
    file.seek(header.offset_to_point_data)
    [table_offset] = struct.unpack("<q", file.read(8))
    if table_offset <= header.offset_to_point_data:  # A streaming writer appends the offset.
        file.seek(-8, 2)
        [table_offset] = struct.unpack("<q", file.read(8))
    if table_offset > header.offset_to_point_data:
        file.seek(min(table_offset + 4, file_size))
        chunk_count = file.read(4)
        if len(chunk_count) < 4 or int.from_bytes(chunk_count, "little") > file_size:
            raise ValueError("it is truncated or corrupt: its chunk table is invalid")
    file.seek(position)
