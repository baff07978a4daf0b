"""Constructors for the tests' inputs, and for outputs that an extension function must overwrite."""

import torch


def to_int32(values):
    return torch.tensor(values, dtype=torch.int32)


def to_float32(values):
    return torch.tensor(values, dtype=torch.float32)


def create_points(*x_coordinates):
    """Return points [N, 3] on the x axis."""
    return to_float32([[x, 0, 0] for x in x_coordinates])


def allocate_floats(*shape):
    return torch.full(shape, torch.nan)


def allocate_indices(*shape):
    return torch.full(shape, -99, dtype=torch.int32)


def assert_values(actual, expected):
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=actual.dtype))
