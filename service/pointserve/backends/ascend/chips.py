"""The chips' parameters, and the integer arithmetic of the SDK's tiling rules."""

from typing import NamedTuple

# The revision of Ascend/DrivingSDK whose host code the tiling models follow.
SDK_REVISION = "e667017e"

# Bytes of unified buffer per core. The SDK's platform query may return either size.
USABLE_BUFFER_SIZE = 196_352
PHYSICAL_BUFFER_SIZE = 196_608


class Chip(NamedTuple):
    """The inputs of tiling: the vector core count, and the bytes of unified buffer per core."""

    cores: int
    buffer_size: int = USABLE_BUFFER_SIZE


CHIPS = {"910B1": Chip(48), "910B2": Chip(48), "910B3": Chip(40), "910B4": Chip(40)}


class KernelTiling(NamedTuple):
    """A kernel launch: its tiling key, core count, and TilingData struct by field name."""

    key: int
    cores: int
    data: dict[str, int | float]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b) if b else 0


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def get_last_chunk_size(a: int, b: int) -> int:
    """Return the size of the last chunk when `a` elements are split into chunks of `b`."""
    return (a - 1) % b + 1 if a and b else 0
