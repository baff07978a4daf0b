"""Each sum, term by term. A gradient is the transpose of the same list of terms."""

import math

import numpy as np

from tests.operators.oracles.rules import (
    Approximate,
    approximate_sum,
    get_compute_type,
    get_result_dtype,
)


def _list_corners(u, v, height, width, real):
    """Yield (row in the map, weight, d weight / du, d weight / dv), with px and py rounded to T."""
    x, y = (float(real(c) * real(size) - real(0.5)) for c, size in ((u, width), (v, height)))
    if -1 < x < width and -1 < y < height:
        for row in range(max(math.floor(y), 0), min(math.floor(y) + 2, height)):
            for column in range(max(math.floor(x), 0), min(math.floor(x) + 2, width)):
                x_hat, y_hat = 1 - abs(x - column), 1 - abs(y - row)
                du = width * y_hat * (1 if column > x else -1)
                dv = height * x_hat * (1 if row > y else -1)
                yield row * width + column, x_hat * y_hat, du, dv


def _evaluate_terms(terms, out_shape, value, locations, weights, grad_out):
    """A term is the index of its output, value row, location and weight, and its corner."""
    floats = [value, locations, weights, *([] if grad_out is None else [grad_out])]
    dtype = get_result_dtype(*floats)

    def sum_terms(magnitude):
        v, w = magnitude(value.astype(float)), magnitude(weights.astype(float))
        if grad_out is None:
            out = np.zeros(out_shape)
            for target, row, _, sample, (hat, _, _) in terms:
                out[target] += w[sample] * hat * v[row]
            return [out]
        g = magnitude(grad_out.astype(float))
        grad_v, grad_l, grad_w = (np.zeros(array.shape) for array in (v, locations, w))
        for target, row, location, sample, (hat, du, dv) in terms:
            grad_v[row] += w[sample] * hat * g[target]
            grad_w[sample] += hat * (v[row] @ g[target])
            grad_l[location] += w[sample] * magnitude(np.array([du, dv])) * (v[row] @ g[target])
        return grad_v, grad_l, grad_w

    # A corner's weight near 0 has an absolute rounding error, which the constant covers.
    precision = 1e-12 if dtype == np.float64 else 1e-5
    pairs = zip(sum_terms(np.asarray), sum_terms(np.abs), strict=True)
    return [Approximate(exact, precision * (size + 10), dtype) for exact, size in pairs]


def _evaluate_attention(
    grad_out, value, spatial_shapes, level_start_index, sampling_locations, attention_weights
):
    floats = value, sampling_locations, attention_weights
    real, channel_count, terms = get_compute_type(*floats, grad_out), value.shape[3], []
    for sample in np.ndindex(attention_weights.shape):
        b, q, m, level, _ = sample
        for row, *corner in _list_corners(
            *sampling_locations[sample], *spatial_shapes[level], real
        ):
            target = b, q, slice(m * channel_count, (m + 1) * channel_count)
            terms.append((target, (b, level_start_index[level] + row, m), sample, sample, corner))
    out_shape = (*attention_weights.shape[:2], value.shape[2] * channel_count)
    return _evaluate_terms(terms, out_shape, *floats, grad_out)


def multi_scale_deformable_attn(**arguments):
    return {"out": _evaluate_attention(None, **arguments)[0]}


def multi_scale_deformable_attn_grad(**arguments):
    names = "grad_value", "grad_sampling_locations", "grad_attention_weights"
    return dict(zip(names, _evaluate_attention(**arguments), strict=True))


def _evaluate_aggregation(
    grad_out, feat, spatial_shapes, scale_start_index, sampling_locations, weights
):
    floats = feat, sampling_locations, weights
    real, group_size, terms = (
        get_compute_type(*floats, grad_out),
        feat.shape[2] // weights.shape[5],
        [],
    )
    for sample in np.ndindex(weights.shape):
        b, a, _, k, level, g = sample
        u, v = sampling_locations[sample[:4]]
        channels = slice(g * group_size, (g + 1) * group_size)
        if 0 < u < 1 and 0 < v < 1:
            for row, *corner in _list_corners(u, v, *spatial_shapes[k, level], real):
                source = b, scale_start_index[k, level] + row, channels
                terms.append(((b, a, channels), source, sample[:4], sample, corner))
    return _evaluate_terms(terms, (*weights.shape[:2], feat.shape[2]), *floats, grad_out)


def deformable_aggregation(**arguments):
    return {"out": _evaluate_aggregation(None, **arguments)[0]}


def deformable_aggregation_grad(**arguments):
    names = "grad_feat", "grad_sampling_locations", "grad_weights"
    return dict(zip(names, _evaluate_aggregation(**arguments), strict=True))


def _list_ranks(ranks_bev, ranks_depth, ranks_feat):
    columns = [range(len(ranks_bev)) if r is None else r for r in (ranks_depth, ranks_feat)]
    return [ranks for ranks in zip(ranks_bev, *columns, strict=True) if min(ranks) >= 0]


def bev_pool(feat, ranks_bev, depth=None, ranks_depth=None, ranks_feat=None, *, num_cells):
    def compute_out(feat, depth):
        out = np.zeros((num_cells, feat.shape[1]))
        for cell, d, f in _list_ranks(ranks_bev, ranks_depth, ranks_feat):
            out[cell] += feat[f] * (1 if depth is None else depth[d])
        return out

    return {"out": approximate_sum(compute_out, feat, depth)}


def bev_pool_grad(grad_out, feat, ranks_bev, depth=None, ranks_depth=None, ranks_feat=None):
    ranks = _list_ranks(ranks_bev, ranks_depth, ranks_feat)

    def compute_grad_feat(grad, feat, depth):
        out = np.zeros(feat.shape)
        for cell, d, f in ranks:
            out[f] += grad[cell] * (1 if depth is None else depth[d])
        return out

    def compute_grad_depth(grad, feat, depth):
        out = np.zeros(depth.shape)
        for cell, d, f in ranks:
            out[d] += grad[cell] @ feat[f]
        return out

    floats = grad_out, feat, depth
    grad_depth = None if depth is None else approximate_sum(compute_grad_depth, *floats)
    return {"grad_feat": approximate_sum(compute_grad_feat, *floats), "grad_depth": grad_depth}


def _as_pooling(features, indices, weights):
    cells = np.arange(len(indices)).repeat(indices.shape[1])
    return {
        "feat": features,
        "ranks_bev": cells,
        "depth": weights.ravel(),
        "ranks_feat": indices.ravel(),
    }


def three_interpolate(features, indices, weights):
    return bev_pool(**_as_pooling(features, indices, weights), num_cells=len(indices))


def three_interpolate_grad(grad_out, features, indices, weights):
    grad_features, flat = bev_pool_grad(
        grad_out, **_as_pooling(features, indices, weights)
    ).values()
    exact, error = flat.exact.reshape(weights.shape), flat.error.reshape(weights.shape)
    return {"grad_features": grad_features, "grad_weights": Approximate(exact, error, flat.dtype)}
