"""mmdet3d's unmodified models, built from its own configurations.

They run on a simulated scan, or on the scans in POINTSERVE_SCANS (see tests/peers/conftest.py).
"""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import pointserve
from benchmarks.scenes import REAL_SCANS
from tests.compat.mmcv_worker import run_in_worker, stop_worker

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not find_spec("mmdet3d"), reason="requires mmdet3d")
teardown_module = stop_worker

SCAN_DIRECTORY = os.environ.get("POINTSERVE_SCANS")
CENTERPOINT = "centerpoint/centerpoint_voxel01_second_secfpn_8xb4-cyclic-20e_nus-3d.py"
MVXNET = "mvxnet/mvxnet_fpn_dv_second_secfpn_8xb2-80e_kitti-3d-3class.py"


@pytest.fixture(params=REAL_SCANS if SCAN_DIRECTORY else ["simulated"])
def scan(request):
    if SCAN_DIRECTORY:
        return pointserve.read_points(Path(SCAN_DIRECTORY, REAL_SCANS[request.param][0]))
    return pointserve.simulate_scan(10_000).points


def read_config(name):
    import mmdet3d
    from mmengine import Config, init_default_scope

    init_default_scope("mmdet3d")
    return Config.fromfile(Path(mmdet3d.__file__).parent / ".mim/configs" / name)


def build_module(config):
    from mmdet3d.registry import MODELS

    return MODELS.build(config)


def to_points(scan, column_count):
    """Return the first `column_count` columns of `scan`, padded with zeros."""
    return torch.nn.functional.pad(torch.tensor(scan), (0, column_count - scan.shape[1]))


def assert_step_reduces_loss(module, compute_loss):
    """Take one gradient step that should reduce the loss by 0.1%, and check the reduction."""
    loss = compute_loss()
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in module.named_parameters()}
    # A bias before batch normalization has no effect.
    unused = [name for name, x in gradients.items() if x is None or (x.ndim > 1 and not x.any())]
    assert not unused, unused
    expected = loss.item() / 1000
    squared_norm = torch.nn.utils.get_total_norm(gradients.values()).item() ** 2
    torch.optim.SGD(module.parameters(), lr=expected / squared_norm).step()
    with torch.no_grad():
        actual = (loss - compute_loss()).item()
    assert actual == pytest.approx(expected, rel=0.5), (actual, expected)


@run_in_worker
def test_centerpoint_trains_and_predicts(scan):
    from mmdet3d.structures import Det3DDataSample, LiDARInstance3DBoxes
    from mmengine.structures import InstanceData

    model = build_module(read_config(CENTERPOINT).model)
    assert type(model.pts_middle_encoder).__name__ == "SparseEncoder"
    assert type(model.pts_bbox_head).__name__ == "CenterHead"
    # One box of each class, with a velocity of 0.
    boxes = torch.tensor([[5.0 + 4 * label, 2, -1.7, 3, 2, 1.5, 0.3, 0, 0] for label in range(10)])
    sample = Det3DDataSample(metainfo={"box_type_3d": LiDARInstance3DBoxes})
    sample.gt_instances_3d = InstanceData(
        bboxes_3d=LiDARInstance3DBoxes(boxes, box_dim=9), labels_3d=torch.arange(10)
    )
    batch = {"inputs": {"points": [to_points(scan, 5)]}, "data_samples": [sample]}
    inputs = model.data_preprocessor(batch, training=True)
    assert_step_reduces_loss(model, lambda: model.parse_losses(model(**inputs, mode="loss"))[0])
    with torch.no_grad():
        [prediction] = model.eval().test_step(batch)
    predicted_boxes = prediction.pred_instances_3d.bboxes_3d.tensor
    assert len(predicted_boxes) > 0
    assert predicted_boxes.isfinite().all()


@run_in_worker
def test_dynamic_vfe_and_sparse_encoder_train(scan):
    config = read_config(MVXNET).model
    assert config.pts_voxel_encoder.type == "DynamicVFE"
    encoders = torch.nn.ModuleList(
        [build_module(config.pts_voxel_encoder), build_module(config.pts_middle_encoder)]
    )
    points = [to_points(scan, 4)]
    voxels = build_module(config.data_preprocessor).voxelize(points, None)
    image_features = [torch.randn(1, 256, 32 >> level, 64 >> level) for level in range(5)]
    # An orthographic camera, since PointFusion divides by the depth of every point.
    projection = np.array([[3, 0, 0, 0], [0, 1.5, 0, 64], [0, 0, 0, 1], [0, 0, 0, 1]])
    image_metadata = {"lidar2img": projection, "img_shape": (128, 256), "input_shape": (128, 256)}

    def compute_loss():
        features, coordinates = encoders[0](
            voxels["voxels"], voxels["coors"], points, image_features, [image_metadata]
        )
        bev_features = encoders[1](features, coordinates, 1)
        assert bev_features.shape == (1, 256, 200, 176)
        return bev_features.square().mean()

    assert_step_reduces_loss(encoders, compute_loss)


@run_in_worker
def test_pointnet2_trains(scan):
    config = read_config("_base_/models/votenet.py").model.backbone
    assert config.type == "PointNet2SASSG"
    backbone = build_module(config)
    points = to_points(scan, 4)[None]

    def compute_loss():
        outputs = backbone(points)
        assert outputs["fp_features"][-1].shape == (1, 256, 1024)
        assert outputs["fp_xyz"][-1].equal(points[:, outputs["fp_indices"][-1][0], :3])
        return outputs["fp_features"][-1].square().mean()

    assert_step_reduces_loss(backbone, compute_loss)


@run_in_worker
def test_sparse_encoder_loads_a_checkpoint_from_mmcv():
    from mmengine.runner import load_state_dict

    config = read_config(CENTERPOINT).model.pts_middle_encoder
    source, target = build_module(config), build_module(config)
    assert source.conv_input[0].weight.shape == (16, 3, 3, 3, 5)
    checkpoint = {
        name: value.movedim(0, 4) if value.ndim == 5 else value
        for name, value in source.state_dict().items()
    }
    load_state_dict(target, checkpoint, strict=True)
    torch.testing.assert_close(target.state_dict(), source.state_dict())
