"""Messages between the service and a worker: a length, a JSON header, and the tensors' bytes."""

from __future__ import annotations

import json
import socket
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Starts every message, so that stray bytes are not interpreted as a length.
_MAGIC = b"pnts"
_PREFIX = struct.Struct("<4sI")


class Message(NamedTuple):
    fields: dict[str, Any]
    tensors: Mapping[str, NDArray[Any]]


def send_message(channel: socket.socket, message: Message) -> None:
    specs = {name: (array.dtype.str, array.shape) for name, array in message.tensors.items()}
    header = json.dumps([message.fields, specs]).encode()
    channel.sendall(_PREFIX.pack(_MAGIC, len(header)) + header)
    for array in message.tensors.values():
        channel.sendall(array.ravel().view(np.uint8).data)


def receive_message(channel: socket.socket) -> Message:
    """Return the next message, with writable arrays. Raise EOFError if the peer has closed."""
    magic, header_size = _PREFIX.unpack(_receive_array(channel, "u1", [_PREFIX.size]).tobytes())
    if magic != _MAGIC:
        raise ValueError(f"the message starts with {magic!r}; expected {_MAGIC!r}")
    fields, specs = json.loads(_receive_array(channel, "u1", [header_size]).tobytes())
    return Message(fields, {name: _receive_array(channel, *spec) for name, spec in specs.items()})


def _receive_array(channel: socket.socket, dtype: str, shape: list[int]) -> NDArray[Any]:
    array = np.empty(shape, dtype)
    remaining = array.reshape(-1).view(np.uint8).data
    while remaining:
        if not (byte_count := channel.recv_into(remaining)):
            raise EOFError
        remaining = remaining[byte_count:]
    return array
