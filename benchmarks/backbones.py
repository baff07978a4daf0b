"""Sparse backbones written against `spconv.pytorch`, which is passed in: the real one, or ours.

The peers' worker imports this module too, so it must run on Python 3.11.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.agreement import Array
from benchmarks.openpcdet import OpenPCDetBackbone

# Any other name is a class of OpenPCDet.
BUILT_IN_BACKBONES = "SECOND", "CenterPoint", "U-Net"


def _create_block(spconv: Any, layer: nn.Module) -> nn.Module:
    norm = nn.BatchNorm1d(layer.out_channels, eps=1e-3, momentum=0.01)
    return spconv.SparseSequential(layer, norm, nn.ReLU())


def _create_submanifold_block(spconv: Any, c_in: int, c_out: int, level: int) -> nn.Module:
    layer = spconv.SubMConv3d(c_in, c_out, 3, bias=False, indice_key=f"subm{level}")
    return _create_block(spconv, layer)


def _create_strided_block(spconv: Any, c_in: int, c_out: int, level: int) -> nn.Module:
    layer = spconv.SparseConv3d(c_in, c_out, 3, 2, 1, bias=False, indice_key=f"down{level}")
    return _create_block(spconv, layer)


def _create_residual_block(spconv: Any, channels: int, level: int) -> nn.Module:
    class ResidualBlock(spconv.SparseModule):
        def __init__(self) -> None:
            super().__init__()
            self.first = _create_submanifold_block(spconv, channels, channels, level)
            layer, norm, _ = _create_submanifold_block(spconv, channels, channels, level)
            self.second = spconv.SparseSequential(layer, norm)

        def forward(self, x: Any) -> Any:
            output = self.second(self.first(x))
            return output.replace_feature(torch.relu(output.features + x.features))

    return ResidualBlock()


def _create_encoder(spconv: Any, widths: list[int], is_residual: bool) -> nn.Module:
    """Return four levels of two blocks each, and a last layer that reduces the height."""
    blocks = [_create_submanifold_block(spconv, 4, widths[0], 0)]
    for level, width in enumerate(widths):
        if level:
            blocks.append(_create_strided_block(spconv, widths[level - 1], width, level))
        if is_residual:
            blocks += [_create_residual_block(spconv, width, level) for _ in range(2)]
        else:
            count = 2 if level else 1
            blocks += [_create_submanifold_block(spconv, width, width, level) for _ in range(count)]
    last = spconv.SparseConv3d(widths[-1], 128, (3, 1, 1), (2, 1, 1), bias=False)
    return spconv.SparseSequential(*blocks, _create_block(spconv, last))


def _create_unet(spconv: Any, widths: list[int], level: int) -> nn.Module:
    """Return the levels from `level` down, with a skip connection around the lower ones."""
    width = widths[level]
    if level == len(widths) - 1:
        return _create_residual_block(spconv, width, level)

    class Level(spconv.SparseModule):
        def __init__(self) -> None:
            super().__init__()
            lower, key = widths[level + 1], f"down{level + 1}"
            self.encoder = _create_residual_block(spconv, width, level)
            self.lower = spconv.SparseSequential(
                _create_strided_block(spconv, width, lower, level + 1),
                _create_unet(spconv, widths, level + 1),
                _create_block(spconv, spconv.SparseInverseConv3d(lower, width, 3, key, bias=False)),
            )
            self.decoder = _create_submanifold_block(spconv, 2 * width, width, level)

        def forward(self, x: Any) -> Any:
            skip = self.encoder(x)
            merged = torch.cat([skip.features, self.lower(skip).features], 1)
            return self.decoder(skip.replace_feature(merged))

    return Level()


@cache
def create_backbone(
    spconv: Any, name: str, is_training: bool, spatial_shape: tuple[int, ...] = ()
) -> nn.Module:
    """Return a model whose initial weights do not depend on the library or the torch version.

    Only OpenPCDet's models need `spatial_shape`.
    """
    if name not in BUILT_IN_BACKBONES:
        model = OpenPCDetBackbone(name, spatial_shape)
    elif name == "U-Net":
        stem = _create_submanifold_block(spconv, 4, 16, 0)
        model = spconv.SparseSequential(stem, _create_unet(spconv, [16, 32, 64, 64], 0))
    else:
        is_residual = name == "CenterPoint"
        model = _create_encoder(spconv, [16, 32, 64, 128 if is_residual else 64], is_residual)
    rng = np.random.default_rng(0)
    for weight in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        # About half of the taps are occupied, so this keeps the features from vanishing.
        deviation = math.sqrt(4 / weight[0].numel())
        weight.data = torch.from_numpy(rng.normal(0, deviation, weight.shape).astype(np.float32))
    return model.train(is_training)


def _create_input(spconv: Any, features: Array, indices: Array, spatial_shape: list[int]) -> Any:
    """Return a new tensor, so that each call builds its kernel maps."""
    tensors = torch.from_numpy(features), torch.from_numpy(indices)
    return spconv.SparseConvTensor(*tensors, spatial_shape, int(indices[-1, 0]) + 1)


@torch.no_grad()
def run_forward(spconv: Any, name: str, **inputs: Any) -> Any:
    model = create_backbone(spconv, name, False, tuple(inputs["spatial_shape"]))
    return model(_create_input(spconv, **inputs))


def run_training_step(spconv: Any, name: str, **inputs: Any) -> Any:
    """Run the forward pass, the backward pass and SGD, and return the forward output."""
    model = create_backbone(spconv, name, True, tuple(inputs["spatial_shape"]))
    # A learning rate of 0 does the same work, and keeps the outputs of all calls equal.
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    output = model(_create_input(spconv, **inputs))
    output.features.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return output
