"""Reference implementations of the examples in float64 NumPy, which do not import pointserve."""

import itertools

import numpy as np


def apply_relu(x):
    return np.maximum(x, 0)


def group_into_voxels(points, size, extent):
    """Return the points in range, their voxels (z, y, x) sorted, and each point's voxel."""
    low, high, size = np.float32(extent[:3]), np.float32(extent[3:]), np.float32(size)
    cells = np.floor((points[:, :3] - low) / size)
    valid = ((cells >= 0) & (cells < np.round((high - low) / size))).all(axis=1)
    voxels, voxel_index = np.unique(cells[valid, ::-1].astype(int), axis=0, return_inverse=True)
    return points[valid].astype(float), voxels, voxel_index.ravel()


def compute_group_means(voxel_index, values):
    sums = np.column_stack([np.bincount(voxel_index, column) for column in values.T])
    return sums / np.bincount(voxel_index)[:, None]


def compute_pillar_encoder(points, weights):
    extent = 0, -39.68, -3, 69.12, 39.68, 1
    points, coors, voxel_index = group_into_voxels(points, (0.16, 0.16, 4), extent)
    offsets = points[:, :3] - compute_group_means(voxel_index, points[:, :3])[voxel_index]
    encoded = apply_relu(np.hstack([points, offsets]) @ weights[0] + weights[1])
    features = np.zeros((len(coors), encoded.shape[1]))
    np.maximum.at(features, voxel_index, encoded)
    return {"features": features, "coors": coors}


def compute_set_abstraction(points, weights):
    x, y, z = np.ascontiguousarray(points[:, :3].T)
    nearest, pick, centers, groups = np.full(len(points), np.inf, np.float32), 0, [], []
    for _ in range(2048):
        d2 = (x - x[pick]) ** 2 + (y - y[pick]) ** 2 + (z - z[pick]) ** 2
        # Padding with repeated points does not change a group's maximum.
        groups.append(np.resize(np.flatnonzero(d2 < np.float32(0.8) ** 2), 32))
        centers.append(points[pick, :3])
        nearest = np.minimum(nearest, d2)
        nearest[pick] = -1
        pick = nearest.argmax()
    features = points[groups].astype(float)
    features[..., :3] -= np.array(centers)[:, None]
    for weight, bias in weights:
        features = apply_relu(features @ weight + bias)
    return {"centres": np.array(centers), "features": features.max(axis=1)}


def find_rows(queries, sites):
    """Return each query's row in the sorted `sites`, or -1 if it is absent."""
    keys, queries = ((cells + 8) @ [4096**2, 4096, 1] for cells in (sites, queries))
    position = np.searchsorted(keys, queries).clip(max=len(keys) - 1)
    return np.where(keys[position] == queries, position, -1)


def list_taps(kernel):
    return itertools.product(*map(range, kernel))


def convolve(x, sites, out_sites, parameters, stride=1, padding=1):
    weight, bias = parameters
    out = np.zeros((len(out_sites), len(bias))) + bias
    for tap in list_taps(weight.shape[:3]):
        rows = find_rows(out_sites * stride - padding + tap, sites)
        out[rows >= 0] += x[rows[rows >= 0]] @ weight[tap]
    return out


def convolve_inverse(x, sites, fine_sites, parameters, padding):
    weight, bias = parameters
    out = np.zeros((len(fine_sites), len(bias))) + bias
    for tap in list_taps(weight.shape[:3]):
        rows = find_rows(sites * 2 - padding + tap, fine_sites)
        out[rows[rows >= 0]] += x[rows >= 0] @ weight[tap]
    return out


def compute_output_sites(sites, kernel, stride, padding, out_shape):
    cells, remainder = np.divmod(
        np.vstack([sites + padding - tap for tap in list_taps(kernel)]), stride
    )
    return np.unique(
        cells[((remainder == 0) & (cells >= 0) & (cells < out_shape)).all(axis=1)], axis=0
    )


def compute_sparse_unet(means, voxels, weights):
    """Run the U-Net on one scan, with the grids and paddings of mmdetection3d's SparseUNet."""
    grids = {2: (21, 800, 704), 3: (11, 400, 352), 4: (5, 200, 176)}
    paddings = {2: 1, 3: 1, 4: (0, 1, 1)}
    sites = {1: voxels}

    def apply_subm(name, x, level):
        return convolve(x, sites[level], sites[level], weights[name])

    encoded = {1: apply_relu(apply_subm("encode1a", apply_relu(apply_subm("input", means, 1)), 1))}
    for n in 2, 3, 4:
        sites[n] = compute_output_sites(sites[n - 1], (3, 3, 3), 2, paddings[n], grids[n])
        x = convolve(encoded[n - 1], sites[n - 1], sites[n], weights[f"down{n}"], 2, paddings[n])
        encoded[n] = apply_relu(
            apply_subm(f"encode{n}b", apply_relu(apply_subm(f"encode{n}a", apply_relu(x), n)), n)
        )
    bev_sites = compute_output_sites(sites[4], (3, 1, 1), (2, 1, 1), 0, (2, 200, 176))
    bev = apply_relu(convolve(encoded[4], sites[4], bev_sites, weights["bev"], (2, 1, 1), 0))

    x = encoded[4]
    for n in 4, 3, 2, 1:
        block = apply_subm(f"lateral{n}b", apply_relu(apply_subm(f"lateral{n}a", encoded[n], n)), n)
        x = np.hstack([x, apply_relu(block + encoded[n])])
        x = apply_relu(apply_subm(f"merge{n}", x, n)) + x.reshape(len(x), -1, 2).sum(axis=2)
        if n > 1:
            x = apply_relu(
                convolve_inverse(x, sites[n], sites[n - 1], weights[f"up{n}"], paddings[n])
            )
    return apply_relu(apply_subm("up1", x, 1)), bev_sites, bev


def pool_maxima(rois, points, features, size=14):
    """Max-pool non-negative `features`. The cap of 127 points per cell is never reached."""
    pooled = np.zeros((len(rois), size, size, size, features.shape[1]))
    for grid, (x, y, z, dx, dy, dz, yaw) in zip(pooled, rois.astype(float), strict=True):
        rotated = (points[:, 0] - x + 1j * (points[:, 1] - y)) * np.exp(-1j * yaw)
        fraction = np.column_stack(
            [rotated.real / dx + 0.5, rotated.imag / dy + 0.5, (points[:, 2] - z) / dz]
        )
        inside = ((fraction > 0) & (fraction < 1)).all(axis=1)
        np.maximum.at(grid, tuple((fraction[inside] * size).astype(int).T), features[inside])
    return pooled


def compute_part_a2(scans, rois, weights):
    """Process each scan separately, whereas the example processes one batch."""
    size, extent = (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1)
    per_scan = []
    for batch_index, scan in enumerate(scans):
        points, voxels, voxel_index = group_into_voxels(scan, size, extent)
        features, bev_sites, bev = compute_sparse_unet(
            compute_group_means(voxel_index, points), voxels, weights
        )
        per_scan.append(
            {
                "voxels": np.insert(voxels, 0, batch_index, axis=1),
                "voxel_features": features,
                "bev_sites": np.insert(bev_sites, 0, batch_index, axis=1),
                "bev_features": bev,
            }
        )
    first = per_scan[0]
    centers = (first["voxels"][:, :0:-1] + 0.5) * size + extent[:3]
    stacked = {name: np.vstack([outputs[name] for outputs in per_scan]) for name in first}
    return stacked | {"pooled": pool_maxima(rois, centers, first["voxel_features"])}
