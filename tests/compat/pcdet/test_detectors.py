"""OpenPCDet's unmodified detectors. Run them with `pytest tests/compat/pcdet -m peers`.

POINTSERVE_OPENPCDET names a checkout, which need not be built. Its Python requirements must be
installed, with av2, kornia and pandas, which it imports too. POINTSERVE_SCANS and
POINTSERVE_PEER_PYTHON are as in tests/peers/conftest.py.
"""

import math
import os
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.worker import ROOT
from tests.compat.scripts import run_python
from tests.peers.remote import in_peer_process

pytestmark = pytest.mark.peers

# Each detector's configuration, and its number of sparse convolutions.
DETECTORS = {
    "SECOND": ("kitti_models/second", 12),
    "Part-A2": ("kitti_models/PartA2", 32),
    "PV-RCNN": ("kitti_models/pv_rcnn", 12),
    "PV-RCNN++": ("kitti_models/pv_rcnn_plusplus_reproduced_by_community", 12),
    "Voxel-R-CNN": ("kitti_models/voxel_rcnn_car", 12),
    "PointRCNN": ("kitti_models/pointrcnn", 0),
    "VoxelNeXt": ("nuscenes_models/cbgs_voxel0075_voxelnext", 104),
}


def get_directory(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable]).resolve()


def run_redirected(checkout, script, *arguments):
    """Run `script` under `pointserve run --redirect-cuda`, and return its output."""
    paths = [checkout, checkout / "tools", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = "-m", "pointserve", "run", "--redirect-cuda", script, *arguments
    process = run_python(*command, environment=environment)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout + process.stderr


def create_report(task, detector, output_directory):
    checkout, scans = get_directory("POINTSERVE_OPENPCDET"), get_directory("POINTSERVE_SCANS")
    script, config = Path(__file__).with_name("run_detector.py"), DETECTORS[detector][0]
    run_redirected(checkout, script, task, checkout, config, scans, output_directory)
    return torch.load(output_directory / "report.pt")


@pytest.fixture(scope="module", params=DETECTORS)
def detector(request):
    return request.param


@pytest.fixture(scope="module")
def report(detector, tmp_path_factory):
    return create_report("train", detector, tmp_path_factory.mktemp(detector))


def test_a_training_step_gives_every_stage_a_gradient(report):
    assert 0 < report["loss"] < math.inf
    stage_norms = defaultdict(float)
    for name, norm in report["gradient_norms"].items():
        stage_norms[name.partition(".")[0]] += norm
    assert len(stage_norms) >= 2
    assert all(0 < norm < math.inf for norm in stage_norms.values()), stage_norms
    # Heads are excluded: a regression branch has no gradient without a positive target.
    for name, norm in report["gradient_norms"].items():
        assert norm > 0 or not (name.startswith("backbone_3d") and name.endswith("weight")), name


def test_evaluation_returns_finite_boxes_and_scores(report):
    boxes, scores = report["boxes"], report["scores"]
    assert len(boxes) == len(scores) > 0
    assert boxes.isfinite().all()
    assert ((scores >= 0) & (scores <= 1)).all()


def test_the_checkpoint_loader_updates_every_sparse_convolution(detector, report):
    keys = report["sparse_keys"]
    assert len(keys) == DETECTORS[detector][1]
    assert report["loaded_keys"] == {"spconv 1": keys, "spconv 2": keys}


@in_peer_process
def require_spconv():
    import spconv  # noqa: F401


def sort_by_site(outputs):
    """Sort the encoded rows, whose order spconv does not specify."""
    order = np.lexsort(outputs["indices"].numpy().T)
    return outputs | {name: outputs[name][order] for name in ("indices", "features")}


@pytest.mark.parametrize("name", [name for name, (_, count) in DETECTORS.items() if count])
def test_weights_from_spconv_give_its_backbone_outputs(name, tmp_path):
    require_spconv()
    outputs = create_report("compare", name, tmp_path)
    actual, expected = sort_by_site(outputs["actual"]), sort_by_site(outputs["expected"])
    assert expected["features"].std() > 0.1
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_the_original_autograd_functions_agree_with_the_replaced_wrappers():
    checkout, scans = get_directory("POINTSERVE_OPENPCDET"), get_directory("POINTSERVE_SCANS")
    output = run_redirected(checkout, Path(__file__).with_name("compare_wrappers.py"), scans)
    assert "compared 15 functions" in output


def write_custom_dataset(directory, scan_directory):
    """Write the KITTI scan in the format of OpenPCDet's `CustomDataset`."""
    for name in "ImageSets", "points", "labels":
        (directory / name).mkdir(parents=True)
    # The one-cycle schedule divides by zero with fewer than 3 steps.
    (directory / "ImageSets/train.txt").write_text("0\n" * 3)
    (directory / "ImageSets/val.txt").write_text("0\n")
    points = np.fromfile(scan_directory / "kitti.bin", np.float32).reshape(-1, 4)
    np.save(directory / "points/0.npy", points)
    boxes = np.load(scan_directory / "kitti_boxes.npy")
    boxes[:, 2] += boxes[:, 5] / 2
    # Ground-truth sampling needs a label of each class.
    names = ["Vehicle"] * 4 + ["Pedestrian", "Cyclist"]
    np.savetxt(directory / "labels/0.txt", np.column_stack([boxes.astype(str), names]), fmt="%s")


def test_train_script_trains_saves_and_evaluates(tmp_path, monkeypatch):
    # train.py writes its outputs inside the checkout.
    for name in "pcdet", "tools":
        shutil.copytree(get_directory("POINTSERVE_OPENPCDET") / name, tmp_path / name)
    write_custom_dataset(tmp_path / "data/custom", get_directory("POINTSERVE_SCANS"))
    monkeypatch.chdir(tmp_path / "tools")
    script = tmp_path / "create_infos.py"
    script.write_text(
        "import runpy; runpy.run_module('pcdet.datasets.custom.custom_dataset', None, '__main__')"
    )
    dataset_config = "cfgs/dataset_configs/custom_dataset.yaml"
    run_redirected(tmp_path, script, "create_custom_infos", dataset_config)
    options = "--cfg_file cfgs/custom_models/second.yaml --epochs 1 --batch_size 1 --workers 1"
    options += " --wo_gpu_stat --set DATA_CONFIG.POINT_CLOUD_RANGE [0,-16,-2,40,16,4]"
    log = run_redirected(tmp_path, "train.py", *options.split())
    assert "Not updated weight" not in log
    assert "Car AP@" in log
    assert "End evaluation" in log
