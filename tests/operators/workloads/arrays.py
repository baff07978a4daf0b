"""Arrays for the calls that test the limits."""

import numpy as np


def ones(*shape):
    return np.ones(shape, np.float32)


def zeros(*shape):
    return np.zeros(shape, np.int32)


def draw_uniform(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def create_cube_sites(size, spacing=1):
    return np.argwhere(np.ones((1, size, size, size))).astype(np.int32) * spacing


def create_equal_boxes(count):
    return np.tile(np.float32([1, 1, 0, 2, 2, 2, 0]), (count, 1))


def create_equal_points(point_count):
    return {"x": ones(point_count, 3), "y": ones(point_count, 3)}
