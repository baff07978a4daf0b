"""The matrix products of a convolution and of its gradients."""

from collections.abc import Iterator

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.core.tiling import ceil_div, choose_numpy_tile_size
from pointserve.operators.sparse_conv.primitives.kernel_maps import (
    KernelMap,
    create_identity_map,
    run_per_tap,
)

# NumPy has a fixed cost per row, so narrower rows are merged to this width before they are summed.
_MIN_SUMMED_WIDTH = 256


@Primitive
def convolve(
    run: Run,
    features: Array,
    kernel_map: KernelMap | None,
    weight: Array,
    bias: Array | None,
    flip_taps: bool = False,
) -> Array:
    """Return `bias` plus the sum over the taps of each output's input times `weight` [K,Cin,Cout].

    Without a kernel map, K is 1 and each row reads itself. With `flip_taps`, tap t uses
    `weight[K - 1 - t]`. `weight` may be a strided view.
    """
    kernel_map = kernel_map or create_identity_map(run, len(features))
    weight = weight[::-1] if flip_taps else weight
    out = run.zeros((len(kernel_map.output_rows), weight.shape[2]), features.dtype)
    if bias is not None:
        out += bias

    def add_tap(tap: int) -> None:
        for inputs, outputs in _iterate_pairs(run, kernel_map, tap, sum(weight.shape[1:])):
            out[outputs] += features[inputs] @ weight[tap]

    run_per_tap(run, "multiply", len(weight), add_tap)
    return out


@Primitive
def compute_weight_gradient(
    run: Run, features: Array, kernel_map: KernelMap, grad_out: Array
) -> Array:
    """Return [K,Cin,Cout]: per tap, the sum of the outer products of its inputs and outputs."""
    shape = (len(kernel_map.table), features.shape[1], grad_out.shape[1])
    out = run.zeros(shape, features.dtype)

    def fill_tap(tap: int) -> None:
        for inputs, outputs in _iterate_pairs(run, kernel_map, tap, sum(shape[1:])):
            out[tap] += features[inputs].T @ grad_out[outputs]

    run_per_tap(run, "outer_products", len(out), fill_tap)
    return out


@Primitive
def compute_bias_gradient(run: Run, grad_out: Array) -> Array:
    """Return the column sums of `grad_out`, accumulated in float64."""
    width = grad_out.shape[1]
    merged_count = ceil_div(_MIN_SUMMED_WIDTH, width or 1)

    def sum_rows(start: int, stop: int) -> Array:
        middle = stop - (stop - start) % merged_count
        merged = grad_out[start:middle].reshape(
            (middle - start) // merged_count, merged_count * width
        )
        with np.errstate(all="ignore"):
            sums = merged.sum(axis=0, dtype=np.float64).reshape(merged_count, width)
            sums[: stop - middle] += grad_out[middle:stop]
            return sums.sum(axis=0)

    partial_sums = run.distribute_tasks("bias", len(grad_out), width, sum_rows)
    return sum(partial_sums, run.zeros(width, np.float64)).astype(grad_out.dtype)


def _iterate_pairs(
    run: Run, kernel_map: KernelMap, tap: int, channel_count: int
) -> Iterator[tuple[Array, Array]]:
    """Yield the input rows and the output rows that `tap` connects, one block at a time."""
    inputs, block_size = kernel_map.table[tap], choose_numpy_tile_size(channel_count)
    for start in range(0, len(inputs), block_size):
        run.checkpoint()
        outputs = start + np.flatnonzero(inputs[start : start + block_size] >= 0)
        yield kernel_map.input_rows[inputs[outputs]], kernel_map.output_rows[outputs]
