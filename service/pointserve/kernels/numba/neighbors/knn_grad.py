"""The gradients of squared distances. One thread sums them, in the order of the queries."""

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.kernels.numba.jit import kernel
from pointserve.kernels.numba.jit.simd import load, store
from pointserve.kernels.numba.neighbors.resumable import WORK_PER_CHECKPOINT
from pointserve.operators.neighbors.primitives import search


@search.compute_distance_gradients.register("numba")
def compute_distance_gradients(
    run: Run, grad_out: Array, x: Array, y: Array, indices: Array
) -> tuple[Array, Array]:
    sums_x, grad_y = run.zeros(x.shape, np.float64), run.empty(y.shape, y.dtype)
    run.reserve(x.shape, x.dtype)
    tile_size = WORK_PER_CHECKPOINT // (indices.shape[1] * x.shape[1] + 1) + 1
    arguments = grad_out, x, y, indices, sums_x, grad_y
    run.tiles("accumulate", len(y), tile_size, _accumulate_gradients, *arguments, serial=True)
    return sums_x.astype(x.dtype, copy=False), grad_y


@kernel
def _accumulate_gradients(
    start: int,
    stop: int,
    grad_out: Array,
    x: Array,
    y: Array,
    indices: Array,
    sums_x: Array,
    grad_y: Array,
) -> None:
    dims, k = x.shape[1], indices.shape[1]
    for query in range(start, stop):
        for d in range(dims):
            value, total = np.float64(load(y, query * dims + d)), 0.0
            for edge in range(query * k, query * k + k):
                row = load(indices, edge)
                if row >= 0:
                    term = 2 * (load(x, row * dims + d) - value) * load(grad_out, edge)
                    store(sums_x, row * dims + d, load(sums_x, row * dims + d) + term)
                    total -= term
            store(grad_y, query * dims + d, total)
