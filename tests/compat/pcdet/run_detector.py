"""Runs one of OpenPCDet's detectors under `pointserve run --redirect-cuda`, for test_detectors.py.

Usage: run_detector.py TASK CHECKOUT CONFIG SCAN_DIRECTORY OUTPUT_DIRECTORY. It writes report.pt.
"""

import json
import logging
import os
import sys
from pathlib import Path

import numpy as np
import torch
from pcdet.config import cfg, cfg_from_yaml_file
from pcdet.datasets import DatasetTemplate
from pcdet.models import build_network, load_data_to_gpu, model_fn_decorator
from pcdet.utils.spconv_utils import find_all_spconv_keys
from train_utils.optimization import build_optimizer

from tests.compat.pcdet.reference_backbone import run_reference_backbone


class ScanDataset(DatasetTemplate):
    """Repeats one scan. Only the KITTI scan has labels, so every detector is trained on it."""

    def __init__(self, scan_directory, training):
        super().__init__(cfg.DATA_CONFIG, cfg.CLASS_NAMES, training)
        self.points = np.fromfile(scan_directory / "kitti.bin", np.float32).reshape(-1, 4)
        self.boxes = np.load(scan_directory / "kitti_boxes.npy")
        self.boxes[:, 2] += self.boxes[:, 5] / 2
        if cfg.DATA_CONFIG.DATASET == "NuScenesDataset":
            if not training:
                scan = np.fromfile(scan_directory / "nuscenes.pcd.bin", np.float32)
                self.points = scan.reshape(-1, 5)[:, :4]
            # Timestamps and velocities of 0.
            self.points = np.pad(self.points, ((0, 0), (0, 1)))
            self.boxes = np.pad(self.boxes, ((0, 0), (0, 2)))

    def __getitem__(self, index):
        names = np.full(len(self.boxes), cfg.CLASS_NAMES[0])
        sample = dict(points=self.points.copy(), gt_boxes=self.boxes.copy(), gt_names=names)
        return self.prepare_data(sample)

    def create_batch(self, batch_size):
        return self.collate_batch([self[index] for index in range(batch_size)])


def create_model(dataset):
    return build_network(cfg.MODEL, len(cfg.CLASS_NAMES), dataset)


def load_checkpoint(model, state, output_directory):
    """Load `state` from a file with OpenPCDet's loader, which skips weights of another shape."""
    path = output_directory / "checkpoint.pth"
    torch.save({"model_state": state}, path, _use_new_zipfile_serialization=False)
    model.load_params_from_file(str(path), logging.getLogger())


def train_and_evaluate(scan_directory, output_directory):
    dataset = ScanDataset(scan_directory, training=True)
    model = create_model(dataset).cuda().train()
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = 1  # The evaluation then has real statistics after one step.
    optimizer = build_optimizer(model, cfg.OPTIMIZATION)
    loss = model_fn_decorator()(model, dataset.create_batch(2)).loss
    loss.backward()
    gradient_norms = {
        name: 0.0 if parameter.grad is None else parameter.grad.norm().item()
        for name, parameter in model.named_parameters()
    }
    optimizer.lr = 1e-5
    optimizer.step()

    # An untrained model has no score above the thresholds, and NMS would get no boxes.
    for section in cfg.MODEL, cfg.MODEL.get("DENSE_HEAD", {}):
        section.get("POST_PROCESSING", {})["SCORE_THRESH"] = 0.0
    batch = ScanDataset(scan_directory, training=False).create_batch(1)
    load_data_to_gpu(batch)
    with torch.no_grad():
        [prediction], _ = model.eval()(batch)

    sparse_keys = sorted(find_all_spconv_keys(model))
    return {
        "loss": loss.item(),
        "gradient_norms": gradient_norms,
        "boxes": prediction["pred_boxes"],
        "scores": prediction["pred_scores"],
        "sparse_keys": sparse_keys,
        "loaded_keys": {
            layout: find_loaded_keys(model, sparse_keys, layout, output_directory)
            for layout in ("spconv 1", "spconv 2")
        },
    }


def find_loaded_keys(model, keys, layout, output_directory):
    """Save random weights for `keys` in `layout`, and return the keys that the loader restores."""
    expected = {key: torch.randn_like(model.get_parameter(key)) for key in keys}
    # The loader converts only 3-D weights from spconv 1.
    state = {
        key: weight.movedim(0, -1) if layout == "spconv 1" and weight.ndim == 5 else weight
        for key, weight in expected.items()
    }
    load_checkpoint(model, state, output_directory)
    return [key for key in keys if torch.equal(model.get_parameter(key), expected[key])]


def compare_backbone(scan_directory, output_directory):
    dataset = ScanDataset(scan_directory, training=False)
    model = create_model(dataset).eval()
    batch = dataset.create_batch(1)
    load_data_to_gpu(batch)
    batch = model.vfe(batch)
    state, expected = run_reference_backbone(
        str(Path.cwd().parent),
        type(model.backbone_3d).__module__,
        json.loads(json.dumps(cfg.MODEL.BACKBONE_3D)),
        [array.tolist() for array in map(np.array, (dataset.grid_size, dataset.voxel_size))],
        dataset.point_cloud_range.tolist(),
        batch["voxel_features"].numpy(),
        batch["voxel_coords"].numpy(),
    )
    state = {f"backbone_3d.{key}": torch.tensor(value) for key, value in state.items()}
    load_checkpoint(model, state, output_directory)
    with torch.no_grad():
        batch = model.backbone_3d(batch)
    encoded = batch["encoded_spconv_tensor"]
    actual = {"indices": encoded.indices, "features": encoded.features}
    actual |= {name: batch[name] for name in ("point_features",) if name in batch}
    return {"actual": actual, "expected": {key: torch.tensor(expected[key]) for key in expected}}


def main(task, checkout, config, scan_directory, output_directory):
    os.chdir(Path(checkout, "tools"))
    cfg_from_yaml_file(f"cfgs/{config}.yaml", cfg)
    # Ground-truth sampling needs the whole dataset's database.
    cfg.DATA_CONFIG.DATA_AUGMENTOR.DISABLE_AUG_LIST = ["gt_sampling"]
    torch.manual_seed(0)
    np.random.seed(0)
    run_task = {"train": train_and_evaluate, "compare": compare_backbone}[task]
    report = run_task(Path(scan_directory), Path(output_directory))
    torch.save(report, Path(output_directory, "report.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
