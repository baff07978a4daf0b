"""Small valid calls in every form that an operator takes, with ties, gaps and empty tensors."""

import math

import numpy as np


def _draw_size(rng, maximum):
    return 0 if rng.random() < 0.04 else int(rng.integers(1, maximum + 1))


def _draw_values(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


def _draw_choice(rng, *choices):
    return choices[rng.integers(len(choices))]


def _draw_index(rng, bound, shape):
    return rng.integers(-1 if rng.random() < 0.1 or not bound else 0, bound, shape)


def draw_radius_call(rng):
    dims, batches = _draw_choice(rng, 1, 2, 3, 8), _draw_choice(rng, 0, 1, 5, 60)
    arguments = {
        "r": _draw_choice(rng, 0, 2, 5),
        "max_num_neighbors": _draw_choice(rng, None, 1, 3, 1000),
    }
    for side in "xy":
        arguments[side] = points = _draw_values(rng, _draw_size(rng, 60), dims)
        ids = np.sort(rng.integers(0, max(batches, 1), len(points)))
        forms = {f"batch_{side}": ids}, {f"ptr_{side}": np.searchsorted(ids, range(batches + 1))}
        arguments |= _draw_choice(rng, *forms) if batches else {}
    return arguments


def draw_dynamic_scatter_call(rng):
    points = _draw_size(rng, 80)
    return {
        "feats": _draw_values(rng, points, _draw_size(rng, 20)).astype(
            _draw_choice(rng, np.float16, np.float32)
        ),
        "coors": rng.integers(-1, 3, (points, 3)) * [_draw_choice(rng, 1, 1023, 1024), 7, 127],
        "reduce_type": _draw_choice(rng, "sum", "mean", "max"),
        "return_argmax": _draw_choice(rng, True, False),
    }


def draw_dynamic_scatter_grad_call(rng):
    voxels, channels = _draw_size(rng, 12), _draw_size(rng, 20)
    point_to_voxel = rng.integers(-1, voxels, _draw_size(rng, 30))
    members = [[-1, *np.flatnonzero(point_to_voxel == voxel)] for voxel in range(voxels)]
    return {
        "grad_voxel_feats": _draw_values(rng, voxels, channels),
        "point_to_voxel": point_to_voxel,
        "argmax": np.reshape([rng.choice(rows, channels) for rows in members], (voxels, channels)),
        "reduce_type": _draw_choice(rng, "sum", "mean", "max"),
    }


def _draw_scatter_layout(rng):
    """Return the source and result shapes, an index, the count's shape, and `dim`."""
    shape = [_draw_size(rng, 4) for _ in range(rng.integers(1, 5))]
    dim, group_count = int(rng.integers(len(shape))), _draw_size(rng, 5)
    index_ndim = int(rng.integers(dim + 1, len(shape) + 1))
    ones = [1] * int(rng.integers(len(shape) - index_ndim + 1))
    index_shape, index_dim = _draw_choice(rng, (shape[:index_ndim] + ones, dim), ([shape[dim]], 0))
    out_shape, count_shape = list(shape), list(index_shape)
    out_shape[dim] = count_shape[index_dim] = group_count
    index = _draw_index(rng, group_count, index_shape)
    return shape, out_shape, index, count_shape, _draw_choice(rng, dim, dim - len(shape))


def draw_scatter_mean_call(rng):
    shape, out_shape, index, _, dim = _draw_scatter_layout(rng)
    size = _draw_choice(
        rng, {}, {"dim_size": out_shape[dim]}, {"out": _draw_values(rng, *out_shape)}
    )
    return {"src": _draw_values(rng, *shape), "index": index, "dim": dim, **size}


def draw_scatter_mean_grad_call(rng):
    _, out_shape, index, count_shape, dim = _draw_scatter_layout(rng)
    count = np.abs(_draw_values(rng, *count_shape))
    return {"grad_out": _draw_values(rng, *out_shape), "index": index, "count": count, "dim": dim}


def _draw_scene(rng):
    rois = rng.uniform(-1, 1, (_draw_size(rng, 5), _draw_choice(rng, 7, 9))).astype(np.float32)
    rois[:, 3:6] += 3
    pts = rng.uniform(-2, 2, (_draw_size(rng, 40), 3)).astype(np.float32)
    return {"rois": rois, "pts": pts, "max_pts_per_voxel": _draw_choice(rng, None, None, 2, 4)}


def draw_roiaware_pool3d_call(rng):
    scene = _draw_scene(rng)
    return scene | {
        "pts_feature": _draw_values(rng, len(scene["pts"]), _draw_size(rng, 9)),
        "out_size": _draw_choice(rng, 1, 2, (3, 1, 2)),
        "mode": _draw_choice(rng, "max", "avg"),
    }


def draw_roiaware_avgpool3d_grad_call(rng):
    scene = _draw_scene(rng)
    grid = _draw_choice(rng, (1, 1, 1), (3, 1, 2))
    return scene | {"grad_out": _draw_values(rng, len(scene["rois"]), *grid, _draw_size(rng, 9))}


def draw_roiaware_maxpool3d_grad_call(rng):
    shape, points = [_draw_size(rng, 3) for _ in range(5)], _draw_size(rng, 9)
    argmax = rng.integers(-1, points, shape)
    return {"argmax": argmax, "grad_out": _draw_values(rng, *shape), "npoints": points}


def _draw_sites(rng, shape):
    cells = rng.permutation(3 * math.prod(shape))[: _draw_size(rng, 40)]
    return np.column_stack(np.unravel_index(cells, (3, *shape)))


def _draw_geometry(rng):
    return {"stride": rng.integers(1, 4, 3), "padding": rng.integers(0, 3, 3)}


def draw_sparse_conv3d_rulebook_call(rng):
    shape, kernel = rng.integers(3, 7, 3), rng.integers(1, 4, 3)
    sites = _draw_sites(rng, shape)
    return {"indices": sites, "spatial_shape": shape, "kernel_size": kernel, **_draw_geometry(rng)}


def draw_sparse_inverse_conv3d_img2col_call(rng):
    kernel, rows = rng.integers(1, 4, 3), _draw_size(rng, 9)
    ends = np.cumsum(rng.integers(0, kernel.prod() + 1, rows + 1))
    return {
        "features": _draw_values(rng, rows, _draw_choice(rng, 8, 24)),
        "unique_indices_offset": ends,
        "sorted_idx_to_former_indices": rng.permutation((rows + 2) * kernel.prod()),
        "kernel_size": kernel,
    }


def draw_sparse_inverse_conv3d_call(rng):
    coarse, channels = _draw_sites(rng, (3, 3, 3)), _draw_choice(rng, 8, 16)
    return {
        "features": _draw_values(rng, len(coarse), channels),
        "indices": coarse,
        "out_indices": _draw_sites(rng, (5, 5, 5)),
        "weight": _draw_values(rng, *rng.integers(1, 4, 3), channels, 8),
        **_draw_choice(rng, {}, {"bias": _draw_values(rng, 8)}),
        **_draw_geometry(rng),
    }
