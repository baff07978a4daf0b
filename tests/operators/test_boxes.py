import numpy as np
import pytest

from pointserve import LimitError, ops
from pointserve.core.memory import MIB
from tests.operators.harness import (
    assert_matches_oracle,
    assert_outputs_match,
    assert_refused,
    run_operator,
    run_with_settings,
)
from tests.operators.oracles import boxes as oracles
from tests.support.memory import measure_memory

SQUARE = [0, 0, 0, 2, 2, 1, 0]


def draw_search(draw):
    """Return the arguments that the point-in-box operators share."""
    box_count, point_count = draw.choose((40, 300), (40, 300), (40, 6000), (900, 700))
    boxes, points = draw.draw_scene(draw.draw_size(box_count), draw.draw_size(point_count))
    arguments = {"points": points, "boxes": boxes, "margin": draw.choose(0, 0, 0.01, 0.5, 1e300)}
    sample_count = draw.draw_integer(1, 5)
    for name in ("points", "boxes") if draw.draw_boolean(0.5) else ():
        ptr = draw.draw_offsets(len(arguments[name]), sample_count)
        batch = np.repeat(np.arange(sample_count), np.diff(ptr))
        arguments |= draw.choose({f"ptr_{name}": ptr}, {f"batch_{name}": batch})
    return arguments


def draw_box_pairs(draw, row_count):
    """Return two arrays of boxes. Nearly coinciding sides are the hard case for clipping."""
    boxes = draw.draw_boxes(2 * row_count)
    if draw.draw_boolean(0.3):
        offsets = draw.rng.choice([0, 0, 1e-15, 1e-12, 1e-7], (row_count, 7))
        boxes[row_count:] = boxes[:row_count] + offsets
    if (dtype := draw.draw_float_type()) != np.float16:
        boxes[:, :2] += draw.choose(0, 0, 70, 5e6)
        boxes[:, :6] *= draw.choose(1, 1, 1, 1e-12, 1e11)
    return np.split(boxes.astype(dtype), 2)


def test_points_in_boxes_matches_the_oracle(draw):
    assert_matches_oracle(oracles.points_in_boxes, draw, **draw_search(draw))


def test_points_in_boxes_all_matches_the_oracle(draw):
    assert_matches_oracle(oracles.points_in_boxes_all, draw, **draw_search(draw))


def test_roipoint_pool3d_matches_the_oracle(draw):
    slot_count = draw.choose(1, 2, 5, 64, 200)
    arguments = draw_search(draw)
    assert_matches_oracle(oracles.roipoint_pool3d, draw, **arguments, num_sampled_points=slot_count)


@pytest.mark.parametrize("oracle", [oracles.boxes_iou_bev, oracles.boxes_iou3d])
def test_the_overlap_matches_the_oracle(draw, oracle):
    a, b = draw_box_pairs(draw, 6)
    aligned, mode = draw.draw_boolean(0.3), draw.choose("iou", "iou", "iof", "overlap")
    a = a[: draw.draw_size(6)]
    b = b[: len(a) if aligned else draw.draw_size(6)]
    assert_matches_oracle(oracle, draw, a=a, b=b, mode=mode, aligned=aligned)


@pytest.mark.parametrize("oracle", [oracles.boxes_iou_bev_grad, oracles.boxes_iou3d_grad])
def test_the_iou_gradient_matches_the_oracle(draw, oracle):
    boxes, dtype = draw.draw_boxes(2 * draw.draw_size(5)), draw.draw_float_type()
    boxes[:, :3] /= 2
    if dtype != np.float64:  # A rounded pi leaves kinks too close for finite differences.
        boxes += draw.rng.uniform(0.05, 0.2, boxes.shape)
    a, b = np.split(boxes.astype(dtype), 2)
    if draw.draw_boolean(0.2):
        a = np.column_stack([a, np.full((len(a), 2), np.nan, dtype)])
    assert_matches_oracle(
        oracle, draw, grad_out=draw.rng.normal(size=len(a)).astype(dtype), a=a, b=b
    )


