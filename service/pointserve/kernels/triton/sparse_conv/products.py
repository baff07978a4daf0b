"""The matrix product of one step, and the fixed tables of its block sizes.

Block sizes depend only on the precision and the channel counts, so every run gives the same bits.
The channel counts are compile-time constants, which lets Triton vectorize every aligned row.
Each configuration fits in the 99 KiB of shared memory that every GPU from sm_80 on has.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from pointserve.core.run import Run
from pointserve.kernels.triton.launch import get_input_precision


class Blocks(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    warp_count: int
    stage_count: int


# The largest blocks, by precision. Channel blocks shrink to the channel count.
_CONVOLUTION_BLOCKS = {
    "half": Blocks(64, 64, 128, 4, 4),
    "tf32": Blocks(64, 32, 128, 4, 4),
    "ieee": Blocks(64, 16, 64, 4, 3),
    "double": Blocks(64, 4, 16, 4, 1),
}
_GRADIENT_BLOCKS = {
    "half": Blocks(64, 128, 128, 8, 4),
    "tf32": Blocks(32, 64, 128, 4, 4),
    "ieee": Blocks(16, 64, 64, 8, 3),
    "double": Blocks(16, 16, 16, 4, 1),
}
# The smallest dimension of a `tl.dot`.
_MIN_BLOCK_SIZE = 16
# The float16 elements of one vector load. Unaligned rows need a register for each element's
# address, so larger blocks of them would spill.
_VECTOR_LENGTH = 8
_MAX_UNALIGNED_INPUTS, _MAX_UNALIGNED_OUTPUTS = 32, 64


@triton.jit
def accumulate_product(total, left, right, precision: tl.constexpr):
    """Return `total + left @ right`."""
    if precision == "double":
        total += tl.sum(left[:, :, None] * right[None, :, :], 1)
    else:
        total = tl.dot(
            left, right, total, input_precision="tf32" if precision == "tf32" else "ieee"
        )
    return total


def get_precision(run: Run, dtype: torch.dtype) -> str:
    """Return the key of the block tables for operands of `dtype`."""
    if dtype is torch.float32:
        return get_input_precision(run)
    return "double" if dtype is torch.float64 else "half"


@lru_cache(maxsize=256)
def choose_convolution_blocks(precision: str, c_in: int, c_out: int) -> Blocks:
    return _fit_blocks(_CONVOLUTION_BLOCKS[precision], c_in, c_out)


@lru_cache(maxsize=256)
def choose_gradient_blocks(precision: str, c_in: int, c_out: int) -> Blocks:
    blocks = _fit_blocks(largest := _GRADIENT_BLOCKS[precision], c_in, c_out)
    # Only the largest block needs more than 4 warps to avoid spilling registers.
    return blocks if blocks == largest else blocks._replace(warp_count=4)


def _fit_blocks(largest: Blocks, c_in: int, c_out: int) -> Blocks:
    inputs, outputs = (triton.next_power_of_2(max(c, _MIN_BLOCK_SIZE)) for c in (c_in, c_out))
    if c_in % _VECTOR_LENGTH or c_out % _VECTOR_LENGTH:
        inputs, outputs = min(inputs, _MAX_UNALIGNED_INPUTS), min(outputs, _MAX_UNALIGNED_OUTPUTS)
    return largest._replace(
        inputs=min(inputs, largest.inputs), outputs=min(outputs, largest.outputs)
    )
