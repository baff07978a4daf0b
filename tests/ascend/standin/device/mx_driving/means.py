import math

import numpy as np

from mx_driving.binding import require, wrap_binding

CORES, BUFFER_BYTES = 40, 196352 - 4096


def _get_target_indices(index, dim):
    """Return each index element's position in the result. A negative index wraps around."""
    position = list(np.indices(index.shape))
    position[dim] = index
    return tuple(position)


@wrap_binding
def npu_scatter_mean(src, index, out, dim, size):
    dim += index.ndim * (dim < 0)
    require(dim < index.ndim and src.shape[: index.ndim] == index.shape, "index does not match src")
    if out is None:
        size = index.max() + 1 if size is None else size
        out = np.zeros((*src.shape[:dim], size, *src.shape[dim + 1 :]), np.float32)
    require(out.size, "the result is empty")
    count = np.zeros(out.shape[: index.ndim], np.float32)
    np.add.at(out, _get_target_indices(index, dim), np.nan_to_num(src))
    np.add.at(count, _get_target_indices(index, dim), 1)
    out /= np.maximum(count, 1).reshape(count.shape + (1,) * (src.ndim - index.ndim))
    has_tail = math.prod(src.shape[index.ndim :]) > 1
    return out, count if has_tail else np.maximum(count, 1).reshape(out.shape)


@wrap_binding
def npu_scatter_mean_grad(grad, index, count, dim):
    require(grad.dtype == np.float32 and index.dtype == np.int32, "expected float32 and int32")
    dim %= index.ndim
    require(count.shape == grad.shape[: index.ndim], "count does not match grad_out")
    require(np.array_equal(np.delete(count.shape, dim), np.delete(index.shape, dim)), "bad index")
    with np.errstate(all="ignore"):
        scaled_grad = grad / count.reshape(count.shape + (1,) * (grad.ndim - count.ndim))
    full = scaled_grad[_get_target_indices(index, dim)]
    if (tail := full.size // index.size) == 1:
        return full
    written = np.zeros(index.size, bool)
    for start, length in _list_row_ranges(index.size, tail):
        written[start : start + length] = True
    return np.where(written[:, None], full.reshape(-1, tail), np.float32(0)).reshape(full.shape)


def _list_row_ranges(lines, tail):
    """Yield the (start, length) row ranges that the cores write."""
    if lines <= 8:
        yield 0, lines
        return
    rows_per_core = max(math.ceil(lines / CORES), 4)
    cores = math.ceil(lines / rows_per_core)
    if tail % 8 == 0 and tail < 512:
        step = min(rows_per_core, (BUFFER_BYTES - 8 * tail) // 4 // (tail + 1))
    else:
        step = min(rows_per_core, (BUFFER_BYTES - 8 * min(math.ceil(tail / 8) * 8, 2048)) // 4)
    first = 0
    for core in range(cores):
        is_small_core = core >= lines - (rows_per_core - 1) * cores
        tasks, last = math.ceil(rows_per_core / step), (rows_per_core - 1) % step + 1
        if is_small_core and last == 1:
            tasks -= 1
        elif is_small_core:
            last -= 1
        for task in range(tasks):
            yield first + task * step, last if task == tasks - 1 else step
        first += rows_per_core - is_small_core