def test_nms3d_matches_the_oracle(draw):
    boxes, dtype = draw.draw_boxes(draw.draw_size(16)), draw.draw_float_type()
    threshold = draw.choose(0.01, 0.1001, 0.3001, 0.7001, 1)
    if draw.draw_boolean(0.4):  # On a lattice, an axis-aligned IoU can equal the threshold.
        boxes, threshold = np.round(boxes) * [1, 1, 1, 1, 1, 1, 0], draw.choose(0, 0.25, 0.5)
    arguments = {
        "boxes": boxes.astype(dtype),
        "scores": draw.draw_features(len(boxes), finite=True),
    }
    attrs = {"iou_threshold": threshold, "rotated": draw.draw_boolean(0.6)}
    assert_matches_oracle(oracles.nms3d, draw, **arguments, **attrs)


def test_circle_nms_matches_the_oracle(draw):
    boxes, step = draw.draw_cloud(draw.draw_size(), draw.choose(2, 2, 3, 7), draw.draw_float_type())
    boxes[:, :2] = np.nan_to_num(boxes[:, :2])
    arguments = {"boxes": boxes, "scores": draw.draw_features(len(boxes), finite=True)}
    threshold = draw.choose(0, 0.175, 1, 2, 4) * step**2
    assert_matches_oracle(oracles.circle_nms, draw, **arguments, dist2_threshold=threshold)


def test_circle_nms_of_many_boxes_matches_the_specification(draw):
    boxes, step = draw.draw_cloud(2500, 2, draw.draw_float_type())
    arguments = {
        "boxes": np.nan_to_num(boxes),
        "scores": draw.draw_features(len(boxes), finite=True),
        "dist2_threshold": draw.choose(0, 0.175 * step**2, step**2, 2 * step**2, 1e308),
    }
    actual, expected = (
        run_operator("circle_nms", arguments, backend) for backend in ("numba", "numpy")
    )
    assert_outputs_match(actual, expected, tolerance=0)


@pytest.mark.parametrize("name", ["points_in_boxes", "points_in_boxes_all", "roipoint_pool3d"])
@pytest.mark.parametrize("sample_count", [1, 2])
def test_shuffled_points_are_sorted_and_match_the_specification(rng, name, sample_count):
    points = rng.uniform([0, 0, 0, 0], [40, 40, 2, 1], (20_000, 4)).astype(np.float32)
    points[rng.random(len(points)) < 0.1] = points[0]
    points[rng.random(len(points)) < 0.01, 1] = np.nan
    boxes = rng.uniform([0, 0, -1, 1, 1, 1, -4], [40, 40, 1, 8, 4, 3, 4], (500, 7))
    boxes = boxes[rng.integers(len(boxes), size=1000)]
    arguments = {"points": points, "boxes": boxes}
    for side in "points", "boxes":
        arguments[f"ptr_{side}"] = np.linspace(0, len(arguments[side]), sample_count + 1, dtype=int)
    if name == "roipoint_pool3d":
        arguments["num_sampled_points"] = 37
    actual = getattr(ops, name)(**arguments, backend="numba")
    assert [stage.name for stage in actual.tiling.stages].count("build") == 2
    assert_outputs_match(actual.outputs, run_operator(name, arguments, "numpy"), tolerance=0)


@pytest.mark.parametrize("name", ["points_in_boxes", "nms3d"])
def test_many_boxes_stay_within_the_memory_budget(backend, name):
    boxes = np.tile(np.float32(SQUARE), (1_000_000, 1))
    others = {"points": np.zeros((1, 3), np.float32)}
    if name == "nms3d":
        others = {"scores": np.ones(len(boxes), np.float32), "iou_threshold": 0.5}
    # The first call starts the engine, and allocates the thread pool.
    run_with_settings(name, VALID_ARGUMENTS[name], backend, memory_limit=32 * MIB)
    with measure_memory() as get_peak:
        with pytest.raises(LimitError):
            run_with_settings(name, {"boxes": boxes, **others}, backend, memory_limit=32 * MIB)
        assert get_peak() < 32 * MIB


