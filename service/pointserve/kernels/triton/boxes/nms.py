"""Greedy non-maximum suppression with bit masks, 32 boxes per word.

The boxes are taken by descending score, in chunks so that the memory stays linear. For each chunk,
one kernel finds the earlier boxes that conflict with each box, and one program resolves them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.triton.boxes.bev_boxes import (
    BEV_BOX_SIZE,
    compute_bev_boxes,
    compute_overlap,
    may_overlap,
)
from pointserve.kernels.triton.device import IS_INTERPRETED
from pointserve.kernels.triton.launch import (
    allocate,
    allocate_filled,
    allocate_flag,
    launch,
    read_sizes,
    register_kernel,
    reserve,
)
from pointserve.kernels.triton.spatial.common import (
    decode_float,
    encode_float,
    get_biased_exponent,
    is_any,
)
from pointserve.operators.boxes.primitives import nms as primitives

WORDS_PER_CHUNK = 128
_WORD_BITS = tl.constexpr(32)
# The rows and words of a tile. On a GPU, each thread has one word of one row.
_TILE_ROWS, _TILE_WORDS = map(tl.constexpr, (512, 16) if IS_INTERPRETED else (32, 1))


@register_kernel(primitives.suppress_by_iou)
def suppress_by_iou(
    run: Run, boxes: Tensor, scores: Tensor, threshold: float, rotated: bool
) -> Tensor:
    order = _sort_by_score(run, scores)
    bev_boxes = compute_bev_boxes(run, boxes, order, rotated=rotated)
    return _suppress_greedily(run, bev_boxes, order, threshold, by_iou=True)


@register_kernel(primitives.suppress_by_distance)
def suppress_by_distance(run: Run, boxes: Tensor, scores: Tensor, dist2_threshold: float) -> Tensor:
    order = _sort_by_score(run, scores)
    reserve(run, (len(boxes), 2), boxes.dtype)
    centers = boxes[:, :2].index_select(0, order)
    return _suppress_greedily(run, centers, order, dist2_threshold, by_iou=False)


def _sort_by_score(run: Run, scores: Tensor) -> Tensor:
    reserve(run, len(scores), torch.int64, copies=4)
    # Unlike negation, subtraction maps 0.0 and -0.0 to the same key.
    return (0 - scores).argsort(stable=True)


def _suppress_greedily(
    run: Run, boxes: Tensor, order: Tensor, threshold: float, *, by_iou: bool
) -> Tensor:
    """Return the kept entries of `order`. `boxes` has BEV boxes or centers, in that order."""
    box_count, word_bits = len(boxes), _WORD_BITS.value
    chunk_size = WORDS_PER_CHUNK * word_bits
    keep, keep_count = allocate(run, box_count, torch.int32), allocate_flag(run)
    conflicts = allocate(run, (min(box_count, chunk_size), WORDS_PER_CHUNK), torch.int32)
    kept_words = allocate(run, ceil_div(box_count, word_bits), torch.int32)
    is_suppressed = allocate_filled(run, box_count, 0, torch.int32)
    for start in range(0, box_count, chunk_size):
        stop = min(start + chunk_size, box_count)
        state = conflicts, kept_words, is_suppressed, start, stop
        launch(
            run,
            _find_conflicts_kernel,
            ceil_div(stop, word_bits),
            _TILE_WORDS.value,
            *state,
            boxes,
            encode_float(threshold),
            extra_grid=(ceil_div(stop - start, _TILE_ROWS.value),),
            by_iou=by_iou,
            chunk_words=WORDS_PER_CHUNK,
            num_warps=1,
        )
        arguments = *state, order, keep, keep_count
        launch(
            run,
            _resolve_conflicts_kernel,
            stop - start,
            chunk_size,
            *arguments,
            chunk_words=WORDS_PER_CHUNK,
        )
    [count] = read_sizes(run, keep_count)
    return keep[:count]


@triton.jit(do_not_specialize=["start", "stop", "threshold_bits"])
def _find_conflicts_kernel(
    conflicts,
    kept_words,
    is_suppressed,
    start,
    stop,
    boxes,
    threshold_bits,
    by_iou: tl.constexpr,
    chunk_words: tl.constexpr,
):
    """Write `conflicts` within the chunk, and `is_suppressed` for those with earlier chunks."""
    stride: tl.constexpr = BEV_BOX_SIZE if by_iou else 2
    threshold = decode_float(threshold_bits, boxes.dtype.element_ty)
    words = tl.program_id(0) * _TILE_WORDS + tl.arange(0, _TILE_WORDS)[None, :]
    rows = start + tl.program_id(1) * _TILE_ROWS + tl.arange(0, _TILE_ROWS)[:, None]
    first_columns = words * _WORD_BITS
    mask = (rows < stop) & (first_columns <= rows)
    is_earlier_chunk = first_columns < start
    candidates = tl.where(mask, tl.load(kept_words + words, is_earlier_chunk, other=-1), 0)
    box = boxes + tl.minimum(rows, stop - 1).to(tl.int64) * stride

    bits = candidates * 0
    if is_any(candidates != 0):
        for bit in range(_WORD_BITS):
            other = boxes + tl.minimum(first_columns + bit, stop - 1).to(tl.int64) * stride
            if by_iou:
                is_near = may_overlap(other, box)
            else:
                offset_x = tl.load(box) - tl.load(other)
                offset_y = tl.load(box + 1) - tl.load(other + 1)
                is_near = offset_x * offset_x + offset_y * offset_y <= threshold
            bits |= (is_near & (first_columns + bit < rows)).to(tl.int32) << bit
        bits &= candidates
    if by_iou:
        # Few pairs are near, so each thread clips only those of its own word.
        pending = bits
        while is_any(pending != 0):
            lowest_bit = pending & -pending
            bit_index = get_biased_exponent(tl.abs(lowest_bit.to(tl.float64))) - 1023
            columns = tl.where(pending != 0, first_columns + bit_index, 0)
            iou = compute_overlap(boxes + columns.to(tl.int64) * stride, box, "iou")
            bits ^= tl.where(iou > threshold, 0, lowest_bit)
            pending ^= lowest_bit
    offsets = (rows - start) * chunk_words + words - start // _WORD_BITS
    tl.store(conflicts + offsets, bits, mask & ~is_earlier_chunk)
    tl.store(is_suppressed + rows + words * 0, 1, is_earlier_chunk & (bits != 0))


@triton.jit(do_not_specialize=["start", "stop"])
def _resolve_conflicts_kernel(
    conflicts,
    kept_words,
    is_suppressed,
    start,
    stop,
    order,
    keep,
    keep_count,
    chunk_words: tl.constexpr,
):
    lanes, words = tl.arange(0, _WORD_BITS), tl.arange(0, chunk_words)
    kept = words * 0
    count = tl.load(keep_count)
    word = 0
    while start + word * _WORD_BITS < stop:
        rows = start + word * _WORD_BITS + lanes
        mask = rows < stop
        row_words = conflicts + (rows - start) * chunk_words
        earlier_mask = mask[:, None] & (words[None, :] < word)
        earlier = tl.load(row_words[:, None] + words[None, :], earlier_mask, other=0)
        own_word = tl.load(row_words + word, mask, other=0)
        is_candidate = tl.load(is_suppressed + rows, mask, other=1) == 0
        source_rows = tl.load(order + rows, mask, other=0)
        is_candidate &= tl.max(((earlier & kept[None, :]) != 0).to(tl.int32), 1) == 0

        # Each iteration makes at least one more bit final, so the fixed point is the greedy result.
        bits = tl.sum(is_candidate.to(tl.int32) << lanes)
        previous_bits = ~bits
        while bits != previous_bits:
            previous_bits = bits
            bits = tl.sum((is_candidate & ((own_word & bits) == 0)).to(tl.int32) << lanes)
        is_kept = (bits >> lanes) & 1
        tl.store(keep + count + tl.cumsum(is_kept, 0) - 1, source_rows, is_kept != 0)
        count += tl.sum(is_kept)
        kept = tl.where(words == word, bits, kept)
        word += 1
    tl.store(kept_words + start // _WORD_BITS + words, kept, words < word)
    # Every thread must have read the count before it is overwritten.
    tl.debug_barrier()
    tl.store(keep_count, count)
