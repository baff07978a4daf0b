"""OpenPCDet's SECOND with seeded weights. As a script, it saves its in-process boxes.

Usage: python -m tests.models.served_second POINTS.npy OUTPUT.npz
"""

# ruff: noqa: E402

import os
import sys
from contextlib import chdir
from pathlib import Path

import pointserve.compat

pointserve.compat.install(redirect_cuda=True)

import numpy as np
import torch
from pcdet.config import cfg, cfg_from_yaml_file
from pcdet.datasets import DatasetTemplate
from pcdet.models import build_network, load_data_to_gpu

with chdir(Path(os.environ["POINTSERVE_OPENPCDET"], "tools")):
    cfg_from_yaml_file("cfgs/kitti_models/second.yaml", cfg)
# An untrained model has no score above the configured threshold.
cfg.MODEL.POST_PROCESSING.SCORE_THRESH = 0.0
dataset = DatasetTemplate(cfg.DATA_CONFIG, cfg.CLASS_NAMES, training=False)
torch.manual_seed(0)
network = build_network(cfg.MODEL, len(cfg.CLASS_NAMES), dataset).eval()
# With the default initialization the features vanish, and the boxes would not depend on the scan.
for name, weight in network.named_parameters():
    if name.startswith("backbone") and weight.ndim > 1:
        torch.nn.init.kaiming_normal_(weight)


def detect(points):
    batch = dataset.collate_batch([dataset.prepare_data({"points": points.numpy()})])
    load_data_to_gpu(batch)
    [prediction], _ = network(batch)
    return {"boxes": prediction["pred_boxes"], "scores": prediction["pred_scores"]}


model = pointserve.Model(
    detect,
    inputs={"points": ("float32", (-1, 4))},
    outputs={"boxes": ("float32", (-1, 7)), "scores": ("float32", (-1,))},
)

if __name__ == "__main__":
    with torch.no_grad():
        np.savez(sys.argv[2], **detect(torch.from_numpy(np.load(sys.argv[1]))))
