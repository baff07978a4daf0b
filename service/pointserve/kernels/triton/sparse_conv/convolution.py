"""The convolution, as an output-stationary implicit GEMM."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.triton.launch import allocate, launch, register_kernel
from pointserve.kernels.triton.sparse_conv.products import (
    accumulate_product,
    choose_convolution_blocks,
    get_precision,
)
from pointserve.kernels.triton.sparse_conv.schedules import get_tiles
from pointserve.operators.sparse_conv import primitives

# Sorting the rows is estimated to save time above this many multiply-adds over all taps.
_MIN_WORK_TO_SORT = {"half": 1 << 33, "tf32": 1 << 32, "ieee": 1 << 29, "double": 1 << 27}


@triton.jit
def _sum_steps(
    operands,
    out_rows,
    column,
    tile_taps,
    tile_inputs,
    flip_taps: tl.constexpr,
    precision: tl.constexpr,
    input_block: tl.constexpr,
    input_block_count: tl.constexpr,
    mask_products: tl.constexpr,
):
    """Return the channels `column` of a tile's rows, without the bias.

    An absent input is a row of zeros. With `mask_products`, its product is discarded too.
    """
    features, weight, tap_count, c_in, c_out, tap_stride, input_stride, output_stride = operands
    tile_size: tl.constexpr = out_rows.shape[0]
    dtype: tl.constexpr = tl.float64 if precision == "double" else tl.float32
    total = tl.zeros([tile_size, column.shape[0]], dtype)
    step_count = 1 if tile_taps is None else tl.load(tile_taps)
    # A single loop over the steps and the channel blocks, which the compiler pipelines.
    for index in tl.range(step_count * input_block_count, num_stages=1 if mask_products else None):
        channel = index % input_block_count * input_block + tl.arange(0, input_block)
        offsets = channel.to(tl.int64)[:, None] * input_stride + column[None, :] * output_stride
        if tile_taps is None:
            rows = out_rows
        else:
            step = tl.cast(index // input_block_count, tl.int64)
            rows = tl.load(tile_inputs + step * tile_size + tl.arange(0, tile_size)).to(tl.int64)
            tap = tl.load(tile_taps + 1 + step).to(tl.int64)
            offsets += (tap_count - 1 - tap if flip_taps else tap) * tap_stride
        mask = (rows >= 0)[:, None] & (channel < c_in)[None, :]
        left = tl.load(features + rows[:, None] * c_in + channel[None, :], mask, other=0)
        right = tl.load(weight + offsets, (channel < c_in)[:, None] & (column < c_out)[None, :], 0)
        updated = accumulate_product(total, left, right, precision)
        total = tl.where((rows >= 0)[:, None], updated, total) if mask_products else updated
    return total


@triton.jit
def _store_block(out, total, bias, out_rows, column, c_out):
    if bias is not None:
        total += tl.load(bias + column, column < c_out, other=0).to(total.dtype)[None, :]
    mask = (out_rows >= 0)[:, None] & (column < c_out)[None, :]
    tl.store(out + out_rows[:, None] * c_out + column[None, :], total, mask)


@triton.jit(do_not_specialize=["row_count"])
def _convolve_kernel(
    features,
    weight,
    bias,
    out,
    tile_taps,
    tile_inputs,
    tile_outputs,
    row_count,
    tap_count,
    c_in: tl.constexpr,
    c_out: tl.constexpr,
    tap_stride: tl.constexpr,
    input_stride: tl.constexpr,
    output_stride: tl.constexpr,
    flip_taps: tl.constexpr,
    precision: tl.constexpr,
    tile_size: tl.constexpr,
    input_block: tl.constexpr,
    output_block: tl.constexpr,
    input_block_count: tl.constexpr,
):
    """Compute one block of channels of one tile. Without `tile_taps`, each row reads itself."""
    output_block_count = tl.cdiv(c_out, output_block)
    tile = (tl.program_id(0) // output_block_count).to(tl.int64)
    first_column = (tl.program_id(0) % output_block_count).to(tl.int64) * output_block
    position = tile * tile_size + tl.arange(0, tile_size)
    if tile_taps is None:
        out_rows = tl.where(position < row_count, position, -1)
    else:
        out_rows = tl.load(tile_outputs + position).to(tl.int64)
        tile_taps += tile * (tap_count + 1)
        tile_inputs += tile * tap_count * tile_size

    operands = features, weight, tap_count, c_in, c_out, tap_stride, input_stride, output_stride
    column = first_column + tl.arange(0, output_block)
    total = _sum_steps(
        operands,
        out_rows,
        column,
        tile_taps,
        tile_inputs,
        flip_taps,
        precision,
        input_block,
        input_block_count,
        False,
    )
    _store_block(out, total, bias, out_rows, column, c_out)

    # A NaN may be an absent input's zero times a weight that is not finite. Such a tile is computed
    # again with masked products, 16 channels at a time so that this needs no further registers.
    if tile_taps is not None:  # noqa: SIM102
        if tl.max((total != total).to(tl.int32)) > 0:
            tl.debug_barrier()
            for offset in range(0, output_block, 16):
                part = first_column + offset + tl.arange(0, 16)
                masked = _sum_steps(
                    operands,
                    out_rows,
                    part,
                    tile_taps,
                    tile_inputs,
                    flip_taps,
                    precision,
                    input_block,
                    input_block_count,
                    True,
                )
                _store_block(out, masked, bias, out_rows, part, c_out)


@register_kernel(primitives.convolve, accepts_half=True)
def convolve(
    run: Run,
    features: Tensor,
    kernel_map: Any,
    weight: Tensor,
    bias: Tensor | None,
    flip_taps: bool = False,
) -> Tensor:
    tap_count, c_in, c_out = weight.shape
    row_count = (features if kernel_map is None else kernel_map.output_rows).shape[0]
    out = allocate(run, (row_count, c_out), features.dtype)
    if not (row_count and c_out):
        return out
    precision = get_precision(run, features.dtype)
    blocks = choose_convolution_blocks(precision, c_in, c_out)
    tiles: tuple[Tensor | None, ...] = (None, None, None)
    if kernel_map is not None:
        work = row_count * tap_count * max(c_in, blocks.inputs) * max(c_out, blocks.outputs)
        sort_by_mask = tap_count > 1 and work >= _MIN_WORK_TO_SORT[precision]
        tiles = get_tiles(run, kernel_map, blocks.rows, sort_by_mask)
    launch(
        run,
        _convolve_kernel,
        ceil_div(row_count, blocks.rows) * blocks.rows * ceil_div(c_out, blocks.outputs),
        blocks.rows,
        *(features.contiguous(), weight, bias if bias is None else bias.contiguous(), out, *tiles),
        *(row_count, tap_count, c_in, c_out, *weight.stride(), flip_taps, precision),
        *(blocks.rows, blocks.inputs, blocks.outputs, ceil_div(max(c_in, 1), blocks.inputs)),
        num_warps=blocks.warp_count,
        num_stages=blocks.stage_count,
        enable_fp_fusion=True,
    )
    return out
