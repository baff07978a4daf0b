"""Part-A2 from raw points: voxel means, the sparse U-Net, and RoI-aware pooling, for two scans.

The layers are those of mmdetection3d's SparseUNet as configured for Part-A2 on KITTI. Each batch
norm is taken as folded into its convolution's weight and bias, as for inference.
"""

from typing import NamedTuple

import numpy as np

from pointserve import Pipeline

VOXEL_SIZE = (0.05, 0.05, 0.1)
EXTENT = (0, -40, -3, 70.4, 40, 1)
SHAPE = (41, 1600, 1408)


class Layer(NamedTuple):
    kind: str
    c_in: int
    c_out: int
    kernel: tuple[int, int, int] = (3, 3, 3)
    stride: tuple[int, int, int] = (1, 1, 1)
    padding: tuple[int, int, int] = (1, 1, 1)


LAYERS = {
    "input": Layer("subm", 4, 16),
    "encode1a": Layer("subm", 16, 16),
    "down2": Layer("strided", 16, 32, stride=(2, 2, 2)),
    "encode2a": Layer("subm", 32, 32),
    "encode2b": Layer("subm", 32, 32),
    "down3": Layer("strided", 32, 64, stride=(2, 2, 2)),
    "encode3a": Layer("subm", 64, 64),
    "encode3b": Layer("subm", 64, 64),
    "down4": Layer("strided", 64, 64, stride=(2, 2, 2), padding=(0, 1, 1)),
    "encode4a": Layer("subm", 64, 64),
    "encode4b": Layer("subm", 64, 64),
    "bev": Layer("strided", 64, 128, kernel=(3, 1, 1), stride=(2, 1, 1), padding=(0, 0, 0)),
    "lateral4a": Layer("subm", 64, 64),
    "lateral4b": Layer("subm", 64, 64),
    "merge4": Layer("subm", 128, 64),
    "up4": Layer("inverse", 64, 64, stride=(2, 2, 2), padding=(0, 1, 1)),
    "lateral3a": Layer("subm", 64, 64),
    "lateral3b": Layer("subm", 64, 64),
    "merge3": Layer("subm", 128, 64),
    "up3": Layer("inverse", 64, 32, stride=(2, 2, 2)),
    "lateral2a": Layer("subm", 32, 32),
    "lateral2b": Layer("subm", 32, 32),
    "merge2": Layer("subm", 64, 32),
    "up2": Layer("inverse", 32, 16, stride=(2, 2, 2)),
    "lateral1a": Layer("subm", 16, 16),
    "lateral1b": Layer("subm", 16, 16),
    "merge1": Layer("subm", 32, 16),
    "up1": Layer("subm", 16, 16),
}


def create_random_weights(seed=0):
    """Return each layer's weight and bias, scaled so that features neither vanish nor explode."""
    rng = np.random.default_rng(seed)
    return {
        name: (
            rng.standard_normal((*layer.kernel, layer.c_in, layer.c_out), "f")
            / (8 * layer.c_in) ** 0.5,
            rng.standard_normal(layer.c_out, "f") / 10,
        )
        for name, layer in LAYERS.items()
    }


def voxelize_scans(p, scans):
    """Return each voxel's mean point, and its coordinates as (scan, z, y, x)."""
    points = np.concatenate(scans)
    batch = np.repeat(np.arange(len(scans), dtype=np.int32), [len(scan) for scan in scans])
    coors = p.dynamic_voxelize(points, batch, voxel_size=VOXEL_SIZE, coors_range=EXTENT).coors
    voxels = p.dynamic_scatter(points, coors, reduce_type="mean")
    return voxels.voxel_feats, voxels.voxel_coors


def apply_sparse_unet(p, features, voxels, weights):
    """Return 16 features per voxel, and the bird's-eye view's 128 features with their sites."""
    sites, shapes = {1: voxels}, {1: SHAPE}

    def apply_relu(x):
        return p.relu(x).out

    def apply_subm(name, x, level):
        return p.subm_conv3d(x, sites[level], *weights[name]).features

    def downsample(name, x, level):
        *_, kernel, stride, padding = LAYERS[name]
        shape = shapes[level - 1]
        coarse = p.sparse_conv3d(
            x, sites[level - 1], *weights[name], spatial_shape=shape, stride=stride, padding=padding
        )
        sites[level] = coarse.indices
        shapes[level] = (np.add(shape, np.multiply(2, padding)) - kernel) // stride + 1
        return coarse.features

    def upsample(name, x, level):
        *_, stride, padding = LAYERS[name]
        return p.sparse_inverse_conv3d(
            x, sites[level], sites[level - 1], *weights[name], stride=stride, padding=padding
        ).features

    x = apply_relu(apply_subm("input", features, 1))
    x = apply_relu(apply_subm("encode1a", x, 1))
    skips = {1: x}
    for level in 2, 3, 4:
        x = apply_relu(downsample(f"down{level}", x, level))
        x = apply_relu(apply_subm(f"encode{level}a", x, level))
        x = skips[level] = apply_relu(apply_subm(f"encode{level}b", x, level))
    bev = apply_relu(downsample("bev", x, 5))

    for level in 4, 3, 2, 1:
        lateral = apply_relu(apply_subm(f"lateral{level}a", skips[level], level))
        lateral = apply_relu(apply_subm(f"lateral{level}b", lateral, level) + skips[level])
        concatenated = p.concat(x, lateral, axis=1).out
        reduced = concatenated[:, 0::2] + concatenated[:, 1::2]
        x = apply_relu(apply_subm(f"merge{level}", concatenated, level)) + reduced
        x = apply_relu((upsample if level > 1 else apply_subm)(f"up{level}", x, level))
    return x, bev, sites[5]


def build_pipeline(scans, rois, weights):
    """Each of `scans` is [N,4]: x, y, z and reflectance. `rois` [R,7] are boxes in the first."""
    p = Pipeline()
    means, voxels = voxelize_scans(p, scans)
    features, bev, bev_sites = apply_sparse_unet(p, means, voxels, weights)

    # From (scan, z, y, x) to meters. Each later scan is shifted 1 km up, away from the boxes.
    dx, dy, dz = VOXEL_SIZE
    to_meters = [[0, 0, 1000], [0, 0, dz], [0, dy, 0], [dx, 0, 0]]
    centers = p.linear(voxels, to_meters, np.add(EXTENT[:3], np.divide(VOXEL_SIZE, 2))).out
    pooled = p.roiaware_pool3d(rois, centers, features, out_size=14, max_pts_per_voxel=128).pooled

    p.output(voxels=voxels, voxel_features=features, pooled=pooled)
    p.output(bev_sites=bev_sites, bev_features=bev)
    return p


def generate_proposals(points, count=16, seed=0):
    """Return car-sized boxes around random points in range, instead of a trained proposal head."""
    rng = np.random.default_rng(seed)
    xyz = points[:, :3]
    inside = xyz[((xyz > EXTENT[:3]) & (xyz < EXTENT[3:])).all(axis=1)]
    bottoms = rng.permutation(inside)[:count] - (0, 0, 0.8)
    return np.array(
        [[*bottom, 3.9, 1.6, 1.56, rng.uniform(0, np.pi)] for bottom in bottoms]
    ).reshape(-1, 7)


if __name__ == "__main__":
    from command_line import main

    main(
        __doc__,
        lambda *scans: build_pipeline(scans, generate_proposals(scans[0]), create_random_weights()),
        scan_count=2,
    )
