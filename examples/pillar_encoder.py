"""A dynamic pillar encoder: each pillar's points become one feature vector, and none is dropped."""

import numpy as np

from pointserve import Pipeline

PILLAR_SIZE = (0.16, 0.16, 4)
EXTENT = (0, -39.68, -3, 69.12, 39.68, 1)
CHANNELS = 64


def create_random_weights(seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((7, CHANNELS), "f"), rng.standard_normal(CHANNELS, "f")


def build_pipeline(points, weights):
    """`points` [N,4] are x, y, z and reflectance."""
    p = Pipeline()
    coors = p.dynamic_voxelize(points, voxel_size=PILLAR_SIZE, coors_range=EXTENT).coors

    # Append each point's offset from the mean of its pillar.
    xyz = p.slice(points, stop=3, axis=1).out
    means = p.dynamic_scatter(xyz, coors, reduce_type="mean")
    offsets = xyz - p.gather(means.voxel_feats, means.point_to_voxel).out
    point_features = p.concat(points, offsets, axis=1).out

    encoded = p.linear(point_features, *weights).out
    maxima = p.scatter_max(encoded, means.point_to_voxel).out
    # ReLU commutes with max, and there are fewer pillars than points.
    p.output(features=p.relu(maxima).out, coors=means.voxel_coors)
    return p


if __name__ == "__main__":
    from command_line import main

    main(__doc__, lambda points: build_pipeline(points, create_random_weights()))
