import numpy as np
import pytest

from pointserve import ops
from tests.operators.harness import assert_gradient, assert_matches_oracle, assert_refused
from tests.operators.oracles import roi_pool as oracles
from tests.operators.oracles.rules import expand_to_axes


def draw_pooling(draw):
    """Return the arguments that pooling and its gradient share, and `out_size`."""
    rois, pts = draw.draw_scene(draw.draw_size(6), draw.draw_size(250))
    slot_count = draw.choose(None, None, None, 2, 2, 3, 5, 128, 2**40)
    return {"rois": rois, "pts": pts, "max_pts_per_voxel": slot_count}, draw.draw_axis_values(1, 4)


def test_roiaware_pool3d_matches_the_oracle(draw):
    scene, out_size = draw_pooling(draw)
    features = draw.draw_features((len(scene["pts"]), draw.draw_channel_count()))
    for mode in "max", "avg":
        arguments = {**scene, "pts_feature": features, "out_size": out_size, "mode": mode}
        assert_matches_oracle(oracles.roiaware_pool3d, draw, **arguments)


def test_roiaware_maxpool3d_grad_matches_the_oracle(draw):
    shape = (
        draw.draw_size(6),
        *expand_to_axes(draw.draw_axis_values(1, 4)),
        draw.draw_channel_count(),
    )
    point_count = draw.draw_size()
    argmax, grad = draw.draw_group_index(shape, point_count), draw.draw_features(shape)
    assert_matches_oracle(
        oracles.roiaware_maxpool3d_grad, draw, argmax=argmax, grad_out=grad, npoints=point_count
    )


def test_roiaware_avgpool3d_grad_matches_the_oracle(draw):
    scene, out_size = draw_pooling(draw)
    grad = draw.draw_features(
        (len(scene["rois"]), *expand_to_axes(out_size), draw.draw_channel_count())
    )
    assert_matches_oracle(oracles.roiaware_avgpool3d_grad, draw, **scene, grad_out=grad)


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("slot_count", [None, 3])
def test_the_gradients_match_finite_differences(backend, rng, mode, slot_count):
    rois = [[0, 0, -1, 3, 2, 2, 0.4], [0.5, 0, -1, 2, 3, 2, -1]]
    pts, features = rng.normal(0, 0.8, (40, 3)), rng.normal(size=(40, 2))
    options = {"max_pts_per_voxel": slot_count, "backend": backend}

    def run_forward(features):
        return ops.roiaware_pool3d(rois, pts, features, out_size=(2, 1, 2), mode=mode, **options)

    pooled = run_forward(features)
    grad = rng.normal(size=pooled.pooled.shape)
    if mode == "max":
        result = ops.roiaware_maxpool3d_grad(pooled.argmax, grad, npoints=40, backend=backend)
    else:
        result = ops.roiaware_avgpool3d_grad(rois, pts, grad, **options)
    assert_gradient(result.grad_in, lambda features: run_forward(features).pooled, features, grad)


def test_roiaware_pool3d_rotates_a_box_from_x_towards_y(backend):
    """Covers the symptom of open-mmlab/mmdetection3d#315."""
    box, pts = [[0, 0, 0, 4, 1, 2, np.pi / 4]], [(1, 1, 1), (1, -1, 1)]
    result = ops.roiaware_pool3d(box, pts, [[1], [2]], out_size=1, backend=backend)
    assert (result.pooled.item(), result.argmax.item()) == (1, 0)


@pytest.mark.parametrize(
    "features", [np.int64([1700000000000000001, 1700000000000000101]), np.uint8([3, 250])]
)
def test_max_pooling_of_integers_is_exact(backend, features):
    box, pts = [[0, 0, 0, 4, 2, 2, 0]], [(1, 0, 1), (1.5, 0, 1)]
    result = ops.roiaware_pool3d(box, pts, features[:, None], out_size=(2, 1, 1), backend=backend)
    assert result.pooled.dtype == features.dtype
    assert result.pooled.ravel().tolist() == [0, features[1]]
    assert result.argmax.ravel().tolist() == [-1, 1]


BOX = [0, 0, 0, 1, 1, 1, 0]
SCENE = {"rois": [BOX, BOX], "pts": np.zeros((3, 3), np.float32)}
CELLS = np.zeros((2, 1, 1, 1, 1), int)
VALID_ARGUMENTS = {
    "roiaware_pool3d": {**SCENE, "pts_feature": np.ones((3, 1)), "out_size": 2},
    "roiaware_avgpool3d_grad": {**SCENE, "grad_out": CELLS},
    "roiaware_maxpool3d_grad": {"argmax": CELLS, "grad_out": CELLS, "npoints": 3},
}
INVALID_SCENES = [
    ("rois", [BOX, [0, np.nan, 0, 1, 1, 1, 0]], 1),
    ("rois", [BOX, [0, 0, 0, 1, 1, 1, np.inf]], 1),
    ("rois", [BOX, [0, 0, 0, 1, 1, -1, 0]], 1),
    ("rois", [BOX, [1e300, 0, 0, 1, 1, 1, 0]], 1),
    ("rois", [BOX[:6], BOX[:6]], None),
    ("pts", np.zeros((3, 2)), None),
    ("max_pts_per_voxel", 0, None),
    ("max_pts_per_voxel", 1, None),
]


@pytest.mark.parametrize(
    ("name", "field", "value", "row"),
    [
        *[("roiaware_pool3d", *case) for case in INVALID_SCENES],
        *[("roiaware_avgpool3d_grad", *case) for case in INVALID_SCENES],
        ("roiaware_pool3d", "pts_feature", np.ones((2, 1)), None),
        ("roiaware_pool3d", "out_size", 0, None),
        ("roiaware_pool3d", "out_size", (2, 2), None),
        ("roiaware_pool3d", "mode", "sum", None),
        ("roiaware_avgpool3d_grad", "grad_out", CELLS[:1], None),
        ("roiaware_maxpool3d_grad", "argmax", np.reshape([2, 3], CELLS.shape), 1),
        ("roiaware_maxpool3d_grad", "argmax", CELLS - 2, 0),
        ("roiaware_maxpool3d_grad", "grad_out", CELLS[:1], None),
        ("roiaware_maxpool3d_grad", "npoints", -1, None),
    ],
)
def test_invalid_input_is_refused(name, field, value, row):
    assert_refused(name, VALID_ARGUMENTS[name] | {field: value}, field, row)
