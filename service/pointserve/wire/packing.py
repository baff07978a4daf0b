"""Writing msgpack without copying the arrays: the envelope is packed, and their buffers follow."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from pointserve.core.arrays import Array, make_contiguous
from pointserve.core.errors import LimitError
from pointserve.wire.tensors import DTYPES, get_dtype_name

Parts = Sequence[bytes | memoryview]

_BIN32 = b"\xc6"
_MAX_BIN_BYTES = 2**32 - 1
# Below this many bytes, a copy is cheaper than one more write to the socket.
_MAX_COPY_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20


def pack(message: Mapping[str, Any], tensors_key: str) -> Parts:
    """Serialize `message`, whose entry `tensors_key` maps names to arrays."""
    packer = msgpack.Packer()
    parts: list[bytes | memoryview] = []
    pending, written_size = bytearray(packer.pack_map_header(len(message))), 0
    for key, value in message.items():
        if key != tensors_key:
            pending += packer.pack(key) + packer.pack(value)
    pending += packer.pack(tensors_key) + packer.pack_map_header(len(message[tensors_key]))
    for name, array in message[tensors_key].items():
        pending += packer.pack(name)
        pending += _pack_tensor_header(packer, name, array, written_size + len(pending))
        data = make_contiguous(array, DTYPES[get_dtype_name(array)]).reshape(-1).view(np.uint8).data
        if len(data) < _MAX_COPY_BYTES:
            pending += data
        else:
            parts += [bytes(pending), data]
            written_size += len(pending) + len(data)
            pending.clear()
    return [*parts, bytes(pending)] if pending else parts


def iter_chunks(parts: Parts) -> Iterator[bytes | memoryview]:
    """Yield the bytes in chunks of at most 1 MiB, so that lower layers make no large copy."""
    for part in parts:
        if len(part) <= _CHUNK_BYTES:
            yield part
        else:
            yield from (
                memoryview(part)[offset : offset + _CHUNK_BYTES]
                for offset in range(0, len(part), _CHUNK_BYTES)
            )


def _pack_tensor_header(packer: Any, name: str, array: Array, offset: int) -> bytes:
    """Serialize a tensor's map up to its data, padded so that the data is 8-byte aligned.

    The padding comes from writing keys with msgpack's longer string headers: 1, 2 and 4 more bytes.
    """
    if array.nbytes > _MAX_BIN_BYTES:
        detail = f"{name} has {array.nbytes:,} bytes; msgpack's limit for one tensor is 4 GiB"
        raise LimitError(detail, field=name)
    dtype, shape = packer.pack(get_dtype_name(array)), packer.pack(array.shape)
    size = _BIN32 + array.nbytes.to_bytes(4, "big")
    padding = -(offset + len(b"\x83\xa5dtype\xa5shape\xa4data" + dtype + shape + size)) % 8
    return b"".join(
        [
            b"\x83\xd9\x05dtype" if padding & 1 else b"\x83\xa5dtype",
            dtype,
            b"\xda\x00\x05shape" if padding & 2 else b"\xa5shape",
            shape,
            b"\xdb\x00\x00\x00\x04data" if padding & 4 else b"\xa4data",
            size,
        ]
    )
