"""Sums of listed terms, as weighted reductions of segments."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.arrays import INT32_MAX
from pointserve.core.run import Run
from pointserve.kernels.triton.grouping.reduction import Operands, reduce_sorted
from pointserve.kernels.triton.grouping.segments import Segments, sort_by_group
from pointserve.kernels.triton.grouping.tiles import (
    TILE_SIZE,
    choose_channel_block,
    get_block_indices,
    load_index,
)
from pointserve.kernels.triton.launch import allocate, launch, register_kernel
from pointserve.operators.weighted_gather.primitives import terms as primitives
from pointserve.operators.weighted_gather.primitives.terms import Terms


def _split_index(index: Any) -> tuple[Tensor | None, int]:
    """Return a `TermIndex` as the indices and the divisor of `load_index`."""
    return (None, index) if isinstance(index, int) else (index, 1)


@register_kernel(primitives.sum_terms, accepts_half=True)
def sum_terms(run: Run, values: Tensor, terms: Any, target_count: int) -> Tensor:
    targets, divisor = _split_index(terms.target)
    if targets is None:
        ptr = allocate(run, target_count + 1, torch.int64)
        torch.arange(0, (target_count + 1) * divisor, divisor, out=ptr)
        segments = Segments(ptr, None, terms.term_count)
    else:
        segments = sort_by_group(run, targets, target_count)
    operands = Operands(
        *_split_index(terms.source), terms.weights, *_split_index(terms.weight_index)
    )
    return reduce_sorted(run, values, segments, "sum", operands).values


@triton.jit(do_not_specialize=["term_count", "source_count", "target_count", "weight_count"])
def _multiply_rows_kernel(
    values,
    grad_out,
    products,
    sources,
    source_divisor,
    targets,
    target_divisor,
    weight_index,
    weight_divisor,
    term_count,
    source_count,
    target_count,
    weight_count,
    channel_count,
    term_block: tl.constexpr,
    channel_block: tl.constexpr,
):
    term = get_block_indices(term_block)
    source, is_used = load_index(sources, source_divisor, term, term < term_count, source_count)
    target, is_used = load_index(targets, target_divisor, term, is_used, target_count)
    _, is_used = load_index(weight_index, weight_divisor, term, is_used, weight_count)
    total = tl.zeros((term_block, channel_block), values.dtype.element_ty)
    for start in range(0, channel_count, channel_block):
        channel = start + tl.arange(0, channel_block)[None, :]
        mask = is_used[:, None] & (channel < channel_count)
        value = tl.load(values + source[:, None] * channel_count + channel, mask, 0)
        total += value * tl.load(grad_out + target[:, None] * channel_count + channel, mask, 0)
    tl.store(products + term, tl.sum(total, 1), term < term_count)


@register_kernel(primitives.compute_term_products)
def compute_term_products(run: Run, values: Tensor, terms: Terms, grad_out: Tensor) -> Tensor:
    (source_count, channel_count), term_count = values.shape, terms.term_count
    products = allocate(run, term_count, values.dtype)
    weight_count = INT32_MAX if terms.weights is None else len(terms.weights)
    channel_block = choose_channel_block(channel_count)
    term_block = TILE_SIZE // channel_block
    launch(
        run,
        _multiply_rows_kernel,
        term_count,
        term_block,
        *(values, grad_out, products),
        *_split_index(terms.source),
        *_split_index(terms.target),
        *_split_index(terms.weight_index),
        *(term_count, source_count, len(grad_out), weight_count, channel_count),
        *(term_block, channel_block),
    )
    return products
