"""The mmcv drop-in modules against the operators that real mmcv and spconv run on a CPU."""

import inspect
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import pointserve
from benchmarks.peers.registry import run_source
from benchmarks.worker import Worker, find_peer_python
from tests.compat.mmcv_worker import get_worker, stop_worker

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(not find_spec("mmdet3d"), reason="requires mmcv-lite and mmdet3d"),
]
teardown_module = stop_worker


@pytest.fixture(scope="module")
def peer():
    """A worker of its own, since mmdet3d patches spconv. spconv has a data race on a CPU."""
    worker = Worker(find_peer_python(), {"OMP_NUM_THREADS": "1"})
    yield worker
    worker.close()


def call_function(worker, function, *args):
    """Run a self-contained function in `worker`. Arrays arrive as tensors, and return as arrays."""
    return worker.call(run_source, inspect.getsource(function), function.__name__, args, {})


def call_in_peer(peer, function, *args):
    try:
        return call_function(peer, function, *args)
    except ImportError as error:
        pytest.skip(f"an import failed in the peers' interpreter: {error}")


def assert_same_outputs(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert array.any(), name
        # Integers must be equal.
        np.testing.assert_allclose(actual[name], array, 0, 1e-4, err_msg=name, strict=True)


def run_operators(points, boxes, scores):
    import torch
    from mmcv import ops

    grid = [0.1, 0.1, 0.2], [-51.2, -51.2, -5, 51.2, 51.2, 3]
    voxels, coordinates, counts = ops.Voxelization(*grid, 5, max_voxels=8000)(points)
    rotated = boxes[:, [0, 1, 3, 4, 6]]
    corners = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 3:5]], 1)
    labels = torch.arange(len(boxes)) % 3
    return {
        "voxels": voxels,
        "coordinates": coordinates,
        "counts": counts,
        "dynamic": ops.Voxelization(*grid, -1)(points),
        "mask": ops.points_in_boxes_cpu(points[None, :, :3], boxes[None, :40]),
        "iou": ops.box_iou_rotated(rotated[::2], rotated[1::2]),
        "iof": ops.box_iou_rotated(rotated[::2], rotated[1::2], "iof", True, clockwise=False),
        "detections": ops.nms_rotated(rotated, scores, 0.2)[0],
        "labeled": ops.nms_rotated(rotated, scores, 0.2, labels, clockwise=False)[1],
        "nms": ops.nms(corners, scores, 0.3, offset=1)[1],
        "batched_nms": ops.batched_nms(corners, scores, labels, {"iou_threshold": 0.3})[1],
    }


def test_operators_match_mmcv(peer, points):
    rng = np.random.default_rng(0)
    boxes = np.float32(rng.uniform([0, -10, -2, 1, 1, 1, -4], [20, 10, 0, 5, 3, 2, 4], (400, 7)))
    arguments = points, boxes, rng.permutation(np.linspace(0, 1, 400, dtype=np.float32))
    expected = call_in_peer(peer, run_operators, *arguments)
    assert_same_outputs(call_function(get_worker(), run_operators, *arguments), expected)


def run_attention(inputs, weights=None):
    import torch
    from mmcv.ops import MultiScaleDeformableAttention

    torch.manual_seed(0)
    module = MultiScaleDeformableAttention(batch_first=True).eval()
    if weights is None:
        torch.nn.init.normal_(module.sampling_offsets.weight, std=0.02)
        torch.nn.init.normal_(module.attention_weights.weight, std=0.02)
    else:
        module.load_state_dict(weights)
    output = module(**inputs)
    output.square().mean(-1).sum().backward()
    gradients = {name: parameter.grad for name, parameter in module.named_parameters()}
    return dict(module.state_dict()), {"output": output, **gradients}


