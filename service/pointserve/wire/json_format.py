"""Tensors in JSON, for curl and the API browser."""

import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from pointserve.core.arrays import Array
from pointserve.core.errors import DecodeError, LimitError, quote_value
from pointserve.wire.envelope import check_json_depth
from pointserve.wire.format import Format
from pointserve.wire.packing import Parts
from pointserve.wire.tensors import get_dtype_name, parse_dtype, parse_shape

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_PYTHON_TYPES: dict[str, set[type]] = {"f": {int, float}, "b": {bool}}
# As Python's json module writes them, though JSON does not allow it.
_BARE_NON_FINITE = re.compile(rb"[^\"-]-?(NaN|Infinity)")
_OVERFLOW_ERRORS = (OverflowError, FloatingPointError)
# Worst-case sizes of Python objects: a list for each "[]", and a float in a list with its text.
_BYTES_PER_CHARACTER, _BYTES_PER_VALUE = 48, 64


class JsonFormat(Format):
    media_type = "application/json"

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes

    def check_envelope(self, body: Array) -> None:
        check_json_depth(body.tobytes())

    def estimate_decode_memory(self, body_bytes: int) -> int:
        return _BYTES_PER_CHARACTER * body_bytes

    def estimate_encode_memory(self, arrays: Iterable[Array]) -> int:
        values = sum(array.size for array in arrays)
        # Each number takes at least two bytes, so an oversized reply is rejected before encoding.
        self.check_reply_size(2 * values)
        return _BYTES_PER_VALUE * values

    def encode(self, message: Mapping[str, Any], tensors_key: str) -> Parts:
        tensors = {name: encode_json_tensor(array) for name, array in message[tensors_key].items()}
        body = msgspec.json.encode({**message, tensors_key: tensors})
        self.check_reply_size(len(body))
        return [body]

    def read_tensor(self, name: str, raw: Raw, body: Array) -> Array:
        dtype_field, shape_field, raw_data = self.read_tensor_fields(name, raw)
        dtype, shape = parse_dtype(name, dtype_field), parse_shape(name, shape_field)
        return self.read_tensor_data(name, dtype, shape, raw_data)

    def read_tensor_data(
        self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], raw_data: Raw
    ) -> Array:
        values = _flatten_data(name, self.decode(f"the data of {name}", raw_data, Any, name), shape)
        allowed_types = _PYTHON_TYPES.get(dtype.kind, {int})
        if not allowed_types.issuperset(map(type, values)):
            values = [
                _parse_number(name, index, value, dtype, allowed_types)
                for index, value in enumerate(values)
            ]
        try:
            return _convert_values(values, dtype).reshape(shape)
        except _OVERFLOW_ERRORS:
            index = _find_first_overflow(values, dtype)
            value = quote_value(values[index])
            detail = f"value {index} of {name} is {value}, which does not fit {dtype.name}"
            raise DecodeError(detail, field=name) from None

    def check_reply_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise LimitError(
                f"the reply takes {size:,} bytes or more as JSON; the limit is {self.max_bytes:,}. "
                "Use msgpack, or ask for fewer outputs"
            )

    def _decode(self, raw: Any, expected_type: Any) -> Any:
        text = memoryview(raw)
        try:
            # Notepad and PowerShell begin a file with a byte order mark.
            return msgspec.json.decode(
                text[3:] if bytes(text[:3]) == BOM_UTF8 else text, type=expected_type
            )
        except msgspec.DecodeError as error:
            if _BARE_NON_FINITE.search(text):
                raise ValueError(f'{error}. Write "NaN" and "Infinity" in quotes') from None
            raise

    def _get_entry_count(self, raw: Any) -> int:
        return 0

    def is_null(self, raw: Raw) -> bool:
        return memoryview(raw)[0] == ord("n")


def _convert_values(values: list[Any], dtype: np.dtype[Any]) -> Array:
    with np.errstate(over="raise"):
        return np.array(values, dtype)


def _find_first_overflow(values: list[Any], dtype: np.dtype[Any]) -> int:
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _convert_values(values[low:middle], dtype)
            low = middle
        except _OVERFLOW_ERRORS:
            high = middle
    return low


def encode_json_tensor(array: Array) -> dict[str, Any]:
    flat = array.reshape(-1)
    data = flat.tolist()
    for index in np.flatnonzero(~np.isfinite(flat)).tolist():
        data[index] = (
            "NaN" if math.isnan(data[index]) else "Infinity" if data[index] > 0 else "-Infinity"
        )
    return {"dtype": get_dtype_name(array), "shape": list(array.shape), "data": data}


def _flatten_data(name: str, data: Any, shape: tuple[int, ...]) -> list[Any]:
    """Return the values of `data`, which is either flat or nested according to `shape`."""
    is_nested = not isinstance(data, list) or (bool(data) and isinstance(data[0], list))
    values = [data]
    for size in shape if is_nested else (math.prod(shape),):
        if not all(isinstance(row, list) and len(row) == size for row in values):
            detail = (
                f"the data of {name} does not fit its shape {list(shape)}; "
                f"expected {math.prod(shape)} numbers, flat or nested in that shape"
            )
            raise DecodeError(detail, field=name)
        values = [value for row in values for value in row]
    return values


def _parse_number(
    name: str, index: int, value: Any, dtype: np.dtype[Any], allowed_types: set[type]
) -> Any:
    if type(value) in allowed_types:
        return value
    if float in allowed_types and isinstance(value, str) and value in NON_FINITE:
        return NON_FINITE[value]
    if int in allowed_types and isinstance(value, float) and value.is_integer():
        return int(value)
    raise DecodeError(
        f"value {index} of {name} is {quote_value(value)}; expected {dtype.name}", field=name
    )
