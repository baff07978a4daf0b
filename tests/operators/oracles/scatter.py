"""The oracles of the scatters, one element or one group at a time."""

from collections import Counter, defaultdict

import numpy as np

from tests.operators.oracles.rules import (
    Approximate,
    approximate_sum,
    get_compute_type,
    get_result_dtype,
    route_gradients,
    to_index_array,
)


def replace_size(shape, dim, size):
    shape = list(shape)
    shape[dim] = size
    return tuple(shape)


def _is_integer(*arrays):
    return all(array is None or array.dtype.kind in "iu" for array in arrays)


def _compute_sums(compute_expected, *terms):
    """Integers are added exactly, as Python's own, and floats to within the tolerance."""
    if not _is_integer(*terms):
        return approximate_sum(compute_expected, *terms)
    return compute_expected(
        *(None if term is None else term.astype(object) for term in terms)
    ).astype(int)


def _get_selection_type(src, out=None):
    if not _is_integer(src, out):
        return get_result_dtype(src, out)
    return src.dtype if out is None or out.dtype == src.dtype else np.int64


def _is_selected(value, best, reduction):
    """Return where `value` replaces `best`: if it is more extreme, or the first NaN."""
    is_better = value > best if reduction == "max" else value < best
    return ~np.isnan(best) & (np.isnan(value) | is_better)


def _reduce_members(values, members, reduction):
    """Return the reduction of each list of rows in `members`, and the selected rows or None."""
    shape = (len(members), *values.shape[1:])
    if reduction in ("max", "min"):
        out, argmax = np.zeros(shape, _get_selection_type(values)), np.full(shape, -1, np.int32)
        for group, rows in enumerate(members):
            for row in rows:
                is_selected = (argmax[group] < 0) | _is_selected(values[row], out[group], reduction)
                out[group] = np.where(is_selected, values[row], out[group])
                argmax[group] = np.where(is_selected, row, argmax[group])
        return out, argmax

    def compute_expected(values):
        out = np.zeros(shape, values.dtype)
        for group, rows in enumerate(members):
            out[group] = values[list(rows)].sum(axis=0)
            if reduction == "mean":
                out[group] /= max(len(rows), 1)
        return out

    return (approximate_sum if reduction == "mean" else _compute_sums)(
        compute_expected, values
    ), None


def unique_voxel(coors):
    cells = [tuple(row) for row in coors.tolist()]
    counts = Counter(cell for cell in cells if min(cell) >= 0)
    voxels = sorted(counts)
    return {
        "voxel_coors": to_index_array(voxels, coors.shape[1]),
        "point_to_voxel": to_index_array(
            [voxels.index(cell) if cell in counts else -1 for cell in cells]
        ),
        "count": to_index_array([counts[voxel] for voxel in voxels]),
        "rank": to_index_array(
            [cells[:row].count(cell) if cell in counts else -1 for row, cell in enumerate(cells)]
        ),
    }


def dynamic_scatter(feats, coors, *, reduce_type="max", return_argmax=False):
    voxels = unique_voxel(coors)
    del voxels["rank"]
    members = [np.flatnonzero(voxels["point_to_voxel"] == v) for v in range(len(voxels["count"]))]
    reduced, argmax = _reduce_members(feats, members, reduce_type)
    return {"voxel_feats": reduced, **voxels, "argmax": argmax if return_argmax else None}


def dynamic_scatter_grad(grad_voxel_feats, point_to_voxel, argmax=None, *, reduce_type="max"):
    def compute_expected(grad):
        if reduce_type == "max":
            return route_gradients(grad, argmax, len(point_to_voxel))
        out = np.zeros((len(point_to_voxel), grad.shape[1]))
        for voxel, values in enumerate(grad):
            is_member = point_to_voxel == voxel
            out[is_member] = values / (is_member.sum() if reduce_type == "mean" else 1)
        return out

    return {"grad_feats": approximate_sum(compute_expected, grad_voxel_feats)}


def segment_csr(src, ptr, *, reduce="sum"):
    out, argmax = _reduce_members(src, list(map(range, ptr[:-1], ptr[1:])), reduce)
    return {"out": out, "argmax": argmax}


def segment_csr_grad(grad_out, src, ptr, *, reduce="sum"):
    if reduce in ("max", "min"):
        argmax = segment_csr(src, ptr, reduce=reduce)["argmax"]
        gradient = scatter_max_grad(grad_out, argmax, size=len(src))["grad_in"]
    else:

        def compute_expected(grad):
            out = np.zeros(src.shape)
            for values, start, stop in zip(grad, ptr[:-1], ptr[1:], strict=True):
                out[start:stop] = values / (stop - start if reduce == "mean" else 1)
            return out

        gradient = approximate_sum(compute_expected, grad_out)
    return {"grad_src": gradient._replace(dtype=get_result_dtype(grad_out, src))}


def _list_moves(shape, index, dim):
    """Return each indexed position in a tensor of `shape`, with its position in the result."""
    dim %= len(shape)
    if index.ndim == 1:
        index = index.reshape((1,) * dim + index.shape)
    while index.ndim > dim + 1 and index.shape[-1] == 1:
        index = index[..., 0]
    index = np.broadcast_to(index, shape[: index.ndim])
    sources = [source for source in np.ndindex(index.shape) if index[source] >= 0]
    return [(source, replace_size(source, dim, int(index[source]))) for source in sources]


def _get_group_count(index, out, dim, dim_size):
    if out is not None:
        return out.shape[dim]
    return int(index.max(initial=-1)) + 1 if dim_size is None else dim_size


