import numpy as np

from tests.operators.oracles.rules import (
    Approximate,
    compute_sample_ids,
    compute_squared_distances,
    get_compute_type,
    get_result_dtype,
    to_index_array,
)


def _iterate_candidates(x, y, ptr_x=None, ptr_y=None, batch_x=None, batch_y=None):
    """Yield for each query the finite rows of `x` in its sample, ascending, and their d2."""
    dtype = get_compute_type(x, y)
    x, y = x.astype(dtype), y.astype(dtype)
    x_samples, is_finite = compute_sample_ids(len(x), ptr_x, batch_x), np.isfinite(x).all(axis=1)
    for query, sample in zip(y, compute_sample_ids(len(y), ptr_y, batch_y), strict=True):
        rows = np.flatnonzero((x_samples == sample) & is_finite & np.isfinite(query).all())
        yield rows, compute_squared_distances(x[rows], query)


def _find_hits(x, y, min_radius, r, max_count, batches):
    min_radius, r = map(get_compute_type(x, y), (min_radius, r))
    return [
        rows[(d2 < r * r) & ~((d2 > 0) & (d2 < min_radius * min_radius))].tolist()[:max_count]
        for rows, d2 in _iterate_candidates(x, y, **batches)
    ]


def _build_table(hits, k):
    padded = [rows + [rows[0] if rows else -1] * (k - len(rows)) for rows in hits]
    return {
        "indices": to_index_array(padded, k),
        "count": to_index_array([len(rows) for rows in hits]),
    }


def radius(x, y, *, r, max_num_neighbors=None, **batches):
    hits = _find_hits(x, y, 0, r, max_num_neighbors, batches)
    return {"edges": to_index_array([(q, row) for q, rows in enumerate(hits) for row in rows], 2).T}


def ball_query(x, y, *, r, k, min_radius=0, **batches):
    return _build_table(_find_hits(x, y, min_radius, r, k, batches), k)


def voxel_query(x, x_sites, y, y_sites, *, max_range, r, k):
    r, hits = get_compute_type(x, y)(r), []
    candidates = _iterate_candidates(x, y, batch_x=x_sites[:, 0], batch_y=y_sites[:, 0])
    for site, (rows, d2) in zip(y_sites, candidates, strict=True):
        is_in_window = (abs(x_sites[rows, 1:] - site[1:]) <= max_range).all(axis=1)
        hits.append(sorted(rows[is_in_window & (d2 <= r * r)], key=lambda i: tuple(x_sites[i]))[:k])
    return _build_table(hits, k)


def knn(x, y, *, k, **batches):
    nearest = np.full((len(y), k), -1, np.int32)
    dist2 = np.full((len(y), k), np.inf, get_result_dtype(x, y))
    for q, (rows, d2) in enumerate(_iterate_candidates(x, y, **batches)):
        best = np.lexsort((rows, d2))[:k]
        nearest[q, : len(best)], dist2[q, : len(best)] = rows[best], d2[best]
    return {"indices": nearest, "dist2": dist2}


def knn_grad(grad_out, x, y, indices):
    weights = np.zeros((len(y), len(x)))
    for (query, slot), row in np.ndenumerate(indices):
        if row >= 0:
            weights[query, row] += grad_out[query, slot]
    terms = 2 * weights[..., None] * (x.astype(np.float64) - y[:, None])
    error, dtype = 1e-12 * abs(terms).sum(), get_result_dtype(grad_out, x, y)
    return {
        "grad_x": Approximate(terms.sum(axis=0), error, dtype),
        "grad_y": Approximate(-terms.sum(axis=1), error, dtype),
    }


def furthest_point_sampling(
    points,
    ptr=None,
    batch=None,
    counts=None,
    start=None,
    *,
    num_points=None,
    allow_repeats=False,
    precomputed=False,
):
    points = points.astype(get_compute_type(points))
    samples, picks = compute_sample_ids(len(points), ptr, batch), []
    for sample in np.unique(samples):
        candidates = np.flatnonzero((samples == sample) & np.isfinite(points).all(axis=1))
        min_d2 = np.full(len(candidates), np.inf, points.dtype)
        for step in range(num_points if counts is None else counts[sample]):
            row = candidates[min_d2 == min_d2.max()][0]
            if step == 0 and start is not None and start[sample] != -1:
                row = start[sample]
            picks.append(row)
            if not allow_repeats:
                candidates, min_d2 = candidates[candidates != row], min_d2[candidates != row]
            if precomputed:
                d2 = points[row, candidates % points.shape[1]]
            else:
                d2 = compute_squared_distances(points[candidates], points[row])
            min_d2 = np.minimum(min_d2, d2)
    return {"indices": to_index_array(picks)}