@pytest.mark.parametrize("reference_size", [2, 4])
def test_attention_matches_mmcv(peer, reference_size):
    rng = np.random.default_rng(0)
    shapes = np.array([[24, 40], [12, 20], [6, 10], [3, 5]])
    inputs = {
        "query": rng.standard_normal((2, 100, 256), np.float32),
        "value": rng.standard_normal((2, shapes.prod(1).sum(), 256), np.float32),
        "reference_points": rng.random((2, 100, 4, reference_size), np.float32),
        "spatial_shapes": shapes,
    }
    weights, expected = call_in_peer(peer, run_attention, inputs)
    assert_same_outputs(call_function(get_worker(), run_attention, inputs, weights)[1], expected)


def import_mmdet3d(directory):
    """Import our copy of mmdet3d, with mocks for the packages that SparseEncoder does not use."""
    import sys
    from importlib.util import find_spec
    from unittest.mock import MagicMock

    import mmcv
    import spconv.pytorch  # noqa: F401
    import torch._dynamo  # noqa: F401

    mmcv.__version__ = "2.1.0"  # mmdet refuses 2.2.
    sys.path.append(directory)
    for names in [
        ["matplotlib", "matplotlib.patches", "matplotlib.pyplot"],
        ["numba"],
        ["pycocotools", "pycocotools.coco", "pycocotools.cocoeval", "pycocotools.mask"],
        ["shapely", "shapely.geometry"],
        ["six", "six.moves"],
        ["terminaltables"],
        ["tqdm"],
    ]:
        if not find_spec(names[0]):
            sys.modules.update({name: MagicMock() for name in names})
    from mmdet3d.models.layers.spconv import IS_SPCONV2_AVAILABLE

    assert IS_SPCONV2_AVAILABLE


@pytest.fixture(scope="module")
def mmdet3d_peer(peer, tmp_path_factory):
    directory = tmp_path_factory.mktemp("packages")
    for name in "mmdet", "mmdet3d":
        (directory / name).symlink_to(Path(find_spec(name).origin).parent)
    call_in_peer(peer, import_mmdet3d, str(directory))
    return peer


def run_sparse_encoder(config_name, encoder_name, features, indices, weights=None):
    from pathlib import Path

    import mmdet3d
    import torch
    from mmdet3d.registry import MODELS
    from mmengine import Config

    path = Path(mmdet3d.__file__).parent / ".mim/configs/_base_/models" / config_name
    torch.manual_seed(0)
    encoder = MODELS.build(Config.fromfile(path).model[encoder_name])
    arguments = features[:, : encoder.in_channels].contiguous(), indices, 1
    with torch.no_grad():
        if weights is None:
            # Without real statistics, the output of a random network is close to 0.
            for module in encoder.modules():
                if isinstance(module, torch.nn.BatchNorm1d):
                    module.momentum = 1
            encoder(*arguments)
        else:
            encoder.load_state_dict(weights)
        return dict(encoder.state_dict()), encoder.eval()(*arguments)


@pytest.mark.parametrize(
    "config",
    [
        ("second_hv_secfpn_kitti.py", "middle_encoder"),
        ("centerpoint_voxel01_second_secfpn_nus.py", "pts_middle_encoder"),
    ],
    ids=["SECOND", "CenterPoint"],
)
def test_sparse_encoder_matches_spconv(mmdet3d_peer, xyz, config):
    coordinates = pointserve.ops.dynamic_voxelize(
        xyz, 0, voxel_size=(0.1, 0.1, 0.2), coors_range=(-51.2, -51.2, -5, 51.2, 51.2, 3)
    ).coors
    indices = pointserve.ops.unique_voxel(coordinates).voxel_coors
    features = np.random.default_rng(0).standard_normal((len(indices), 5), np.float32)
    arguments = *config, features, indices
    weights, expected = call_function(mmdet3d_peer, run_sparse_encoder, *arguments)
    assert expected.max() > 1
    # mmcv's sparse layers have no CPU kernel, so its checkpoint is spconv's, permuted.
    mmcv_weights = {
        name: np.moveaxis(array, 0, 4) if array.ndim == 5 else array
        for name, array in weights.items()
    }
    for checkpoint in weights, mmcv_weights:
        _, actual = call_function(get_worker(), run_sparse_encoder, *arguments, checkpoint)
        assert_same_outputs({"output": actual}, {"output": expected})
