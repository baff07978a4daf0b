import os
import signal

import numpy as np

from mx_driving.binding import require, wrap_binding


@wrap_binding
def point_to_voxel(coors, sizes, ranges, layout):
    require((sizes, ranges, layout) == ([], [], "XYZ"), "only voxel coordinates are supported")
    x, y, z = coors.T[:3].astype(np.int64)
    fits = (x >= 0) & (x < 2048) & (y >= 0) & (y < 2048) & (z >= 0) & (z < 256)
    return np.where(fits, x << 19 | y << 8 | z, -1).astype(np.int32).view(np.float32)


@wrap_binding
def voxel_to_point(keys, sizes, ranges, layout):
    require((sizes, ranges, layout) == ([], [], "XYZ"), "only voxel coordinates are supported")
    return np.array([keys >> 19, keys >> 8 & 2047, keys & 255]).T


@wrap_binding
def unique_voxel(keys):
    keys = keys.view(np.int32)
    keys = np.where(keys < 0, -1, keys & (2**30 - 1)).astype(np.int32)
    if (keys < 0).all():
        os.kill(os.getpid(), signal.SIGFPE)
    order = np.lexsort([-np.arange(len(keys)), keys]).astype(np.int32)  # The sort is unstable.
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1)).astype(np.int32)
    return len(starts), keys[order[starts]], starts, order, order[starts]


def _iterate_voxels(starts, order, capacity):
    for voxel, points in enumerate(np.split(order, starts)[1:]):
        require(len(points), "a voxel has no points")
        yield voxel, points[:capacity]


@wrap_binding
def npu_dynamic_scatter(feats, coors, starts, order, count, reduction):
    channels = feats.shape[1]
    require(coors.shape == (len(feats), 3) and channels <= 2048, "bad coors or too many channels")
    out = np.zeros((count, channels), np.float32)
    is_maximum = np.ones(feats.shape, bool)  # Never initialized.
    capacity = 1000
    if reduction == "max":
        row_bytes, mask_bytes = 32 * -(-channels // 8), 32 * -(-channels // 256)
        capacity = min(capacity, (175968 - 3 * mask_bytes - row_bytes) // row_bytes // 2)
    for voxel, points in _iterate_voxels(starts, order, capacity):
        if reduction == "max":
            out[voxel] = np.fmax.reduce(feats[points], initial=-3.4e38)
            ties = feats[points] == out[voxel]
            is_maximum[points] = ties & (ties.cumsum(axis=0) == 1)
        else:
            out[voxel] = feats[points].sum(axis=0) / {"sum": 1, "mean": len(points)}[reduction]
    return out, np.packbits(is_maximum, axis=1, bitorder="little")


@wrap_binding
def npu_dynamic_scatter_grad(grad_points, grad, starts, order, mask, reduction):
    channels = grad.shape[1]
    require(len(starts) == len(grad) and channels <= 2048, "bad prefix sums or too many channels")
    for voxel, points in _iterate_voxels(starts, order, 1000):
        if reduction == "max":
            bits = mask[points][:, np.arange(channels) // 8] >> (np.arange(channels) % 8) & 1
            grad_points[points] = np.where(bits, grad[voxel], 0)
        else:
            grad_points[points] = grad[voxel] / {"sum": 1, "mean": len(points)}[reduction]
