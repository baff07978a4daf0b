"""A small sparse U-Net, and its input."""

import numpy as np
import torch

import pointserve.torch as pt

GRID = (8, 32, 32)


def create_backbone():
    torch.manual_seed(0)
    return pt.SparseSequential(
        pt.SubMConv3d(4, 16, 3),
        pt.SubMConv3d(16, 16, 3),
        pt.SparseConv3d(16, 32, 3, 2, 1),
        pt.SubMConv3d(32, 32, 3),
        pt.SubMConv3d(32, 32, 3),
        pt.SparseInverseConv3d(32, 16, 3),
    )


def create_input(site_count, device):
    rng = np.random.default_rng(0)
    sites = rng.permutation(np.argwhere(np.ones((1, *GRID))))[:site_count].astype(np.int32)
    features = rng.random((site_count, 4), np.float32)
    return pt.SparseTensor(*(torch.tensor(a, device=device) for a in (features, sites)), GRID, 1)
