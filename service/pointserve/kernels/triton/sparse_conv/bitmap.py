"""Finding the outputs in ascending order without a sort, from a bitmap of the output grid.

The bitmap's size is proportional to the number of sites. The batch size is not known on the host,
so whether the grids fit is read together with the number of outputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.triton.launch import allocate, allocate_filled, launch, read_sizes
from pointserve.kernels.triton.sparse_conv.candidates import (
    CANDIDATE_BLOCK_SIZE,
    Reach,
    compute_candidates,
)
from pointserve.kernels.triton.sparse_conv.sorting import store_columns
from pointserve.operators.sparse_conv.geometry import pad_to_3d

_WORDS_PER_SITE = 64
_MAX_WORD_COUNT = 1 << 25
# The words that share one count of their set bits.
_BLOCK_SIZE = 128


@triton.jit
def count_bits(word):
    """Return the population count of the int32 `word`."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return (((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit(do_not_specialize=["site_count", "batch_capacity", "line_words"])
def _mark_outputs_kernel(
    columns,
    bitmap,
    counts,
    site_count,
    batch_capacity,
    line_words,
    axis0,
    axis1,
    axis2,
    transposed: tl.constexpr,
    block: tl.constexpr,
    words_per_count: tl.constexpr,
):
    _, batch, o0, o1, o2, _ = compute_candidates(
        columns, site_count, axis0, axis1, axis2, transposed, block
    )
    mask = (batch >= 0) & (batch < batch_capacity)
    index = ((batch * axis0[1] + o0) * axis1[1] + o1) * line_words + (o2 >> 5)
    bit = 1 << (o2 & 31).to(tl.int32)
    is_new = (tl.atomic_or(bitmap + index, bit, mask, sem="relaxed") & bit) == 0
    tl.atomic_add(counts + index // words_per_count, 1, mask & is_new, sem="relaxed")


@triton.jit(do_not_specialize=["output_count", "size0", "size1", "line_words"])
def _decode_bitmap_kernel(
    bitmap,
    ends,
    indices,
    columns,
    order,
    output_count,
    size0,
    size1,
    line_words,
    width: tl.constexpr,
    block: tl.constexpr,
):
    index = tl.program_id(0) * block + tl.arange(0, block)
    word = tl.load(bitmap + index)
    counts = count_bits(word)
    output = tl.load(ends + tl.program_id(0)) - tl.cumsum(counts, 0, reverse=True)
    line = index // line_words
    batch, o0, o1 = line // size1 // size0, line // size1 % size0, line % size1
    for _ in range(tl.max(counts, 0)):
        mask = word != 0
        o2 = index % line_words * 32 + count_bits(~word & (word - 1))
        store_columns(columns, output_count, output, batch, o0, o1, o2, mask)
        tl.store(order + output, output, mask)
        row = indices + output.to(tl.int64) * width
        tl.store(row, batch, mask)
        if width == 4:
            tl.store(row + 1, o0, mask)
        tl.store(row + (width - 2), o1, mask)
        tl.store(row + (width - 1), o2, mask)
        word &= word - 1
        output += 1


def find_outputs_in_bitmap(
    run: Run, columns: Tensor, reach: Reach, out_shape: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return the outputs' indices, columns and order, or None if their grids do not fit."""
    site_count, (size0, size1, size2) = columns.shape[1], pad_to_3d(out_shape)
    line_words = ceil_div(size2, 32)  # Each line along the last axis starts a new word.
    grid_words = size0 * size1 * line_words
    if not (batch_capacity := min(site_count * _WORDS_PER_SITE, _MAX_WORD_COUNT) // grid_words):
        return None
    block_count = ceil_div(batch_capacity * grid_words, _BLOCK_SIZE)
    # One fill clears the bitmap and, after it, the counts.
    bitmap = allocate_filled(run, block_count * (_BLOCK_SIZE + 1), 0, torch.int32)
    counts = bitmap[block_count * _BLOCK_SIZE :]
    launch(
        run,
        _mark_outputs_kernel,
        site_count * reach.candidate_count,
        CANDIDATE_BLOCK_SIZE,
        *(columns, bitmap, counts, site_count, batch_capacity, line_words, *reach.axes),
        *(reach.transposed, CANDIDATE_BLOCK_SIZE, _BLOCK_SIZE),
        num_warps=8,
    )
    ends = counts.cumsum_(0)
    output_count, last_batch = read_sizes(run, ends[-1], columns[0, -1])
    if last_batch >= batch_capacity:
        return None
    width = len(out_shape) + 1
    result = (
        allocate(run, (output_count, width), torch.int32),
        allocate(run, (4, output_count), torch.int32),
        allocate(run, output_count, torch.int32),
    )
    arguments = bitmap, ends, *result, output_count, size0, size1, line_words, width, _BLOCK_SIZE
    launch(run, _decode_bitmap_kernel, (last_batch + 1) * grid_words, _BLOCK_SIZE, *arguments)
    return result
