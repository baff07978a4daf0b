"""The gradients of the weight and of the bias, summed in an order that depends only on shapes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.triton.launch import allocate, launch, register_kernel, reserve
from pointserve.kernels.triton.sparse_conv.products import (
    accumulate_product,
    choose_gradient_blocks,
    get_precision,
)
from pointserve.kernels.triton.sparse_conv.schedules import get_pair_lists
from pointserve.operators.sparse_conv import primitives

# The limits on the splits of a weight gradient: enough programs to fill a GPU, and few elements in
# the partial sums.
_MAX_PROGRAM_COUNT = 4096
_MAX_PARTIAL_ELEMENTS = 1 << 23


@triton.jit(do_not_specialize=["chunk_count", "split_count"])
def _sum_outer_products_kernel(
    features,
    grad_out,
    partial_sums,
    counts,
    pair_inputs,
    pair_outputs,
    chunk_count,
    split_count,
    capacity,
    tap_count,
    c_in: tl.constexpr,
    c_out: tl.constexpr,
    precision: tl.constexpr,
    pair_block: tl.constexpr,
    input_block: tl.constexpr,
    output_block: tl.constexpr,
):
    """Compute one block of `partial_sums[split, tap]`, from every `split_count`-th chunk."""
    input_block_count, output_block_count = tl.cdiv(c_in, input_block), tl.cdiv(c_out, output_block)
    column = tl.program_id(0) % output_block_count * output_block + tl.arange(0, output_block)
    program = tl.program_id(0) // output_block_count
    channel = program % input_block_count * input_block + tl.arange(0, input_block)
    matrix = program // input_block_count

    total = tl.zeros([input_block, output_block], partial_sums.dtype.element_ty)
    for chunk in range(matrix // tap_count, chunk_count, split_count):
        pair_list = tl.cast(chunk, tl.int64) * tap_count + matrix % tap_count
        count = tl.load(counts + pair_list)
        for start in range(0, count, pair_block):
            pair = start + tl.arange(0, pair_block)
            # Entries past `count` are uninitialized, and masked in the loads that use them.
            inputs = tl.load(pair_inputs + pair_list * capacity + pair, pair < capacity)
            outputs = tl.load(pair_outputs + pair_list * capacity + pair, pair < capacity)
            pointers = features + inputs.to(tl.int64)[:, None] * c_in + channel[None, :]
            left = tl.load(pointers, (pair < count)[:, None] & (channel < c_in)[None, :], other=0)
            pointers = grad_out + outputs.to(tl.int64)[:, None] * c_out + column[None, :]
            right = tl.load(pointers, (pair < count)[:, None] & (column < c_out)[None, :], other=0)
            total = accumulate_product(total, tl.trans(left), right, precision)

    offsets = (matrix.to(tl.int64) * c_in + channel)[:, None] * c_out + column[None, :]
    tl.store(partial_sums + offsets, total, (channel < c_in)[:, None] & (column < c_out)[None, :])


@register_kernel(primitives.compute_weight_gradient, accepts_half=True)
def compute_weight_gradient(
    run: Run, features: Tensor, kernel_map: Any, grad_out: Tensor
) -> Tensor:
    lists = get_pair_lists(run, kernel_map)
    chunk_count, tap_count, capacity = lists.input_rows.shape
    c_in, c_out = features.shape[1], grad_out.shape[1]
    precision = get_precision(run, features.dtype)
    blocks = choose_gradient_blocks(precision, c_in, c_out)
    block_count = tap_count * ceil_div(c_in, blocks.inputs) * ceil_div(c_out, blocks.outputs)
    split_count = min(
        chunk_count,
        ceil_div(_MAX_PROGRAM_COUNT, max(block_count, 1)),
        ceil_div(_MAX_PARTIAL_ELEMENTS, max(tap_count * c_in * c_out, 1)),
    )
    dtype = torch.float64 if precision == "double" else torch.float32
    partial_sums = allocate(run, (split_count, tap_count, c_in, c_out), dtype)
    launch(
        run,
        _sum_outer_products_kernel,
        split_count * block_count,
        1,
        *(features.contiguous(), grad_out.contiguous(), partial_sums, *lists),
        *(chunk_count, split_count, capacity, tap_count, c_in, c_out, precision),
        *(blocks.rows, blocks.inputs, blocks.outputs),
        num_warps=blocks.warp_count,
        num_stages=blocks.stage_count,
        enable_fp_fusion=True,
    )
    reserve(run, (tap_count, c_in, c_out), dtype)
    return partial_sums.sum(0)


@register_kernel(primitives.compute_bias_gradient, accepts_half=True)
def compute_bias_gradient(run: Run, grad_out: Tensor) -> Tensor:
    if grad_out.dtype is not torch.float32:
        return grad_out.sum(0, dtype=torch.promote_types(grad_out.dtype, torch.float32))
    reserve(run, grad_out.shape, torch.float64)
    return grad_out.sum(0, dtype=torch.float64).float()
