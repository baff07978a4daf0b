"""Tensors in msgpack: our own map, and the one that msgpack-numpy writes."""

import ctypes
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from pointserve.core.arrays import Array
from pointserve.core.errors import DecodeError
from pointserve.wire.envelope import check_msgpack_envelope, read_entry_count
from pointserve.wire.format import Format
from pointserve.wire.packing import Parts, pack
from pointserve.wire.tensors import DTYPES, parse_dtype, parse_shape, view_bytes

_NUMPY_TYPES = {
    dtype.newbyteorder(order).str: dtype.newbyteorder(order)
    for dtype in DTYPES.values()
    for order in ("<", ">")
}
_BIN8 = 0xC4

_get_decoder = cache(msgspec.msgpack.Decoder)


class MsgpackFormat(Format):
    media_type = "application/msgpack"

    def encode(self, message: Mapping[str, Any], tensors_key: str) -> Parts:
        return pack(message, tensors_key)

    def check_envelope(self, body: Array) -> None:
        check_msgpack_envelope(body.data)

    def read_tensor(self, name: str, raw: Raw, body: Array) -> Array:
        head = memoryview(raw)[:2]
        if head[0] >> 4 == 8 and head[-1] == _BIN8:  # A short map whose first key is binary.
            dtype, shape, raw_data = self._read_msgpack_numpy_fields(name, raw)
        else:
            dtype_name, shape, raw_data = self.read_tensor_fields(name, raw)
            dtype = parse_dtype(name, dtype_name)
        data = self.decode(f"the data of {name}", raw_data, memoryview, name)
        return _align_in_place(body, view_bytes(name, dtype, parse_shape(name, shape), data))

    def convert_attribute(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._convert_numpy_value(name, item) for item in value]
        return self._convert_numpy_value(name, value)

    def _convert_numpy_value(self, name: str, value: Any) -> Any:
        """Convert msgpack-numpy's map for a NumPy scalar or array to Python numbers."""
        if not (isinstance(value, dict) and b"nd" in value):
            return value
        dtype, shape, data = self._read_msgpack_numpy_fields(
            name, Raw(msgspec.msgpack.encode(value))
        )
        numbers = self.decode(name, data, memoryview, name)
        array = view_bytes(name, dtype, parse_shape(name, shape), numbers)
        return array.tolist() if array.size else []

    def _read_msgpack_numpy_fields(self, name: str, raw: Raw) -> tuple[np.dtype[Any], object, Raw]:
        entries = self.decode(f"the tensor {name}", raw, dict[bytes, Raw], name)
        metadata = {key: self.read_value(name, entries[key]) for key in entries.keys() - {b"data"}}
        if b"data" not in entries or metadata.get(b"kind", b"") != b"":
            detail = f"{name} is not an array of plain numbers; objects and records are refused"
            raise DecodeError(detail, field=name)
        shape = [] if metadata.get(b"nd") is False else metadata.get(b"shape")
        return parse_dtype(name, metadata.get(b"type"), _NUMPY_TYPES), shape, entries[b"data"]

    def _decode(self, raw: Any, expected_type: Any) -> Any:
        return _get_decoder(expected_type).decode(raw)

    def _get_entry_count(self, raw: Any) -> int:
        return read_entry_count(memoryview(raw))

    def is_null(self, raw: Raw) -> bool:
        return memoryview(raw)[0] == 0xC0


def _align_in_place(body: Array, view: Array) -> Array:
    """Return `view` as a writable, aligned view of `body`.

    Misaligned data moves back in place, over the 7 or more bytes of its own key and length.
    """
    if not view.size:
        return np.empty_like(view)
    address = view.__array_interface__["data"][0]
    aligned_address = address - address % view.itemsize
    if aligned_address != address:
        ctypes.memmove(aligned_address, address, view.nbytes)
    return np.ndarray(
        view.shape, view.dtype, body, aligned_address - body.__array_interface__["data"][0]
    )
