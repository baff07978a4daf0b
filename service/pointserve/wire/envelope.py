"""Limits on a body's envelope, which is everything except its tensors' data.

They are checked before decoding. The decoder recurses once per nesting level, holds the GIL while
it skips values, and copies each key at up to four times its size.
"""

import numpy as np

from pointserve.core.errors import DecodeError, LimitError

MAX_ENVELOPE_BYTES = 2 << 20
# A request takes 3 levels, and JSON data one more for each of a tensor's 16 dimensions.
MAX_DEPTH = 32

# The next tables are indexed by the first byte of a msgpack value.
_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_CONTAINERS = {*_MAPS, *range(0x90, 0xA0), 0xDC, 0xDD}
_BINARY = {0xC4, 0xC5, 0xC6}
# The size of the field that holds a value's length, in bytes or in entries.
_LENGTH_FIELD_SIZES = {
    **{first + step: 1 << step for first in (0xC4, 0xC7, 0xD9) for step in range(3)},
    **dict(zip(range(0xDC, 0xE0), [2, 4, 2, 4], strict=True)),
}
# The size of the other bytes that always follow.
_FIXED_SIZES = {
    **{0xA0 + length: length for length in range(32)},
    **dict.fromkeys([0xC7, 0xC8, 0xC9], 1),
    **dict(zip(range(0xCA, 0xD9), [4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17], strict=True)),
}

_JSON_NON_DELIMITERS = bytes(set(range(256)) - set(b'"[]{}'))
_JSON_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_JSON_BLOCK_SIZE = 1 << 14


def read_entry_count(value: memoryview) -> int:
    """Return the number of entries that the header of a msgpack map or array declares."""
    if not value or value[0] not in _CONTAINERS:
        return 0
    field_size = _LENGTH_FIELD_SIZES.get(value[0])
    return int.from_bytes(value[1 : 1 + field_size]) if field_size else value[0] & 0x0F


def check_msgpack_envelope(body: memoryview) -> None:
    """Check the depth and size limits. The decoder rejects a truncated body or a non-map."""
    body_size = len(body)
    if not body_size or body[0] not in _MAPS:
        return
    offset = binary_size = 0
    # The number of values left in the innermost container, and in each enclosing one.
    remaining_count, outer_counts = 1, list[int]()
    while offset < body_size and remaining_count:
        marker = body[offset]
        field_size = _LENGTH_FIELD_SIZES.get(marker, 0)
        remaining_count -= 1
        if marker in _CONTAINERS:
            outer_counts.append(remaining_count)
            if len(outer_counts) > MAX_DEPTH:
                raise _create_depth_error()
            remaining_count = read_entry_count(body[offset:]) * (2 if marker in _MAPS else 1)
        elif field_size:
            length = int.from_bytes(body[offset + 1 : offset + 1 + field_size])
            binary_size += length if marker in _BINARY else 0
            offset += length
        offset += 1 + field_size + _FIXED_SIZES.get(marker, 0)
        while not remaining_count and outer_counts:
            remaining_count = outer_counts.pop()
        if offset - binary_size > MAX_ENVELOPE_BYTES and offset <= body_size:
            raise LimitError(
                f"the request exceeds the limit of {MAX_ENVELOPE_BYTES:,} bytes excluding tensor "
                "data, which must have msgpack's bin type and not be an array or a string",
                code="envelope_limit",
            )


def check_json_depth(body: bytes) -> None:
    """Check the depth limit, by counting the brackets outside strings."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    delimiters = np.frombuffer(unescaped.translate(None, _JSON_NON_DELIMITERS), np.uint8)
    depth = quote_count = 0
    for start in range(0, len(delimiters), _JSON_BLOCK_SIZE):
        block = delimiters[start : start + _JSON_BLOCK_SIZE]
        quote_counts = quote_count + np.cumsum(block == ord('"'))
        depths = depth + np.cumsum(_JSON_DEPTH_CHANGES[block] * (quote_counts % 2 == 0))
        if depths.max() > MAX_DEPTH:
            raise _create_depth_error()
        depth, quote_count = depths[-1], quote_counts[-1]


def _create_depth_error() -> DecodeError:
    return DecodeError(f"the body's nesting depth exceeds the limit of {MAX_DEPTH} levels")
