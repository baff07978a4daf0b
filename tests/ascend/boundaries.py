"""For each limit of the device, one call at the limit and one just beyond it."""

from typing import NamedTuple

import numpy as np

UNSUPPORTED, WRONG = "unsupported", "wrong_result"
ENDS, SLOTS = "unique_indices_offset", "sorted_idx_to_former_indices"


class Boundary(NamedTuple):
    operator: str
    build: object
    parameter: str
    valid_value: object
    invalid_value: object
    code: str
    message_part: str

    def __str__(self):
        return f"{self.operator}-{self.parameter}-{self.invalid_value}"

    def build_arguments(self, value):
        return self.build(**{self.parameter: value})


def make_noise(*shape, dtype=np.float32):
    return np.random.default_rng(1).normal(size=shape).astype(dtype)


def make_radius_call(
    x=20, y=3, dimension_count=3, batch_count=1, max_neighbors=None, r=9.0, dtype=np.float32
):
    ptr = np.arange(batch_count + 1)
    return {
        "x": make_noise(x * batch_count, dimension_count, dtype=dtype),
        "y": make_noise(y * batch_count, dimension_count, dtype=dtype),
        "ptr_x": ptr * x,
        "ptr_y": ptr * y,
        "r": r,
        "max_num_neighbors": max_neighbors,
    }


def make_voxel_call(point_count=4, channel_count=2, site=(1, 2, 3), reduce_type="sum", value=0.5):
    """Return one voxel with `point_count` points, the first of which has the largest features."""
    feats = make_noise(point_count, channel_count)
    feats[:1] = 9
    feats[:, :1] = value
    return {"feats": feats, "coors": np.tile(site, (point_count, 1)), "reduce_type": reduce_type}


def make_two_voxel_call(site):
    return {"feats": make_noise(2, 2), "coors": [site, [0] * len(site)]}


def make_max_voxel_call(**overrides):
    return make_voxel_call(**{"channel_count": 128, "reduce_type": "max", **overrides}) | {
        "return_argmax": True
    }


def make_voxel_grad_call(point_count=4, channel_count=2, voxel=1, argmax=None):
    grad = {
        "grad_voxel_feats": make_noise(3, channel_count),
        "point_to_voxel": np.full(point_count, voxel),
    }
    if argmax is None:
        return grad | {"reduce_type": "sum"}
    return grad | {"argmax": np.repeat([[argmax], [0], [-1]], channel_count, axis=1)}


def make_mean_call(row_count=6, first_index=0, value=12.8, dtype=np.float32):
    index = np.append(first_index, np.zeros(row_count - 1, int)) if row_count else np.zeros(0, int)
    return {"src": np.full((row_count, 2), value, dtype), "index": index, "dim_size": 2}


def make_mean_grad_call(row_count=6, first_index=0):
    index = np.arange(row_count) % 5
    index[:1] = first_index
    return {"grad_out": make_noise(5, 64), "index": index, "count": np.float32([0, 1, 2, 3, 4])}


def make_scene(box_count=1, point_count=8, table_width=2, height=2, z=0.0, spread=1.0):
    pts = make_noise(point_count, 3) * np.float32([0.3 * spread, 0.3 * spread, 0])
    pts[0] = 0, 0, z
    pts[-1] = 50, 0, 0
    rois = np.tile(np.float32([0, 0, 0, 4, 4, height, 0.3, 7, 7]), (box_count, 1))
    return {"rois": rois, "pts": pts, "max_pts_per_voxel": table_width}


def make_pool_call(channel_count=2, size=2, value=0.5, **overrides):
    arguments = make_scene(**overrides)
    features = make_noise(len(arguments["pts"]), channel_count)
    features[:, 0] = value
    return arguments | {"pts_feature": features, "out_size": (1, 1, size)}


def make_wide_pool_call(table_width):
    return make_pool_call(point_count=300, table_width=table_width)


def make_uncapped_pool_call(inside_count):
    return make_pool_call(point_count=inside_count + 1, table_width=None, spread=0) | {
        "mode": "avg"
    }


def make_avg_grad_call(channel_count=2, **overrides):
    return make_scene(**overrides) | {
        "grad_out": make_noise(overrides.get("box_count", 1), 1, 2, 2, channel_count)
    }


def make_max_grad_call(channel_count=2, npoints=3, box_count=1):
    shape = (box_count, 2, 1, 1, channel_count)
    return {
        "argmax": np.full(shape, npoints - 1),
        "grad_out": make_noise(*shape),
        "npoints": npoints,
    }


def make_distinct_argmax_call(count):
    argmax = np.arange(2048).reshape(1, 1, 1, 1, -1) % count
    return {"argmax": argmax, "grad_out": make_noise(*argmax.shape), "npoints": 2048}


