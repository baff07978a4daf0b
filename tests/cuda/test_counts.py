"""Bounds on launches and synchronizations, which cost as much as the arithmetic at LiDAR sizes."""

from importlib import import_module

import pytest
import torch

from benchmarks.backbones import create_backbone as create_drop_in_backbone
from pointserve import ops
from pointserve.compat.spconv import pytorch as spconv
from pointserve.operators import OPERATORS
from tests.cuda.backbone import create_backbone, create_input
from tests.cuda.counting import count_gpu_work
from tests.cuda.harness import requires_interpreter, use_gpu_tensors

pytestmark = requires_interpreter

MAX_LAUNCHES = {
    "bev_pool_grad": 16,
    "furthest_point_sampling": 56,
    "hard_voxelize": 24,
    "hard_voxelize_grad": 22,
    "knn_grad": 25,
    "points_in_boxes": 20,
    "points_in_boxes_all": 22,
    "radius": 21,
    "roiaware_avgpool3d_grad": 23,
    "roiaware_pool3d": 23,
    "roipoint_pool3d": 29,
    "scatter_softmax": 18,
    "scatter_softmax_grad": 16,
    "sparse_conv3d": 18,
    "sparse_conv3d_grad": 26,
    "sparse_conv3d_rulebook": 52,
    "sparse_conv_transpose3d": 21,
    "sparse_conv_transpose3d_grad": 26,
    "sparse_inverse_conv3d": 22,
    "sparse_inverse_conv3d_grad": 27,
    "sparse_inverse_conv3d_img2col": 46,
    "sparse_pool3d": 48,
    "sparse_pool3d_grad": 52,
    "subm_conv3d": 32,
    "subm_conv3d_grad": 53,
}
# One reads a data-dependent size, and the other a second size or the flags of later constraints.
TWO_SYNCHRONIZATIONS = {
    "furthest_point_sampling",
    "hard_voxelize",
    "points_in_boxes_all",
    "sparse_pool3d_grad",
    "subm_conv3d",
    "subm_conv3d_grad",
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_stays_within_its_bounds(name):
    for example in OPERATORS[name].examples:
        with count_gpu_work() as counts:
            ops.submit(example.build_request("cuda"))
        assert counts["launches"] <= MAX_LAUNCHES.get(name, 12)
        assert counts["synchronizations"] <= 1 + (name in TWO_SYNCHRONIZATIONS)
        assert counts["downloads"] <= len(OPERATORS[name].outputs)


@pytest.fixture
def use_eager_path(monkeypatch):
    """The counter is a dispatch mode, which would otherwise select the path for traced calls."""
    for module in "autograd", "functional", "sites":
        monkeypatch.setattr(
            import_module(f"pointserve.torch.{module}"), "is_tracing", lambda _: False
        )


@pytest.mark.usefixtures("use_eager_path")
def test_a_backbone_stays_within_its_bounds():
    model = create_backbone()
    with use_gpu_tensors() as device:
        x = create_input(20, device)
        with count_gpu_work() as forward:
            output = model(x).features
        with count_gpu_work() as backward:
            output.backward(torch.ones_like(output))
    assert 6 <= forward["launches"] <= 32
    assert 11 <= backward["launches"] <= 38
    # One checks the input sites, and one reads the strided layer's output count.
    assert (forward["synchronizations"], backward["synchronizations"]) == (2, 0)
    assert (forward + backward).keys() == {"launches", "synchronizations"}


# One checks the input sites, and each of 4 strided layers reads its output count. Input sites from
# inference mode have no version counter, so the 2 later layers on them compare their values.
@pytest.mark.parametrize(("mode", "expected"), [(torch.no_grad, 5), (torch.inference_mode, 7)])
@pytest.mark.usefixtures("use_eager_path")
def test_a_drop_in_backbone_synchronizes_once_per_level(mode, expected):
    model = create_drop_in_backbone(spconv, "SECOND", False)
    with use_gpu_tensors() as device, mode():
        x = create_input(1, device)
        x = spconv.SparseConvTensor(x.features, x.indices, [41, *x.spatial_shape[1:]], 1)
        with count_gpu_work() as counts:
            model(x)
    assert counts.keys() == {"launches", "synchronizations"}
    assert counts["launches"] <= 115
    assert counts["synchronizations"] == expected
