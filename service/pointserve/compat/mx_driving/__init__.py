"""`mx_driving`: the operators of Huawei's DrivingSDK, on any device that pointserve supports."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from pointserve.compat.mx_driving import _C, patcher  # noqa: F401
from pointserve.compat.mx_driving.modules import layers, sparse_conv
from pointserve.compat.mx_driving.modules.layers import *
from pointserve.compat.mx_driving.modules.sparse_conv import *
from pointserve.compat.mx_driving.ops import (
    attention,
    bev,
    box_overlap,
    box_points,
    dense,
    neighbors,
    scatter,
    targets,
    unimplemented,
    voxels,
)
from pointserve.compat.mx_driving.ops.attention import *
from pointserve.compat.mx_driving.ops.bev import *
from pointserve.compat.mx_driving.ops.box_overlap import *
from pointserve.compat.mx_driving.ops.box_points import *
from pointserve.compat.mx_driving.ops.dense import *
from pointserve.compat.mx_driving.ops.neighbors import *
from pointserve.compat.mx_driving.ops.scatter import *
from pointserve.compat.mx_driving.ops.targets import *
from pointserve.compat.mx_driving.ops.unimplemented import *
from pointserve.compat.mx_driving.ops.voxels import *
from pointserve.compat.mx_driving.patcher import default_patcher_builder, patch_mmcv_version  # noqa: F401

KNOWN_DIFFERENCES = {
    "torch_npu": (
        "It is not replaced. Remove `import torch_npu` and `.npu()`, or make them conditional."
    ),
    "All operators": (
        "The NPU's limits on shapes, dtypes and empty inputs are not enforced, so a call that "
        "succeeds here can fail there; [Ascend](ascend.md) describes them. Of the "
        "`torch.autograd.Function` classes, only `MultiScaleDeformableAttnFunction` exists, and it "
        "has only `apply`."
    ),
}

# A type checker cannot evaluate this list, and follows the imports instead.
if not TYPE_CHECKING:
    _MODULES = (
        *(attention, bev, box_overlap, box_points, dense, layers, neighbors),
        *(scatter, sparse_conv, targets, unimplemented, voxels),
    )
    __all__ = [name for module in _MODULES for name in module.__all__]