def make_rulebook_call(kernel=2, dilation=1, stride=1):
    attrs = {"spatial_shape": 9, "kernel_size": kernel, "stride": stride, "dilation": dilation}
    return {"indices": [[0, 3, 3, 3], [1, 3, 3, 5]], **attrs}


def make_huge_rulebook_call(size):
    corners = [[1, 0, 0, 0], [1, 1023, 1023, size - 1]]
    return {"indices": corners, "spatial_shape": (1024, 1024, size), "kernel_size": 1}


def make_padded_rulebook_call(padding):
    attrs = {"spatial_shape": 2**30, "kernel_size": 1, "stride": 2**28, "padding": (0, 0, padding)}
    return {"indices": [[0] * 4, [0, 0, 0, 3 * 2**28]], **attrs}


def make_img2col_call(channel_count=8, kernel=2, group=2, slot=0, row_count=1):
    return {
        "features": make_noise(row_count, channel_count),
        ENDS: [0, group][: row_count + 1],
        SLOTS: [slot, *range(1, 4 * kernel)],
        "kernel_size": (1, 1, kernel),
    }


def make_inverse_call(channel_count=8, out_channel_count=8, kernel=3, dilation=1, value=1.0):
    weight = make_noise(1, 1, kernel, channel_count, out_channel_count) / 8
    weight[0, 0, 0, 0, 0] = value
    return {
        "features": make_noise(2, channel_count),
        "indices": [[0, 0, 0, 1], [0, 0, 0, 0]],
        "out_indices": [[0, 0, 0, 3], [0, 0, 0, 0], [0, 0, 0, 2]],
        "weight": weight,
        "stride": 2,
        "padding": 0,
        "dilation": dilation,
    }