def test_points_in_boxes_rotates_a_box_from_x_towards_y(backend):
    """Covers the symptom of open-mmlab/mmdetection3d#315."""
    box, points = [[0, 0, 0, 4, 1, 2, np.pi / 4]], [(1, 1, 1), (1, -1, 1)]
    assert ops.points_in_boxes(points, box, backend=backend).box_index.tolist() == [0, -1]


def test_points_in_boxes_includes_the_top_and_bottom_faces_only(backend):
    points = [(0, 0, 0), (0, 0, 2), (0, 0, -0.01), (2, 0, 1), (-2, 0, 1), (0, 1, 1), (0, -1, 1)]
    box, options = [[0, 0, 0, 4, 2, 2, 0]], {"backend": backend}
    assert ops.points_in_boxes(points, box, **options).box_index.tolist() == [0, 0] + [-1] * 5
    with_margin = ops.points_in_boxes(points, box, margin=0.1, **options)
    assert with_margin.box_index.tolist() == [0, 0, -1, 0, 0, 0, 0]


def test_boxes_iou_bev_of_a_square(backend):
    rotated, above = [0, 0, 0, 2, 2, 1, np.pi / 4], [0, 0, 9, 2, 2, 1, 0]
    adjacent, degenerate = [2, 0, 0, 2, 2, 1, 0], [0, 0, 0, 2, 0, 1, 0]
    others = [rotated, above, adjacent, degenerate]
    iou = ops.boxes_iou_bev([SQUARE, degenerate], others, backend=backend).iou
    assert iou.tolist() == [[pytest.approx(0.5**0.5), 1, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("name", ["boxes_iou_bev", "boxes_iou3d"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_equal_boxes_have_an_iou_of_exactly_1_and_a_gradient_of_0(backend, rng, dtype, name):
    boxes = rng.uniform([-80, -80, -2, 0.1, 0.1, 1, -7], [80, 80, 0, 12, 3, 3, 7], (300, 7))
    pairs = {"a": boxes.astype(dtype), "b": boxes.astype(dtype)}
    iou = run_operator(name, pairs, backend)["iou"]
    assert (iou.diagonal() == 1).all()
    assert (iou.min(), iou.max()) == (0, 1)
    gradients = run_operator(f"{name}_grad", {"grad_out": np.ones(300, dtype), **pairs}, backend)
    assert not np.any(list(gradients.values()))


def test_the_iou_gradient_ignores_the_rounding_of_pi(backend):
    reversed_box, adjacent = [0, 0, 0, 2, 2, 1, np.pi], [2, 0.5, 0, 2, 2, 1, np.pi]
    result = ops.boxes_iou3d_grad([1, 1], [SQUARE] * 2, [reversed_box, adjacent], backend=backend)
    np.testing.assert_allclose([result.grad_a, result.grad_b], 0, atol=1e-14)


@pytest.mark.parametrize("threshold", [0, 0.1, 0.7])
@pytest.mark.parametrize(("backend", "count"), [("numpy", 600), ("numba", 1500), ("numba", 2500)])
def test_nms3d_of_many_boxes_follows_from_their_iou(backend, rng, count, threshold):
    """Some boxes are very large, distant, repeated or zero padding."""
    boxes = rng.uniform([-40, -40, 0, 0.5, 0.5, 1, -4], [40, 40, 0, 5, 2, 1, 4], (count, 7))
    boxes[500:] = boxes[rng.integers(500, size=count - 500)] + rng.uniform(0, 0.3, (count - 500, 7))
    boxes[:3, 3], boxes[3:5, :2], boxes[-100:], boxes[-200:-100] = 70, 1e9, 0, boxes[:100]
    scores = rng.integers(100, size=len(boxes))
    iou, keep = ops.boxes_iou_bev(boxes, boxes, backend="numba").iou, []
    for row in np.argsort(-scores, kind="stable"):
        if not (iou[row, keep] > threshold).any():
            keep.append(row)
    assert ops.nms3d(boxes, scores, iou_threshold=threshold, backend=backend).keep.tolist() == keep


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nms_orders_scores_of_any_sign_and_size_stably(backend, rng, dtype):
    limits = np.finfo(dtype)
    magnitudes = [0, limits.smallest_subnormal, 1, 1 + limits.eps, limits.max, *rng.random(50)]
    scores = (rng.choice(magnitudes, 1000) * rng.choice([-1, 1], 1000)).astype(dtype)
    centers = np.arange(2000, dtype=dtype).reshape(-1, 2)
    keep = ops.circle_nms(centers, scores, dist2_threshold=1, backend=backend).keep
    assert keep.tolist() == sorted(range(1000), key=lambda row: -scores[row])


def test_nms3d_lets_a_suppressed_box_suppress_no_other(backend):
    boxes = [[x, 0, 0, 2, 2, 1, 0] for x in (2, 1, 0)]
    keep = ops.nms3d(boxes, [0.7, 0.8, 0.9], iou_threshold=0.3, backend=backend).keep
    assert keep.tolist() == [2, 0]


SEARCH = {"points": np.zeros((1, 3)), "boxes": [SQUARE, SQUARE]}
PAIRS = {"a": [SQUARE, SQUARE], "b": [SQUARE, SQUARE]}
DETECTIONS = {"boxes": [SQUARE, SQUARE], "scores": [1, 2]}
VALID_ARGUMENTS = {
    "points_in_boxes": SEARCH,
    "points_in_boxes_all": {**SEARCH, "ptr_points": [0, 1, 1], "batch_boxes": [0, 1]},
    "roipoint_pool3d": {**SEARCH, "num_sampled_points": 2},
    "boxes_iou_bev": PAIRS,
    "boxes_iou3d": {**PAIRS, "aligned": True},
    "boxes_iou_bev_grad": {**PAIRS, "grad_out": [1, 1]},
    "boxes_iou3d_grad": {**PAIRS, "grad_out": [1, 1]},
    "nms3d": {**DETECTIONS, "iou_threshold": 0.5},
    "circle_nms": {**DETECTIONS, "dist2_threshold": 1},
}
INVALID_BOXES = [
    ([SQUARE, [0, 0, np.nan, 2, 2, 1, 0]], 1),
    ([SQUARE, [0, 0, 0, np.inf, 2, 1, 0]], 1),
    ([[0, 0, 0, 2, -2, 1, 0], [0, 0, 0, -2, 2, 1, 0]], 0),
    ([[0, 0, 0, 2, -2, 1, 0], [np.nan, 0, 0, 2, 2, 1, 0]], 0),
    ([SQUARE[:5], SQUARE[:5]], None),
]


@pytest.mark.parametrize(
    ("name", "field", "value", "row"),
    [
        *[
            (name, field, *case)
            for name, arguments in VALID_ARGUMENTS.items()
            for field in ("boxes", "a", "b")
            for case in INVALID_BOXES
            if field in arguments and name != "circle_nms"
        ],
        ("points_in_boxes", "points", np.zeros((1, 2)), None),
        ("points_in_boxes", "margin", -1, None),
        ("points_in_boxes_all", "ptr_points", [0, 2, 1], 2),
        ("points_in_boxes_all", "batch_boxes", [0, 2], 1),
        ("points_in_boxes_all", "batch_boxes", [1, 0], 1),
        ("roipoint_pool3d", "num_sampled_points", 0, None),
        ("boxes_iou_bev", "mode", "giou", None),
        ("boxes_iou3d", "b", [SQUARE], None),
        ("boxes_iou3d_grad", "b", [SQUARE], None),
        ("nms3d", "scores", [1, np.nan], 1),
        ("nms3d", "scores", [-np.inf, 1], 0),
        ("nms3d", "scores", [1], None),
        ("nms3d", "iou_threshold", np.nan, None),
        ("circle_nms", "boxes", [[0, 0], [0, np.inf]], 1),
        ("circle_nms", "boxes", [[0], [0]], None),
        ("circle_nms", "scores", [1, np.nan], 1),
        ("circle_nms", "dist2_threshold", -1, None),
    ],
)
def test_invalid_input_is_refused(name, field, value, row):
    assert_refused(name, VALID_ARGUMENTS[name] | {field: value}, field, row)
