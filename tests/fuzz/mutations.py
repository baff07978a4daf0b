"""Mutations that keep a message well-formed, so that it passes the parser."""

import copy
import math

import msgpack

from pointserve.wire.tensors import DTYPES

_NUMBERS = [0, 1, -1, 2, 3, 127, 256, 2**31 - 1, 2**31, 2**63 - 1, 2**64 - 1, -(2**63)]
_FLOATS = [-0.0, 0.5, 3.0, 65520.0, 1e39, 1e308, 5e-324, math.inf, math.nan]
_STRINGS = ["", "NaN", "-Infinity", "object", "|O", ">f8", "s", "s.out", "\x00\n\u202e", "w" * 5000]
_LISTS = [[], [[]], [0], [0, 3], [1] * 17, [2**31 - 1] * 3, [0, 2**28, 2**27], [[1], 2], [None]]
_COMMON = [None, True, False, {}, *_NUMBERS, *_FLOATS, *_STRINGS, *DTYPES, *_LISTS]
EDGE_CASE_VALUES = {
    "json": [*_COMMON, 10**400, "\ud800"],
    "msgpack": [
        *_COMMON,
        *[b"", b"O", b"nd", b"data", bytes(8), {1: 2}, {b"nd": True}],
        *[msgpack.ExtType(1, b"x"), msgpack.Timestamp(1, 1), msgpack.Timestamp(2**62, 0)],
    ],
}


def iter_locations(value):
    """Yield every (container, key) within `value`."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iter_locations(value[key])


def mutate_message(format_name, message, random):
    """Replace, move, wrap, rename or remove one value of `message`, in place."""
    if not (locations := list(iter_locations(message))):
        return
    (container, key), (other, other_key) = random.choice(locations), random.choice(locations)
    edge_case = copy.deepcopy(random.choice(EDGE_CASE_VALUES[format_name]))
    match random.randrange(8):
        case 0:
            del container[key]
        case 1:
            container[key] = [container[key]]
        case 2:
            container[key] = copy.deepcopy(other[other_key])
        case 3 if isinstance(container, dict):
            new_key = edge_case if isinstance(edge_case, str | bytes | int) else other_key
            container[new_key] = container.pop(key)
        case 3:
            container.append(copy.deepcopy(container[key]))
        case _:
            container[key] = edge_case
