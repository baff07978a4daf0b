import numpy as np

from mx_driving.binding import require, wrap_binding


@wrap_binding
def radius(x, y, ptr_x, ptr_y, r, max_count):
    require(x.shape[1] < 9, "x has 9 or more coordinates")
    require(
        isinstance(max_count, int) and 0 < 2 * len(y) * max_count < 2**31,
        "cannot allocate the edges",
    )
    padded, edge_count = np.zeros((2, len(y) * max_count), np.int32), 0
    for batch in range(min(len(ptr_x) - 1, 1024)):
        points = x[ptr_x[batch] : ptr_x[batch + 1]][:512]
        for query in range(ptr_y[batch], ptr_y[batch + 1])[:512]:
            d2 = sum(np.square(points - y[query]).T)
            neighbors = (
                ptr_x[batch] + np.flatnonzero(d2 < np.float32(r) * np.float32(r))[:max_count]
            )
            padded[0, edge_count : edge_count + len(neighbors)] = query
            padded[1, edge_count : edge_count + len(neighbors)] = neighbors
            edge_count += len(neighbors)
    return padded, np.array([edge_count] + [0] * 7, np.int32)


@wrap_binding
def npu_roiaware_pool3d_forward(rois, pts, features, argmax, table, pooled, mode):
    boxes, *grid, slots = table.shape
    require(boxes <= 100 and len(pts) <= 1000 and features.shape[1] <= 1024, "size limit exceeded")
    require(2 <= slots <= min(256, len(pts)) and max(grid) <= 16, "size limit exceeded")
    require(pooled.shape == argmax.shape == (boxes, *grid, features.shape[1]), "bad outputs")
    for box, roi in enumerate(rois.reshape(-1)[: 7 * boxes].reshape(boxes, 7)):
        size, shift = roi[3:6], pts - roi[:3]
        cos, sin = np.float32(np.cos(float(roi[6]))), np.float32(np.sin(float(roi[6])))
        x, y = shift[:, 0] * cos + shift[:, 1] * sin, shift[:, 1] * cos - shift[:, 0] * sin
        outside_z = np.abs(pts[:, 2] - (roi[2] + size[2] / 2)) > size[2] / 2
        inside = ~outside_z & (np.abs(x) < size[0] / 2) & (np.abs(y) < size[1] / 2)
        with np.errstate(all="ignore"):
            from_corner = np.column_stack([x + size[0] / 2, y + size[1] / 2, shift[:, 2]])
            steps = np.nan_to_num(from_corner / (size / np.float32(grid)), nan=16)
        for point in np.flatnonzero(inside):
            cell = table[(box, *np.minimum(steps[point].astype(int), np.subtract(grid, 1)))]
            if cell[0] < slots - 1:
                cell[0] += 1
                cell[cell[0]] = point
    argmax[...] = -1 if mode == 0 else 0
    for position in map(tuple, np.argwhere(table[..., 0])):
        points = table[position][1 : table[position][0] + 1]
        if mode == 0:
            values = np.fmax(np.vstack([np.full_like(features[0], -1e10), features[points]]), -1e10)
            pooled[position], argmax[position] = (
                values.max(axis=0),
                np.append(-1, points)[values.argmax(axis=0)],
            )
        else:
            pooled[position] = features[points].mean(axis=0)


@wrap_binding
def roiaware_pool3d_grad(table, argmax, grad, count, mode):
    require(table.ndim == argmax.ndim == grad.ndim == 5, "all three must be 5-D")
    require(count > 0 and grad.shape[4] <= 2048, "no points, or too many channels")
    require(argmax.shape == grad.shape, "argmax and grad_out differ in shape")
    require(table.shape[:4] == grad.shape[:4], "the table and grad_out differ in their cells")
    require(table.dtype == argmax.dtype == np.int32, "expected int32 indices")
    require(table.shape[4] <= 2048, "the table is more than 2048 wide")
    out = np.zeros((count, grad.shape[4]), np.float32)
    if mode == 0:
        require(table.shape[4] >= 2, "tiling failed: the table is less than 2 wide")
        if grad.shape[4] >= 128 and count >= 196:
            return _scatter_to_listed_points(table, argmax, grad, out)
        position = np.nonzero(argmax >= 0)
        np.add.at(out, (argmax[position], position[4]), grad[position])
        return out
    require(table.shape[4] <= count, "max_pts_per_voxel is too large")
    for position in map(tuple, np.argwhere(table[..., 0])):
        out[table[position][1 : table[position][0] + 1]] += grad[position] / np.float32(
            table[position][0]
        )
    return out


def _scatter_to_listed_points(table, argmax, grad, out):
    """Model the kernel of tiling key 4, which visits each entry of a cell's table row."""
    for cell in np.ndindex(table.shape[:4]):
        for point in table[cell][1 : max(table[cell][0], 0) + 1]:
            if 0 <= point < len(out):
                out[point] += np.where(argmax[cell] == point, grad[cell], 0)
    return out
