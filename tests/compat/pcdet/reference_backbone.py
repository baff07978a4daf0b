"""Runs one of OpenPCDet's sparse backbones on the real spconv, in the peers' interpreter."""

import numpy as np

from tests.peers.remote import in_peer_process


@in_peer_process
def run_reference_backbone(checkout, module_name, config, grid, extent, features, coordinates):
    """Return the state of a randomly initialized backbone, and its outputs."""
    import sys
    from importlib import import_module
    from types import ModuleType

    import spconv.pytorch
    import torch

    # These packages' `__init__.py` import compiled extensions that the backbones do not use.
    for name in "pcdet", "pcdet.models", "pcdet.models.backbones_3d":
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [f"{checkout}/{name.replace('.', '/')}"]
    sys.modules["SharedArray"] = ModuleType("SharedArray")
    spconv.pytorch.ops.get_current_stream = lambda: 0

    torch.manual_seed(1)
    backbone = getattr(import_module(module_name), config["NAME"])(
        config, features.shape[1], np.array(grid[0]), voxel_size=grid[1], point_cloud_range=extent
    )
    norms = [module for module in backbone.modules() if isinstance(module, torch.nn.BatchNorm1d)]
    batch = dict(voxel_features=features, voxel_coords=coordinates, batch_size=1)
    with torch.no_grad():
        # Without real statistics, the outputs of a random deep model are almost 0.
        for norm in norms:
            norm.momentum = 1
        backbone(dict(batch))
        # The convolutions stay in training mode, since spconv's fused bias needs CUDA.
        for norm in norms:
            norm.eval()
        batch = backbone(batch)
    encoded = batch["encoded_spconv_tensor"]
    outputs = {"indices": encoded.indices, "features": encoded.features}
    outputs |= {name: batch[name] for name in ("point_features",) if name in batch}
    return dict(backbone.state_dict()), outputs