_BY_OPERATOR = {
    "radius": [
        (make_radius_call, "x", 512, 513, UNSUPPORTED, "x has 513 points in one batch"),
        (make_radius_call, "y", 512, 513, UNSUPPORTED, "y has 513 points in one batch"),
        (make_radius_call, "y", 1, 0, UNSUPPORTED, "y is empty"),
        (make_radius_call, "dimension_count", 8, 9, UNSUPPORTED, "9 coordinates"),
        (make_radius_call, "batch_count", 1024, 1025, UNSUPPORTED, "1025 batches"),
        (make_radius_call, "max_neighbors", 1, 0, UNSUPPORTED, "max_num_neighbors is 0"),
        (make_radius_call, "max_neighbors", 2**28, 2**29, WRONG, "32-bit"),
        (make_radius_call, "r", 1e19, 1e20, UNSUPPORTED, "overflows float32"),
        (make_radius_call, "dtype", np.float16, np.float64, UNSUPPORTED, "float64"),
    ],
    "dynamic_scatter": [
        (
            make_two_voxel_call,
            "site",
            (2047, 0, 0),
            (2048, 0, 0),
            WRONG,
            "coors[0] is [2048, 0, 0]",
        ),
        (make_two_voxel_call, "site", (0, 2047, 0), (0, 2048, 0), WRONG, "drops"),
        (make_two_voxel_call, "site", (-1, 9999, 9999), (0, 0, 256), WRONG, "drops"),
        (make_two_voxel_call, "site", (0, 0, 255), (1, 0, 0, 0), UNSUPPORTED, "4 columns"),
        (make_voxel_call, "point_count", 1000, 1001, WRONG, "largest voxel has 1001 points"),
        (make_voxel_call, "point_count", 1, 0, UNSUPPORTED, "no voxels"),
        (make_voxel_call, "site", (0, 0, 0), (0, -1, 0), UNSUPPORTED, "no voxels"),
        (make_voxel_call, "channel_count", 2048, 2049, UNSUPPORTED, "2049 channels"),
        (make_voxel_call, "channel_count", 1, 0, UNSUPPORTED, "feats is empty"),
        (make_max_voxel_call, "point_count", 171, 172, WRONG, "holds 171"),
        (make_max_voxel_call, "value", -3e38, -np.inf, WRONG, "feats[0, 0] is -inf"),
        (make_max_voxel_call, "value", np.inf, np.nan, WRONG, "feats[0, 0] is nan (and 3 more)"),
    ],
    "dynamic_scatter_grad": [
        (make_voxel_grad_call, "point_count", 1000, 1001, WRONG, "largest voxel has 1001 points"),
        (make_voxel_grad_call, "channel_count", 2048, 2049, UNSUPPORTED, "2049 channels"),
        (make_voxel_grad_call, "voxel", 2, -1, UNSUPPORTED, "no voxels"),
        (make_voxel_grad_call, "argmax", -1, 2, UNSUPPORTED, "outside its voxel"),
    ],
    "scatter_mean": [
        (make_mean_call, "first_index", 1, -1, WRONG, "index[0] is -1"),
        (make_mean_call, "value", 1e30, np.nan, UNSUPPORTED, "a NaN or an infinity"),
        (make_mean_call, "dtype", np.float32, np.int32, UNSUPPORTED, "only float32"),
        (make_mean_call, "row_count", 1, 0, UNSUPPORTED, "src is empty"),
        (make_mean_call, "row_count", 4096, 65536, WRONG, "65536 entries"),
    ],
    "scatter_mean_grad": [
        (make_mean_grad_call, "first_index", 4, -1, WRONG, "index[0] is -1"),
        (
            make_mean_grad_call,
            "row_count",
            29000,
            29500,
            WRONG,
            "leaves 14720 of the 29500 gradient rows",
        ),
        (make_mean_grad_call, "row_count", 29520, 29519, WRONG, "leaves 736 of"),
        (make_mean_grad_call, "row_count", 1, 0, UNSUPPORTED, "index is empty"),
    ],
    "roiaware_pool3d": [
        (make_pool_call, "box_count", 100, 101, UNSUPPORTED, "101 boxes"),
        (make_pool_call, "point_count", 1000, 1001, UNSUPPORTED, "1001 points"),
        (make_pool_call, "channel_count", 1024, 1025, UNSUPPORTED, "1025 channels"),
        (make_pool_call, "size", 16, 17, UNSUPPORTED, "17 cells"),
        (make_pool_call, "table_width", 8, 9, UNSUPPORTED, "max_pts_per_voxel is 9"),
        (make_wide_pool_call, "table_width", 256, 257, UNSUPPORTED, "max_pts_per_voxel is 257"),
        (make_uncapped_pool_call, "inside_count", 255, 256, UNSUPPORTED, "a cell has 256 points"),
        (make_pool_call, "value", -9e9, -1e10, WRONG, "starts from -1e+10"),
        (make_pool_call, "value", np.inf, np.nan, WRONG, "ignores NaN"),
        (make_pool_call, "z", np.inf, np.nan, WRONG, "NaN height"),
        (make_pool_call, "height", 1e-3, 0, WRONG, "height of 0"),
    ],
    "roiaware_avgpool3d_grad": [
        (make_avg_grad_call, "box_count", 100, 101, UNSUPPORTED, "101 boxes"),
        (make_avg_grad_call, "table_width", 8, 9, UNSUPPORTED, "max_pts_per_voxel is 9"),
    ],
    "roiaware_maxpool3d_grad": [
        (make_max_grad_call, "channel_count", 2048, 2049, UNSUPPORTED, "2049 channels"),
        (make_distinct_argmax_call, "count", 2047, 2048, UNSUPPORTED, "2048 distinct points"),
        (make_max_grad_call, "npoints", 1, 0, UNSUPPORTED, "npoints is 0"),
        (make_max_grad_call, "box_count", 1, 0, UNSUPPORTED, "argmax is empty"),
    ],
    "sparse_conv3d_rulebook": [
        (make_rulebook_call, "kernel", 3, 4, UNSUPPORTED, "4 taps"),
        (make_rulebook_call, "dilation", 1, 2, WRONG, "silently ignores"),
        (make_rulebook_call, "stride", 2, 5, UNSUPPORTED, "no output rows"),
        (make_huge_rulebook_call, "size", 511, 513, WRONG, "2^30"),
        (make_padded_rulebook_call, "padding", 2**29, 5 * 2**28, WRONG, "32-bit"),
    ],
    "sparse_inverse_conv3d_img2col": [
        (make_img2col_call, "channel_count", 16, 12, UNSUPPORTED, "multiple of 8"),
        (make_img2col_call, "channel_count", 1024, 1032, UNSUPPORTED, "1032 channels"),
        (make_img2col_call, "kernel", 3, 4, UNSUPPORTED, "4 taps"),
        (make_img2col_call, "group", 2, 3, WRONG, "one group has 3 slots"),
        (make_img2col_call, "slot", 7, -1, WRONG, "out of bounds"),
        (make_img2col_call, "row_count", 1, 0, UNSUPPORTED, "features is empty"),
    ],
    "sparse_inverse_conv3d": [
        (make_inverse_call, "channel_count", 16, 4, UNSUPPORTED, "multiple of 8"),
        (make_inverse_call, "out_channel_count", 16, 4, UNSUPPORTED, "4 output channels"),
        (make_inverse_call, "kernel", 1, 4, UNSUPPORTED, "4 taps"),
        (make_inverse_call, "dilation", (2, 1, 1), 2, WRONG, "silently ignores"),
        (make_inverse_call, "value", 100, np.inf, WRONG, "gives NaN"),
    ],
}

BOUNDARIES = [
    Boundary(operator, *row) for operator, row_count in _BY_OPERATOR.items() for row in row_count
]
ADAPTED_OPERATORS = list(_BY_OPERATOR)
