"""Headerless binary files, such as KITTI's and nuScenes'.

Any layout yields numbers, so a dtype or a column count that no selector states is checked against
the values.
"""

import math
import re
from typing import Any, BinaryIO

import numpy as np

from pointserve.io.raw_layout import SAMPLE_BYTES, Layout, infer_layout
from pointserve.io.table import Table

_DEFAULT_COLUMN_COUNTS = {".pcd.bin": 5, ".bin": 4}
_ROW_SHAPE = re.compile(r"[1-9][0-9]*(x[1-9][0-9]*)*")
_DTYPE = re.compile(r"float(16|32|64)|u?int(8|16|32|64)|[<>](f[248]|[iu][1248])")
_SIGNATURE = re.compile(
    rb"\x93NUMPY|ply\s|# \.PCD|VERSION\s|LASF|PAR1|ARROW1|PK\x03\x04|\x1f\x8b\x08[\0\x08]"
)
_CONTROL_CHARACTER = re.compile(rb"[\0-\x08\x0e-\x19]")
_NUMBER_IN_TEXT = re.compile(rb'\d"?[ \t,;|]+"?-?\d|\d\r?\n')
_FLOAT32 = np.dtype(np.float32)


def has_layout_selector(selectors: list[str]) -> bool:
    return any(_ROW_SHAPE.fullmatch(s) or _DTYPE.fullmatch(s) for s in selectors)


def is_text(file: BinaryIO) -> bool:
    """Return whether the file starts with lines of text that contain numbers."""
    start = file.read(4096)
    file.seek(0)
    return not _CONTROL_CHARACTER.search(start) and bool(_NUMBER_IN_TEXT.search(start))


def read_raw(file: BinaryIO, file_name: str, selectors: list[str]) -> tuple[Table, list[str]]:
    """Return the content and the unused selectors.

    Selectors can state a row's shape (`6`, `14x14x4`) and the dtype (`float64`, `>f4`).
    """
    remaining = list(selectors)
    shape_text, dtype_text = _pop_selector(remaining, _ROW_SHAPE), _pop_selector(remaining, _DTYPE)
    if not dtype_text and is_text(file):
        raise ValueError(
            "it starts with text or a header, not binary values; give it its format's extension, "
            "such as .txt or .pcd"
        )
    data = file.read()
    if not dtype_text and _SIGNATURE.match(data):
        raise ValueError("it starts with the header of another format; give it that extension")
    dtype = np.dtype(dtype_text or _FLOAT32)
    row_shape = [int(size) for size in shape_text.split("x")] if shape_text else []
    warnings = []
    if not row_shape or not dtype_text:
        stated = Layout(dtype if dtype_text else None, math.prod(row_shape) if row_shape else None)
        default_count = _get_default_column_count(file_name)
        inferred = infer_layout(data[:SAMPLE_BYTES], stated, default_count)
        assumed = Layout(dtype, stated.column_count or default_count)
        _check_layout(file_name, shape_text, assumed, inferred)
        assert assumed.column_count
        row_shape = row_shape or [assumed.column_count]
        if data and not shape_text and not inferred.is_confirmed:
            warnings.append(
                f"{file_name}: assuming {row_shape[0]} columns, which its values neither confirm "
                f"nor contradict; state the count, as in {file_name}:COUNT"
            )
    if len(data) % (math.prod(row_shape) * dtype.itemsize):
        raise ValueError(
            f"its size of {len(data):,} bytes is not a multiple of a row of "
            f"{shape_text or row_shape[0]} {dtype} values: it is truncated, or has another layout"
        )
    values = np.frombuffer(data, dtype)
    if len(row_shape) == 1 and 3 <= row_shape[0] <= max(len(values), 64):
        columns = list(values.reshape(-1, row_shape[0]).T)
        return Table.from_unnamed_columns(columns, warnings), remaining
    return Table(values if row_shape == [1] else values.reshape(-1, *row_shape)), remaining


def _pop_selector(selectors: list[str], pattern: re.Pattern[str]) -> str | None:
    if selector := next(filter(pattern.fullmatch, selectors), None):
        selectors.remove(selector)
    return selector


def _get_default_column_count(file_name: str) -> int | None:
    counts = (
        n for suffix, n in _DEFAULT_COLUMN_COUNTS.items() if file_name.lower().endswith(suffix)
    )
    return next(counts, None)


def _check_layout(
    file_name: str, shape_text: str | None, assumed: Layout, inferred: Layout
) -> None:
    """Raise ValueError if the layouts differ. The message names only selectors that are certain."""
    if inferred.dtype is None:
        raise ValueError(
            "its values are not plausible floating-point coordinates; if it has no header, state "
            f"its column count and dtype, as in {file_name}:COUNT:DTYPE"
        )
    is_same_count = assumed.column_count and inferred.column_count == assumed.column_count
    if is_same_count and inferred.dtype == assumed.dtype:
        return
    count_text = shape_text or str(inferred.column_count or "COUNT")
    dtype_text = _format_dtype(inferred.dtype)
    selectors = [count_text] * bool(shape_text or not is_same_count)
    selectors += [dtype_text] * (inferred.dtype != _FLOAT32)
    hint = ":".join([file_name, *selectors])
    hint = f"'{hint}'" if ">" in hint else hint
    if assumed.column_count is None:
        raise ValueError(
            "expected a .bin, .pcd.bin, .npy, .npz, .pcd, .ply, .las, .laz, .csv, .txt, .xyz, "
            f".feather or .parquet file, or binary values with their layout, as in {hint}"
        )
    byte_order = "" if inferred.dtype.isnative else "big-endian "
    actual_count = inferred.column_count or "another number of"
    raise ValueError(
        f"expected {assumed.column_count} columns of {assumed.dtype}, but its values indicate "
        f"{actual_count} columns of {byte_order}{inferred.dtype.name}; "
        f"state the layout, as in {hint}"
    )


def _format_dtype(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.isnative else dtype.str
