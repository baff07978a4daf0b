"""The GEMM microkernels, which add scalars times panels to sums that they keep in registers.

A panel is a few cache lines of a row. The dense microkernel loads each panel once for six rows of
sums. The sparse one has a single row, and skips the scalars that are zero. Both add their terms in
the same order, so neither the microkernel nor the panel width affects a sum.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div
from pointserve.kernels.numba.jit import inline
from pointserve.kernels.numba.jit.simd import (
    HAS_AVX512,
    LINE_BYTES,
    create_line_loader,
    find_lowest_bit,
    fma,
    load,
    prefetch,
    store,
)

# Six rows take 12 of AVX2's 16 registers at one line, and 24 of AVX-512's 32 at four lines.
DENSE_ROWS = 6
_DENSE_LINES = (4, 2, 1) if HAS_AVX512 else (1,)
# The steps of one call of the sparse microkernel: one per bit of its mask.
MASK_BITS = 64
WIDTH_64 = (0,) * MASK_BITS
_REGISTERS_PER_LINE = 1 if HAS_AVX512 else 2
_SPARSE_LINES = tuple(registers // _REGISTERS_PER_LINE for registers in (8, 6, 4))
# Costs are counted in multiply-adds of one register. The sparse microkernel adds this much to each
# step, for its scalar, and to each row, for its sums and for the mispredicted end of its loop.
_SPARSE_STEP_COST, _SPARSE_ROW_COST = 2, 64
# The cost per feature of finding the nonzeros, which all taps share.
_MASK_COST = 2
_SAMPLED_ROWS = 64
_NS_PER_FINITE_CHECK = 0.2


class PanelLayout(NamedTuple):
    """A row is split into `panel_count` panels of `width` channels, the last of which is padded."""

    panel_count: int
    width: int
    is_sparse: bool


def choose_panel_layout(run: Run, features: Array, operand: Array, tap_count: int) -> PanelLayout:
    """Return the fastest layout for products of scalars of `features` and rows of `operand`."""
    line_width = LINE_BYTES // operand.itemsize
    line_count = ceil_div(operand.shape[-1], line_width)
    max_sparse_cost = line_count * _REGISTERS_PER_LINE - _MASK_COST / tap_count
    row_cost = _SPARSE_ROW_COST / min(features.shape[1] or 1, MASK_BITS)

    def estimate_sparse_cost(lines: int, density: float) -> float:
        step_cost = lines * _REGISTERS_PER_LINE + _SPARSE_STEP_COST
        return ceil_div(line_count, lines) * (density * step_cost + row_cost)

    if features.size and row_cost < max_sparse_cost:
        sample = features[:: ceil_div(len(features), _SAMPLED_ROWS)]
        density = np.count_nonzero(sample != 0) / sample.size
        cost, lines = min((estimate_sparse_cost(lines, density), lines) for lines in _SPARSE_LINES)
        # Zero times infinity is NaN, so such a product must not be skipped.
        if cost < max_sparse_cost and _is_finite(run, operand):
            return PanelLayout(ceil_div(line_count, lines), lines * line_width, True)
    lines = next(lines for lines in _DENSE_LINES if line_count % lines == 0)
    return PanelLayout(line_count // lines, lines * line_width, False)


def _is_finite(run: Run, array: Array) -> bool:
    def check_tile(start: int, stop: int) -> bool:
        return bool(np.isfinite(array[start:stop]).all())

    run.reserve(array.shape, np.bool_)
    ns_per_row = _NS_PER_FINITE_CHECK * array[:1].size
    return all(run.distribute_tasks("finite", len(array), ns_per_row, check_tile))


@inline
def load_row_offsets(offsets: Array, index: int, addend: int) -> tuple[int, ...]:
    """Return `offsets[index : index + DENSE_ROWS] + addend` as a tuple."""
    return (
        load(offsets, index) + addend,
        load(offsets, index + 1) + addend,
        load(offsets, index + 2) + addend,
        load(offsets, index + 3) + addend,
        load(offsets, index + 4) + addend,
        load(offsets, index + 5) + addend,
    )


@inline
def compute_row_offsets(first: int, stride: int) -> tuple[int, ...]:
    """Return `first + row * stride` for each row of the dense microkernel."""
    return (
        first,
        first + stride,
        first + 2 * stride,
        first + 3 * stride,
        first + 4 * stride,
        first + 5 * stride,
    )


def _create_dense_microkernel(line_count: int) -> Callable[..., None]:
    load_panel = create_line_loader(line_count)

    def add_dense_products(
        sums: Array, targets: Any, scalars: Array, sources: Any, panels: Array, steps: Any
    ) -> None:
        step_count, scalar_stride, panel_offset, panel_width = steps
        a, b = load_panel(sums, targets[0]), load_panel(sums, targets[1])
        c, d = load_panel(sums, targets[2]), load_panel(sums, targets[3])
        e, f = load_panel(sums, targets[4]), load_panel(sums, targets[5])
        for i in range(step_count):
            panel, offset = load_panel(panels, panel_offset + i * panel_width), i * scalar_stride
            a = fma(load(scalars, sources[0] + offset), panel, a)
            b = fma(load(scalars, sources[1] + offset), panel, b)
            c = fma(load(scalars, sources[2] + offset), panel, c)
            d = fma(load(scalars, sources[3] + offset), panel, d)
            e = fma(load(scalars, sources[4] + offset), panel, e)
            f = fma(load(scalars, sources[5] + offset), panel, f)
        store(sums, targets[0], a)
        store(sums, targets[1], b)
        store(sums, targets[2], c)
        store(sums, targets[3], d)
        store(sums, targets[4], e)
        store(sums, targets[5], f)

    add_dense_products.__qualname__ += f"_{line_count}"
    return inline(add_dense_products)


def _create_sparse_microkernel(line_count: int) -> Callable[..., None]:
    # Two vectors, since LLVM keeps one in registers only if its length is a power of two.
    head_lines = 1 << (line_count - 1).bit_length() - 1
    load_head, load_tail = map(create_line_loader, (head_lines, line_count - head_lines))

    def add_sparse_products(
        sums: Array, rows: Array, scalars: Array, lookahead: Any, panels: Array, steps: Any
    ) -> None:
        row_count, scalar_stride, panel_offset, _, column = steps
        inputs, outputs, pairs, first_pair = lookahead
        line_width, capacity = LINE_BYTES // sums.itemsize, rows.shape[1]
        head_width = head_lines * line_width
        for row in range(row_count):
            upcoming = load(pairs, pairs.shape[1] + first_pair + row)
            for line in range(MASK_BITS // line_width):
                prefetch(inputs, upcoming + line * line_width)
            upcoming = load(pairs, first_pair + row) + column
            for line in range(line_count):
                prefetch(outputs, upcoming + line * line_width)
            # The next panels, which a convolution reads for its next chunk of channels or tap.
            prefetch(panels, panel_offset + (MASK_BITS * line_count + row) * line_width)
            target, source = load(rows, row) + column, load(rows, capacity + row)
            mask = load(rows, 2 * capacity + row)
            head, tail = load_head(sums, target), load_tail(sums, target + head_width)
            while mask:
                i = find_lowest_bit(mask)
                mask &= mask - 1
                scalar = load(scalars, source + i * scalar_stride)
                offset = panel_offset + i * line_count * line_width
                head = fma(scalar, load_head(panels, offset), head)
                tail = fma(scalar, load_tail(panels, offset + head_width), tail)
            store(sums, target, head)
            store(sums, target + head_width, tail)

    add_sparse_products.__qualname__ += f"_{line_count}"
    return inline(add_sparse_products)


def _create_dispatcher(
    create_microkernel: Callable[[int], Callable[..., None]], line_counts: tuple[int, ...]
) -> Callable[..., None]:
    """Return a function that runs the microkernel whose line count fits the panel width."""
    first = create_microkernel(line_counts[0])
    if len(line_counts) == 1:
        return first
    second, third = map(create_microkernel, line_counts[1:])
    first_bytes, second_bytes = (line_count * LINE_BYTES for line_count in line_counts[:2])

    def dispatch(
        sums: Array, targets: Any, scalars: Array, sources: Any, panels: Array, steps: Any
    ) -> None:
        panel_bytes = steps[3] * sums.itemsize
        if panel_bytes == first_bytes:
            first(sums, targets, scalars, sources, panels, steps)
        elif panel_bytes == second_bytes:
            second(sums, targets, scalars, sources, panels, steps)
        else:
            third(sums, targets, scalars, sources, panels, steps)

    dispatch.__qualname__ += create_microkernel.__name__
    return inline(dispatch)


# With `steps` = (step_count, scalar_stride, panel_offset, panel_width), step i adds
# `scalars[sources[r] + i * scalar_stride] * panels[panel_offset + i * panel_width :]` to
# `sums[targets[r] :]`, for each row r.
run_dense_microkernel = _create_dispatcher(_create_dense_microkernel, _DENSE_LINES)
# With `steps` = (row_count, scalar_stride, panel_offset, panel_width, column), each of the first
# `row_count` entries (target, source, mask) of `rows` [3,*] adds step i to
# `sums[target + column :]` if bit i of its mask is set. With `lookahead` = (inputs, outputs, pairs,
# first_pair), entry r prefetches `outputs` and `inputs` at the offsets `pairs[:2, first_pair + r]`.
run_sparse_microkernel = _create_dispatcher(_create_sparse_microkernel, _SPARSE_LINES)
