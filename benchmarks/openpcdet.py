"""OpenPCDet's unmodified backbones, on whichever library `import spconv` finds.

The peers' worker imports this module too, so it must run on Python 3.11.
"""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

_PACKAGES = "pcdet", "pcdet.utils", "pcdet.models", "pcdet.models.backbones_3d"


@cache
def _import_backbone_class(name: str) -> Any:
    """Import one class without its packages' `__init__`, which need the compiled extensions."""
    checkout = Path(os.environ["POINTSERVE_OPENPCDET"])
    for package in _PACKAGES:
        module = sys.modules.setdefault(package, ModuleType(package))
        module.__path__ = [str(checkout.joinpath(*package.split(".")))]
    # `pcdet.utils.common_utils` imports it for data loading only.
    if "SharedArray" not in sys.modules and not find_spec("SharedArray"):
        sys.modules["SharedArray"] = ModuleType("SharedArray")
    module_name = "spconv_unet" if name == "UNetV2" else "spconv_backbone"
    return getattr(import_module(f"{_PACKAGES[-1]}.{module_name}"), name)


class OpenPCDetBackbone(torch.nn.Module):
    """Calls the backbone on a sparse tensor's data, and returns its last sparse output."""

    def __init__(self, name: str, spatial_shape: tuple[int, ...]) -> None:
        super().__init__()
        depth, height, width = spatial_shape
        self.backbone = _import_backbone_class(name)(
            model_cfg={"USE_BIAS": False},  # spconv rejects a bias on a CPU.
            input_channels=4,
            grid_size=np.array([width, height, depth - 1]),
            # Only UNetV2 uses these, for the voxels' centres, which are not compared.
            voxel_size=[1, 1, 1],
            point_cloud_range=np.array([0, 0, 0, width, height, depth - 1]),
        )

    def forward(self, x: Any) -> Any:
        batch = dict(voxel_features=x.features, voxel_coords=x.indices, batch_size=x.batch_size)
        batch = self.backbone(batch)
        if "point_features" in batch:
            return x.replace_feature(batch["point_features"])
        return batch["encoded_spconv_tensor"]
