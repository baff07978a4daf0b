"""Sparse convolution by loops over the connections, for any number of spatial axes."""

import math
from collections import defaultdict
from itertools import product

import numpy as np

from tests.operators.oracles import rules
from tests.operators.oracles.rules import approximate_sum, get_result_dtype


def expand_per_axis(sites, *attributes):
    """Return one tuple of the attributes' values per spatial axis of `sites`."""
    return np.column_stack([np.broadcast_to(a, sites.shape[1] - 1) for a in attributes]).tolist()


def _iterate_connections(sites, *geometry):
    """Yield (row, tap, output site) where c + p - d * dilation = o * s, on an unbounded grid."""
    axes = expand_per_axis(sites, *geometry)
    for row, (batch, *site) in enumerate(sites.tolist()):
        steps = [
            [(d, (c + p - d * gap) // s) for d in range(k) if (c + p - d * gap) % s == 0]
            for c, (k, s, p, gap) in zip(site, axes, strict=True)
        ]
        for choice in product(*steps):
            tap, output = zip(*choice, strict=True)
            yield row, tap, (batch, *output)


def _list_pairs(sites, outputs, *geometry):
    """Return (row of `sites`, tap, row of `outputs`) for each connection. Both may repeat."""
    rows_by_site = defaultdict(list)
    for row, site in enumerate(outputs.tolist()):
        rows_by_site[tuple(site)].append(row)
    connections = _iterate_connections(sites, *geometry)
    return [(row, tap, target) for row, tap, site in connections for target in rows_by_site[site]]


def _sort_sites_in_grid(sites, grid):
    inside = [s for s in set(sites) if all(0 <= c < n for c, n in zip(s[1:], grid, strict=True))]
    return rules.to_index_array(sorted(inside), len(grid) + 1)


def compute_strided_outputs(sites, spatial_shape, kernel, stride=1, padding=0, dilation=1):
    geometry = kernel, stride, padding, dilation
    grid = [
        (size + 2 * p - gap * (k - 1) - 1) // s + 1
        for size, k, s, p, gap in expand_per_axis(sites, spatial_shape, *geometry)
    ]
    return _sort_sites_in_grid([site for *_, site in _iterate_connections(sites, *geometry)], grid)


def compute_transposed_outputs(
    sites, spatial_shape, kernel, stride=1, padding=0, dilation=1, output_padding=0
):
    axes = expand_per_axis(sites, spatial_shape, output_padding, kernel, stride, padding, dilation)
    grid = [(n - 1) * s - 2 * p + gap * (k - 1) + 1 + extra for n, extra, k, s, p, gap in axes]
    outputs = []
    for batch, *site in sites.tolist():
        steps = [
            [c * s - p + d * gap for d in range(k)]
            for c, (*_, k, s, p, gap) in zip(site, axes, strict=True)
        ]
        outputs += product([batch], *steps)
    return _sort_sites_in_grid(outputs, grid)


# Each `_connect_*` returns the pairs and the output sites. They ignore `allow_duplicates`.


def _connect_strided(indices, kernel, spatial_shape, stride=1, padding=0, dilation=1, **_):
    geometry = kernel, stride, padding, dilation
    outputs = compute_strided_outputs(indices, spatial_shape, *geometry)
    return _list_pairs(indices, outputs, *geometry), outputs


def _connect_submanifold(indices, kernel, dilation=1, **_):
    center, sites = tuple(k // 2 for k in kernel), indices.tolist()
    pairs = [
        (source, tap, target)
        for source, tap, target in _list_pairs(
            indices, indices, kernel, 1, np.multiply(center, dilation), dilation
        )
        if source == (target if tap == center else sites.index(sites[source]))
    ]
    return pairs, indices


def _connect_inverse(indices, kernel, out_indices, stride=1, padding=0, dilation=1, **_):
    strided = _list_pairs(out_indices, indices, kernel, stride, padding, dilation)
    return [(coarse, tap, fine) for fine, tap, coarse in strided], out_indices


def _connect_transposed(indices, kernel, spatial_shape, allow_duplicates=False, **geometry):
    outputs = compute_transposed_outputs(indices, spatial_shape, kernel, **geometry)
    return _connect_inverse(indices, kernel, outputs, **geometry)


def sparse_conv3d_rulebook(indices, *, kernel_size, **attributes):
    kernel = np.broadcast_to(kernel_size, indices.shape[1] - 1).tolist()
    pairs, outputs = _connect_strided(indices, kernel, **attributes)
    groups = [-1] * (len(indices) * math.prod(kernel))
    for row, tap, output in pairs:
        groups[np.ravel_multi_index((row, *tap), (len(indices), *kernel))] = output
    ends = np.searchsorted(sorted(groups), range(len(outputs) + 1))
    slots = sorted(range(len(groups)), key=lambda slot: (groups[slot], slot))
    return {
        "out_indices": outputs,
        "unique_indices_offset": rules.to_index_array(ends),
        "sorted_idx_to_former_indices": rules.to_index_array(slots),
    }


def sparse_inverse_conv3d_img2col(
    features, unique_indices_offset, sorted_idx_to_former_indices, *, kernel_size
):
    ends, slots = unique_indices_offset, sorted_idx_to_former_indices
    tap_count = kernel_size**3 if isinstance(kernel_size, int) else math.prod(kernel_size)
    buffer = np.zeros((len(slots), features.shape[1]), get_result_dtype(features))
    for group, row in enumerate(features):
        for slot in slots[ends[group] : ends[group + 1]]:
            if slot >= 0:
                buffer[slot] = row
    return {"img2col": buffer.reshape(len(slots) // tap_count, tap_count * features.shape[1])}


def _convolve(connect, features, indices, weight, bias=None, **attributes):
    pairs, outputs = connect(indices, weight.shape[:-2], **attributes)

    def compute_output(features, weight, bias):
        out = np.zeros((len(outputs), weight.shape[-1])) + (0 if bias is None else bias)
        for source, tap, target in pairs:
            out[target] += features[source] @ weight[tap]
        return out

    return {"features": approximate_sum(compute_output, features, weight, bias), "indices": outputs}


def _compute_gradients(connect, grad_out, features, indices, weight, **attributes):
    pairs, _ = connect(indices, weight.shape[:-2], **attributes)

    def compute_input_gradient(grad, features, weight):
        out = np.zeros(features.shape)
        for source, tap, target in pairs:
            out[source] += weight[tap] @ grad[target]
        return out

    def compute_weight_gradient(grad, features, weight):
        out = np.zeros(weight.shape)
        for source, tap, target in pairs:
            out[tap] += features[source, :, None] * grad[target]
        return out

    return {
        "grad_features": approximate_sum(compute_input_gradient, grad_out, features, weight),
        "grad_weight": approximate_sum(compute_weight_gradient, grad_out, features, weight),
        "grad_bias": approximate_sum(lambda grad, *_: grad.sum(axis=0), grad_out, features, weight),
    }


def sparse_conv3d(**arguments):
    return _convolve(_connect_strided, **arguments)


def subm_conv3d(**arguments):
    return {"features": _convolve(_connect_submanifold, **arguments)["features"]}


def sparse_inverse_conv3d(**arguments):
    return {"features": _convolve(_connect_inverse, **arguments)["features"]}


def sparse_conv_transpose3d(**arguments):
    return _convolve(_connect_transposed, **arguments)


def sparse_conv3d_grad(**arguments):
    return _compute_gradients(_connect_strided, **arguments)


def subm_conv3d_grad(**arguments):
    return _compute_gradients(_connect_submanifold, **arguments)


def sparse_inverse_conv3d_grad(**arguments):
    return _compute_gradients(_connect_inverse, **arguments)


def sparse_conv_transpose3d_grad(**arguments):
    return _compute_gradients(_connect_transposed, **arguments)


def _list_windows(indices, kernel_size, **attributes):
    """Return each output's input rows in ascending order, and the output sites."""
    pairs, outputs = _connect_strided(indices, kernel_size, **attributes)
    windows = [[] for _ in outputs]
    for row, _, output in pairs:
        windows[output].append(row)
    return windows, outputs


def sparse_pool3d(features, indices, *, mode, **attributes):
    windows, outputs = _list_windows(indices, **attributes)
    pooled, _ = rules.reduce_members(features, windows, "max" if mode == "max" else "mean")
    return {"features": pooled, "indices": outputs}


def sparse_pool3d_grad(grad_out, features, indices, *, mode, **attributes):
    windows, _ = _list_windows(indices, **attributes)
    _, argmax = rules.reduce_members(features, windows, "max")

    def compute_gradient(grad, _):
        if mode == "max":
            return rules.route_gradients(grad, argmax, len(features))
        out = np.zeros(features.shape)
        for values, rows in zip(grad, windows, strict=True):
            out[rows] += values / len(rows)
        return out

    return {"grad_features": approximate_sum(compute_gradient, grad_out, features)}