def _add_entries(src, index, out, dim, group_count):
    total = (
        np.zeros(replace_size(src.shape, dim, group_count), src.dtype)
        if out is None
        else out.copy()
    )
    for source, target in _list_moves(src.shape, index, dim):
        total[target] += src[source]
    return total


def _align_divisors(count, dim, ndim):
    """Return max(count, 1), shaped to broadcast against a result of `ndim` dimensions."""
    shape = (*((1,) * (dim % ndim) if count.ndim == 1 else ()), *count.shape)
    return np.maximum(count.astype(float), 1).reshape(shape + (1,) * (ndim - len(shape)))


def scatter_add(src, index, out=None, *, dim=0, dim_size=None):
    group_count = _get_group_count(index, out, dim, dim_size)

    def compute_expected(src, out):
        return _add_entries(src, index, out, dim, group_count)

    return {"out": _compute_sums(compute_expected, src, out)}


def scatter_mean(src, index, out=None, *, dim=0, dim_size=None):
    dim %= src.ndim
    group_count = _get_group_count(index, out, dim, dim_size)
    index_dim = 0 if index.ndim == 1 else dim
    count = _add_entries(np.ones(index.shape), index, None, index_dim, group_count)

    def compute_expected(src, out):
        return _add_entries(src, index, out, dim, group_count) / _align_divisors(
            count, dim, src.ndim
        )

    return {
        "out": approximate_sum(compute_expected, src, out),
        "count": count.astype(get_compute_type(src, out)),
    }


def _gather_entries(grad, index, dim):
    shape = replace_size(grad.shape, dim, index.shape[0 if index.ndim == 1 else dim % grad.ndim])
    out = np.zeros(shape)
    for source, target in _list_moves(shape, index, dim):
        out[source] = grad[target]
    return out


def scatter_add_grad(grad_out, index, *, dim=0):
    return {"grad_in": approximate_sum(lambda grad: _gather_entries(grad, index, dim), grad_out)}


def scatter_mean_grad(grad_out, index, count, *, dim=0):
    divisors = _align_divisors(count, dim, grad_out.ndim)
    return {
        "grad_in": approximate_sum(
            lambda grad: _gather_entries(grad / divisors, index, dim), grad_out
        )
    }


def scatter_out_grad(grad_out, count=None, argmax=None, *, dim=0):
    if count is None:
        return {"grad_in": approximate_sum(lambda grad: np.where(argmax < 0, grad, 0), grad_out)}
    divisors = _align_divisors(count, dim, grad_out.ndim)
    return {"grad_in": approximate_sum(lambda grad: grad / divisors, grad_out)}


def _select_entries(reduction, src, index, initial, dim, dim_size):
    dim %= src.ndim
    shape = replace_size(src.shape, dim, _get_group_count(index, initial, dim, dim_size))
    out, argmax = np.zeros(shape, _get_selection_type(src, initial)), np.full(shape, -1, np.int32)
    if initial is not None:
        out[:] = initial
    for source, target in _list_moves(src.shape, index, dim):
        is_first = (argmax[target] < 0) & (initial is None)
        is_selected = is_first | _is_selected(src[source], out[target], reduction)
        out[target] = np.where(is_selected, src[source], out[target])
        argmax[target] = np.where(is_selected, source[dim], argmax[target])
    return {"out": out, f"arg{reduction}": argmax}


def scatter_max(src, index, out=None, *, dim=0, dim_size=None):
    return _select_entries("max", src, index, out, dim, dim_size)


def scatter_min(src, index, out=None, *, dim=0, dim_size=None):
    return _select_entries("min", src, index, out, dim, dim_size)


def scatter_max_grad(grad_out, argmax, *, dim=0, size):
    def compute_expected(grad):
        out = np.zeros(replace_size(grad.shape, dim, size))
        for position in zip(*np.nonzero(argmax >= 0), strict=True):
            out[replace_size(position, dim, argmax[position])] += grad[position]
        return out

    return {"grad_in": approximate_sum(compute_expected, grad_out)}


def _map_groups(function, index, dim, *tensors):
    """Apply `function` to the stacked entries of each group, in float64. Other entries get 0."""
    members, out = defaultdict(list), np.zeros(tensors[0].shape)
    for source, target in _list_moves(out.shape, index, dim):
        members[target].append(source)
    for sources in members.values():
        key = tuple(zip(*sources, strict=True))
        out[key] = function(*(tensor[key].astype(float) for tensor in tensors))
    return out


def scatter_softmax(src, index, *, dim=0):
    def compute_softmax(values):
        weights = np.exp(values - values.max(axis=0))
        return weights / weights.sum(axis=0)

    exact, dtype = _map_groups(compute_softmax, index, dim, src), get_result_dtype(src)
    return {"out": Approximate(exact, (1e-12 if dtype == np.float64 else 1e-5) * exact, dtype)}


def scatter_softmax_grad(grad_out, out, index, *, dim=0):
    exact = _map_groups(lambda g, y: y * (g - (y * g).sum(axis=0)), index, dim, grad_out, out)
    magnitude = _map_groups(
        lambda g, y: y * (g + (y * g).sum(axis=0)), index, dim, abs(grad_out), abs(out)
    )
    dtype = get_result_dtype(grad_out, out)
    return {
        "grad_in": Approximate(exact, (1e-12 if dtype == np.float64 else 1e-5) * magnitude, dtype)
    }
