"""Single sparse convolutions: spconv's CUDA build and spconv-triton. Each call builds its map."""

from collections.abc import Mapping
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.peers import register_peer


# Tensors hash by identity, so a row creates its layer once.
@lru_cache(maxsize=1)
def _create_layer(spconv: Any, class_name: str, weight: Tensor, **options: int) -> Any:
    *kernel_size, c_in, c_out = weight.shape
    layer = getattr(spconv, class_name)(c_in, c_out, kernel_size, bias=False, **options)
    layer.weight.data = weight.movedim(-1, 0).contiguous()
    return layer.requires_grad_(False).eval()


@lru_cache(maxsize=1)
def _compute_bounds(indices: Tensor) -> list[int]:
    """Return the batch size and the spatial shape, which a user of spconv knows in advance."""
    return (indices.amax(0) + 1).tolist()


@torch.no_grad()
def _run_submanifold(
    package: str, features: Tensor, indices: Tensor, weight: Tensor
) -> Mapping[str, Tensor]:
    spconv = import_module(f"{package}.pytorch")
    batch_size, *spatial_shape = _compute_bounds(indices)
    x = spconv.SparseConvTensor(features, indices, spatial_shape, batch_size)
    return {"features": _create_layer(spconv, "SubMConv3d", weight)(x).features}


@torch.no_grad()
def _run_strided(
    package: str,
    features: Tensor,
    indices: Tensor,
    weight: Tensor,
    spatial_shape: list[int],
    **options: int,
) -> Mapping[str, Tensor]:
    spconv = import_module(f"{package}.pytorch")
    x = spconv.SparseConvTensor(features, indices, spatial_shape, _compute_bounds(indices)[0])
    _create_layer(spconv, "SparseConv3d", weight, **options)(x)
    return {}  # The order of the peers' output sites is unspecified.


for peer_name, package_name in ("spconv", "spconv"), ("spconv-triton", "spconv_triton"):
    if find_spec(package_name):
        register_peer(peer_name, "subm_conv3d")(partial(_run_submanifold, package_name))
        register_peer(peer_name, "sparse_conv3d")(partial(_run_strided, package_name))
