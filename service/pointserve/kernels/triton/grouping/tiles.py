"""Tiles of a matrix [rows, channels], and checked loads of indices."""

import triton
import triton.language as tl

from pointserve.core.tiling import ceil_div

# The elements of one program, for indices and for a matrix.
BLOCK_SIZE = 256
TILE_SIZE = 1024
_MAX_CHANNEL_BLOCK = 64
# CUDA's limit on the second and third sizes of a grid.
_MAX_GRID_SIZE = 65535


def choose_channel_block(channel_count: int) -> int:
    """Return the power of two that covers `channel_count`, up to the widest tile."""
    return min(1 << max(channel_count - 1, 0).bit_length(), _MAX_CHANNEL_BLOCK)


def get_channel_grid(channel_count: int, channel_block: int) -> tuple[int, int]:
    """Return the `extra_grid` that covers the channels. A row without channels has one tile too."""
    tile_count = ceil_div(max(channel_count, 1), channel_block)
    return min(tile_count, _MAX_GRID_SIZE), ceil_div(tile_count, _MAX_GRID_SIZE)


@triton.jit
def get_block_indices(block_size: tl.constexpr):
    """Return this program's int64 indices in a one-dimensional array."""
    return tl.program_id(0).to(tl.int64) * block_size + tl.arange(0, block_size)


@triton.jit
def get_tile_indices(row_block: tl.constexpr, channel_block: tl.constexpr):
    """Return this program's int64 rows and its channels, on the grid of `get_channel_grid`."""
    tile = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    return get_block_indices(row_block), tile * channel_block + tl.arange(0, channel_block)


@triton.jit
def load_index(indices, divisor, position, mask, size):
    """Return `indices[position]`, or else `position // divisor`, and whether it is in [0, size)."""
    if indices is None:
        index = position // divisor
    else:
        index = tl.load(indices + position, mask, -1).to(tl.int64)
    return index, mask & (index >= 0) & (index < size)


@triton.jit
def widen_half(value):
    """Return a float16 or bfloat16 `value` as float32, and any other unchanged."""
    return value.to(tl.float32) if value.dtype.is_fp16() or value.dtype.is_bf16() else value


@triton.jit
def divide_exactly(dividend, divisor):
    """Return the correctly rounded quotient. Triton's `/` is approximate in float32."""
    return dividend / divisor if dividend.dtype == tl.float64 else tl.div_rn(dividend, divisor)
