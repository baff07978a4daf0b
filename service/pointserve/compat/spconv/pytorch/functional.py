"""`spconv.pytorch.functional`. The functions that take index pairs are not implemented."""

import torch

import pointserve.torch as pt
from pointserve.compat.placeholders import create_placeholder
from pointserve.compat.spconv.pytorch.core import SparseConvTensor

__all__ = [
    "implicit_gemm",
    "indice_conv",
    "indice_inverse_conv",
    "indice_maxpool",
    "indice_subm_conv",
    "sparse_add",
    "sparse_add_hash_based",
]

implicit_gemm = create_placeholder("spconv.pytorch.functional.implicit_gemm")
indice_conv = create_placeholder("spconv.pytorch.functional.indice_conv")
indice_inverse_conv = create_placeholder("spconv.pytorch.functional.indice_inverse_conv")
indice_maxpool = create_placeholder("spconv.pytorch.functional.indice_maxpool")
indice_subm_conv = create_placeholder("spconv.pytorch.functional.indice_subm_conv")


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """Add the tensors on the union of their sites, in ascending order."""
    grids = [(x.batch_size, x.spatial_shape) for x in tens]
    if any(grid != grids[0] for grid in grids):
        raise ValueError(f"(batch_size, spatial_shape) are {grids}; expected equal values")
    features, indices = torch.cat([x.features for x in tens]), torch.cat([x.indices for x in tens])
    total = pt.dynamic_scatter(features, indices, reduce_type="sum")
    largest = max(tens, key=lambda x: len(x.indices))
    result = largest.replace_feature(total.voxel_feats)
    result.indices = total.voxel_coors
    if len(result.indices) != len(largest.indices):
        result.indice_dict = {}
    return result


sparse_add_hash_based = sparse_add
