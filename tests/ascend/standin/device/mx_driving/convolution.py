import math

import numpy as np

from mx_driving.binding import require, wrap_binding


@wrap_binding
def npu_sparse_conv3d(sites, kernel, stride, padding, channels, out_shape, batches):
    require(channels <= 1024 and channels % 8 == 0, "bad out_channel")
    require(max(kernel) <= 3 and sites[:, 0].max() < batches, "bad kernel_size or batch_size")
    taps = np.array(list(np.ndindex(*kernel)))
    shifted = (sites[:, None, 1:] + np.int32(padding)).astype(np.int64) - taps
    output, remainders = np.divmod(shifted, stride)
    used = ((remainders == 0) & (output >= 0) & (output < out_shape)).all(axis=2).reshape(-1)
    pairs = np.column_stack([np.repeat(sites[:, 0], len(taps)), output.reshape(-1, 3)])
    keys = ((pairs[:, 0] * out_shape[0] + pairs[:, 1]) * out_shape[1] + pairs[:, 2]) * out_shape[2]
    keys = np.where(used, keys + pairs[:, 3], -1)
    return (pairs * used[:, None]).astype(np.int32), keys.astype(np.int32)


@wrap_binding
def npu_sparse_inverse_conv3d(features, sites, ends, slots, kernel, channels):
    require(channels <= 1024 and channels % 8 == 0, "bad in_channel")
    require(max(kernel) <= 3 and ends.dtype == slots.dtype == np.int32, "bad kernel_size or dtype")
    taps = math.prod(kernel)
    out = np.zeros((len(sites) * taps, channels), np.float32)
    for row, values in enumerate(features):
        out[slots[ends[row] : ends[row + 1]][:taps]] = values
    return out.reshape(len(sites), taps * channels)
