"""A PointNet++ set abstraction: sample centers, group their neighbors, and encode each group."""

from itertools import pairwise

import numpy as np

from pointserve import Pipeline

CENTER_COUNT, RADIUS, NEIGHBOR_COUNT = 2048, 0.8, 32
CHANNELS = (4, 32, 32, 64)


def create_random_weights(seed=0):
    rng = np.random.default_rng(seed)
    return [
        (rng.standard_normal((c_in, c_out), "f") / c_in**0.5, rng.standard_normal(c_out, "f") / 10)
        for c_in, c_out in pairwise(CHANNELS)
    ]


def build_pipeline(points, weights):
    """`points` [N,4] are x, y, z and reflectance."""
    p = Pipeline()
    xyz = p.slice(points, stop=3, axis=1).out
    centers = p.gather(xyz, p.furthest_point_sampling(xyz, num_points=CENTER_COUNT).indices).out
    groups = p.ball_query(xyz, centers, r=RADIUS, k=NEIGHBOR_COUNT).indices

    # [center, neighbor, channel]: positions relative to the center, and unchanged reflectance.
    origins = p.concat(centers, np.zeros((CENTER_COUNT, 1), points.dtype), axis=1).out
    x = p.gather(points, groups).out - origins.reshape(CENTER_COUNT, 1, 4)

    for weight, bias in weights:
        x = p.relu(p.linear(x, weight, bias).out).out
    p.output(centres=centers, features=x.max(axis=1))
    return p


if __name__ == "__main__":
    from command_line import main

    main(__doc__, lambda points: build_pipeline(points, create_random_weights()))
