"""`compare` accepts correct results in any order, and separates rounding from real errors."""

import os
from pathlib import Path

import numpy as np
import pytest

from pointserve import ops, simulate_scan
from pointserve.operators import OPERATORS
from tests.support.plugins import declare_plugin

AGREE, BORDERLINE, REAL = "AGREE on", "DISAGREE, only", "DISAGREE: real"

SCAN, BOXES = simulate_scan(1500, seed=2)
XYZ = np.ascontiguousarray(SCAN[:, :3])
GRID = {"voxel_size": (0.4, 0.4, 0.8), "coors_range": (-40, -40, -3.2, 40, 40, 3.2)}
CELLS = ops.dynamic_voxelize(SCAN, 0, **GRID, backend="numpy").coors
SITES = np.unique(CELLS[CELLS[:, 0] == 0], axis=0)
CONV = {"spatial_shape": (8, 200, 200), "stride": 2, "padding": 1}


def to_float32(values):
    return np.array(values, np.float32)


def run_reference(op, **arguments):
    return getattr(ops, op)(**arguments, backend="numpy").outputs


def replace_element(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


def create_permutation(length):
    return np.random.default_rng(0).permutation(length)


@pytest.fixture
def check_verdict(run_cli):
    """Assert the verdict on the outputs in `actual`, and return the report."""

    def run_compare(op, arguments, actual, verdict, flags=""):
        tensors = {k: v for k, v in arguments.items() if k in OPERATORS[op].input_names}
        np.savez("in.npz", **tensors)
        np.savez("actual.npz", **actual)
        pairs = [f"'{k}={'in.npz' if k in tensors else v}'" for k, v in arguments.items()]
        result = run_cli(
            f"compare {op} {' '.join(pairs)} --against actual.npz --backend numpy {flags}"
        )
        assert result.status == (0 if verdict.startswith("AGREE") else 1), result
        assert result.out.splitlines()[-1].startswith(verdict), result.out
        return result.out

    return run_compare


@pytest.mark.parametrize("op", OPERATORS)
def test_every_output_of_every_operator_is_checked(check_verdict, op):
    request = OPERATORS[op].examples[0].build_request("numpy")
    arguments, outputs = {**request.inputs, **request.attrs}, ops.submit(request).outputs
    check_verdict(op, arguments, outputs, AGREE)
    for name, expected in outputs.items():
        incorrect = replace_element(
            expected, (-1,) * expected.ndim, not expected.flat[-1] if expected.dtype == bool else 77
        )
        for array in (
            incorrect,
            np.full(expected.shape, -(2**40)),
            expected[..., :0],
            expected + np.nan,
        ):
            assert (
                name in check_verdict(op, arguments, outputs | {name: array}, REAL).splitlines()[-1]
            )
        check_verdict(op, arguments, {name: expected}, AGREE)
        check_verdict(op, arguments, {name: incorrect}, REAL)


@pytest.mark.parametrize(
    "example",
    [example for operator in OPERATORS.values() for example in operator.examples[1:]],
    ids=lambda example: example.operator.name,
)
def test_remaining_examples_agree(check_verdict, example):
    request = example.build_request("numpy")
    arguments = {**request.inputs, **request.attrs}
    check_verdict(example.operator.name, arguments, ops.submit(request).outputs, AGREE)


def test_exit_statuses(spawn_cli):
    SCAN.tofile("scan.bin")
    edges = run_reference("radius", x=XYZ, y=XYZ, r=0.8)["edges"]
    np.savez("correct.npz", edges=edges[:, create_permutation(edges.shape[1])].astype(np.int64))
    np.save("incorrect.npy", edges[:, 1:])
    line = "compare radius x=scan.bin y=scan.bin r=0.8"
    expected = spawn_cli(f"{line} --backend numpy --against correct.npz")
    assert expected.status == 0
    assert f"edges: {edges.shape[1]:,} edges agree; in another order" in expected.out
    assert "unsupported: x has 1500 points" in expected.out.replace(",", "")
    incorrect = spawn_cli(f"{line} --backend numpy --against incorrect.npy")
    assert incorrect.status == 1
    assert "missing y 0, x 0: distance 0" in incorrect.out
    spawn_cli(f"{line} --against missing.npz").assert_refused("missing.npz: no such file")
    backend = spawn_cli(f"{line} --against numba")
    assert (backend.status, "reference on numpy" in backend.out) == (0, True)


@pytest.mark.parametrize(
    ("against", "cause"),
    [
        ("typo.npz", "did you mean 'count'"),
        ("inputs.npz", "contains none of out, count"),
        ("cont=out.npy", "did you mean 'count'"),
        ("out.npy --against out=out.npy", "out twice"),
        ("tpu", "unknown backend 'tpu'"),
        ("numpy", "against itself"),
        ("out.npy --rtol nan", "rtol is nan"),
        ("out.npy --atol -1", "atol is -1"),
        ("out.npy --soc 1", "unknown chip"),
    ],
)
def test_invalid_option_is_refused(run_cli, against, cause):
    np.save("out.npy", [1.5])
    np.savez("typo.npz", out=[1.5], cont=[2])
    np.savez("inputs.npz", src=[1, 2], index=[0, 0])
    line = "compare scatter_mean src=1,2 index=0,0 --backend numpy"
    run_cli(f"{line} --against {against}").assert_refused(cause)


def test_each_form_of_against(run_cli):
    line = "compare scatter_mean src=[[1,2],[3,4]] index=0,0 --backend numpy --against"
    np.savez("all.npz", out=[[2.0, 3]], count=[2], src=[0], dim=0)
    np.savez("other.npz", mean=[[2.0, 3]], n=[2])
    np.save("count.npy", [2])
    Path("dump.bin").write_bytes(np.float16([2, 3]).tobytes())
    assert run_cli(f"{line} all.npz").out.endswith("AGREE on out, count\n")
    assert run_cli(f"{line} other.npz:mean --against count=other.npz:n").out.endswith(
        "out, count\n"
    )
    assert "out: not given, so not checked" in run_cli(f"{line} count.npy").out
    assert run_cli(f"{line} out=dump.bin:1:float16").out.endswith("AGREE on out\n")


def test_tolerance_depends_on_term_magnitudes_and_dtype(check_verdict):
    arguments = {"src": to_float32([[1e4, 1e-3], [-1e4, 1e-3]]), "index": [0, 0]}
    check_verdict("scatter_add", arguments, {"out": to_float32([[1e-2, 2e-3]])}, AGREE)
    check_verdict("scatter_add", arguments, {"out": to_float32([[1, 2e-3]])}, REAL)
    small_channel = {"out": to_float32([[0, 2.001e-3]])}
    assert "[0]: [0.0, 0.002001], expected" in check_verdict(
        "scatter_add", arguments, small_channel, REAL
    )
    check_verdict("scatter_add", arguments, small_channel, AGREE, "--rtol 1e-3")
    check_verdict("scatter_add", arguments, small_channel, AGREE, "--atol 1e-5")
    check_verdict("scatter_add", arguments, {"out": np.float16([[0, 2e-3]])}, AGREE)
    check_verdict("relu", {"x": [1.0]}, {"out": [1 + 1e-9]}, REAL)


def test_values_that_are_not_finite(check_verdict):
    values = to_float32([np.nan, np.inf, 1])
    check_verdict("relu", {"x": values}, {"out": values}, AGREE)
    for index, value in (0, 0), (1, 3e38), (1, -np.inf), (2, np.inf), (2, np.nan):
        check_verdict("relu", {"x": values}, {"out": replace_element(values, index, value)}, REAL)


def test_largest_errors_are_listed_first(check_verdict):
    actual = replace_element(np.ones((50, 16), np.float32), ([3, 20, 41], [0, 9, 5]), [2, 9, 4])
    report = check_verdict("relu", {"x": np.ones_like(actual)}, {"out": actual}, REAL, "--rows 2")
    assert "50 rows; differences: 3 real, 0 borderline" in report
    assert "[20, 9]: 9.0, expected 1.0\n    [41, 5]: 4.0, expected 1.0\n\n" in report


# Point 1 is exactly 5 from the query, and point 4 is well outside.
RING = {
    "x": to_float32([[1, 0], [3, 4], [2, 0], [3, 0], [3, 4.001]]),
    "y": to_float32([[0, 0]]),
    "r": 5,
}


@pytest.mark.parametrize(
    ("cap", "neighbors", "verdict"),
    [
        (None, [3, 0, 2], AGREE),
        (None, [0, 1, 2, 3], BORDERLINE),
        (None, [0, 1, 1, 2, 3], REAL),
        (None, [0, 2, 2, 3], REAL),
        (None, [0, 2, 3, 4], REAL),
        (None, [0, 1, 2], REAL),
        (2, [0, 1], BORDERLINE),
        (2, [0, 3], REAL),
        (2, [1, 2], REAL),
        (2, [0, 1, 2], REAL),
    ],
)
def test_radius(check_verdict, cap, neighbors, verdict):
    edges = [[0] * len(neighbors), neighbors]
    check_verdict("radius", {**RING, "max_num_neighbors": cap}, {"edges": edges}, verdict)


def test_radius_hints_at_common_errors(check_verdict):
    capped = {**RING, "max_num_neighbors": 2}
    assert "reach the cap" in check_verdict("radius", capped, {"edges": [[0, 0], [0, 3]]}, REAL)
    assert "swapped" in check_verdict("radius", RING, {"edges": [[0, 2, 3], [0, 0, 0]]}, REAL)
    batched = {**RING, "batch_x": [0, 1, 1, 1, 1], "batch_y": [0]}
    assert "one sample" in check_verdict("radius", batched, {"edges": [[0, 0], [0, 1]]}, REAL)


def test_borderline_differences_can_be_allowed(check_verdict):
    flag = "--allow-borderline"
    report = check_verdict("radius", RING, {"edges": [[0] * 4, [0, 1, 2, 3]]}, "AGREE, but", flag)
    assert "extra y 0, x 1: distance 5  (borderline)" in report
    check_verdict("radius", RING, {"edges": [[0] * 5, [0, 1, 2, 3, 4]]}, REAL, flag)


@pytest.mark.parametrize(
    ("actual", "verdict"),
    [
        ({"indices": [[0, 1, 2, 3, 0]], "count": [4]}, BORDERLINE),
        ({"indices": [[0, 1, 2, 3, 3]]}, REAL),
        ({"indices": [[0, 1, 2, 3, -1]]}, REAL),
        ({"indices": [[0, 2, 3, 4, 0]]}, REAL),
        ({"count": [5]}, REAL),
    ],
)
def test_ball_query(check_verdict, actual, verdict):
    check_verdict("ball_query", {**RING, "k": 5}, actual, verdict)


@pytest.mark.parametrize(
    ("row", "verdict"),
    [([0, 1], AGREE), ([1, 0], BORDERLINE), ([2, 1], BORDERLINE), ([0, 0], REAL), ([0, 3], REAL)],
)
def test_knn(check_verdict, row, verdict):
    arguments = {
        "x": to_float32([[1, 0], [0, 1], [-1, 0], [1.001, 0]]),
        "y": to_float32([[0, 0]]),
        "k": 2,
    }
    check_verdict("knn", arguments, {"indices": [[row]], "dist2": to_float32([[1, 1]])}, verdict)


@pytest.mark.parametrize(
    ("selection", "verdict"),
    [([5, 6, 7], AGREE), ([5, 7, 6], BORDERLINE), ([5, 7, 8], REAL), ([6, 7, 5], REAL)],
)
def test_sampling_is_replayed_after_a_tie(check_verdict, selection, verdict):
    line = to_float32([[x, 0, 0] for x in (0, 1, 2, 3, 9, 0, 4, -4, 1)])
    arguments = {"points": line, "ptr": [0, 5, 9], "num_points": 3}
    check_verdict(
        "furthest_point_sampling", arguments, {"indices": [[0, 4, 3], selection]}, verdict
    )


def snap_by_reciprocal(points):
    """Move each point to the center of the voxel that multiplying by 1 / size assigns it to."""
    low, size = to_float32(GRID["coors_range"][:3]), to_float32(GRID["voxel_size"])
    return (np.floor((points[:, :3] - low) * (1 / size)) + 0.5) * size + low


# With coordinates rounded as in KITTI, many points lie on voxel boundaries.
COARSE = np.column_stack([XYZ.round(1), np.arange(len(XYZ))]).astype(np.float32)


@pytest.mark.parametrize("batch", [{}, {"batch": np.arange(len(XYZ)) // 800}])
def test_dynamic_voxelize(check_verdict, batch):
    arguments = {"points": COARSE, **batch, **GRID}
    ported = run_reference(
        "dynamic_voxelize", **arguments | {"points": snap_by_reciprocal(COARSE)}
    )["coors"]
    check_verdict("dynamic_voxelize", arguments, {"coors": ported}, BORDERLINE)
    inside = np.flatnonzero(ported[:, 0] >= 0)[0]
    for column in range(ported.shape[1]):
        incorrect = replace_element(ported, (inside, column), ported[inside, column] + 2)
        assert ": 1 real" in check_verdict(
            "dynamic_voxelize", arguments, {"coors": incorrect}, REAL
        )
    check_verdict(
        "dynamic_voxelize", arguments, {"coors": replace_element(ported, inside, -1)}, REAL
    )
    xyz_order = np.column_stack([ported[:, :-3], ported[:, :-4:-1]])
    assert "(x, y, z)" in check_verdict("dynamic_voxelize", arguments, {"coors": xyz_order}, REAL)


@pytest.mark.parametrize("max_voxels", [300, 9999])
@pytest.mark.parametrize("batch", [{}, {"batch": np.arange(len(XYZ)) // 800}])
def test_hard_voxelize(check_verdict, batch, max_voxels):
    arguments = {"points": COARSE, **batch, **GRID, "max_points": 3, "max_voxels": max_voxels}
    expected = run_reference("hard_voxelize", **arguments)
    order = create_permutation(len(expected["coors"]))
    check_verdict(
        "hard_voxelize", arguments, {name: array[order] for name, array in expected.items()}, AGREE
    )
    check_verdict(
        "hard_voxelize", arguments, expected | {"voxels": expected["voxels"][order]}, REAL
    )
    check_verdict(
        "hard_voxelize", arguments, {name: array[:-9] for name, array in expected.items()}, REAL
    )

    tagged = np.column_stack([snap_by_reciprocal(COARSE), COARSE])
    ported = run_reference("hard_voxelize", **arguments | {"points": tagged})
    ported["voxels"] = ported["voxels"][..., 3:]
    check_verdict("hard_voxelize", arguments, ported, BORDERLINE)
    is_on_boundary = np.rint(ported["voxels"][:, 0, 0] * 10) % 4 == 0
    unknown_points = replace_element(ported["voxels"], (is_on_boundary, 0, 3), -5)
    check_verdict("hard_voxelize", arguments, ported | {"voxels": unknown_points}, REAL)
    check_verdict(
        "hard_voxelize", arguments, ported | {"num_points": ported["num_points"] + 1}, REAL
    )


def test_dynamic_scatter(check_verdict):
    arguments = {"feats": SCAN, "coors": CELLS, "return_argmax": True}
    expected = run_reference("dynamic_scatter", **arguments)
    order = create_permutation(len(expected["count"]))
    new_rows = np.append(np.argsort(order), -1)
    ported = {name: array[order] for name, array in expected.items()}
    ported["point_to_voxel"] = new_rows[expected["point_to_voxel"]]
    check_verdict("dynamic_scatter", arguments, ported, AGREE)
    check_verdict(
        "dynamic_scatter", arguments, ported | {"point_to_voxel": expected["point_to_voxel"]}, REAL
    )
    unaligned = {"voxel_feats": ported["voxel_feats"]}
    assert "requires voxel_coors" in check_verdict("dynamic_scatter", arguments, unaligned, REAL)

    missing_first_voxel = {name: expected[name][1:] for name in ("voxel_feats", "voxel_coors")}
    report = check_verdict("dynamic_scatter", arguments, missing_first_voxel, REAL)
    assert f"missing {expected['voxel_coors'][0].tolist()}" in report
    assert f"voxel_feats: {len(order) - 1:,} rows agree" in report


@pytest.mark.parametrize(("argmax", "verdict"), [(0, AGREE), (1, BORDERLINE), (2, REAL), (3, REAL)])
def test_tied_argmax_is_borderline(check_verdict, argmax, verdict):
    values, groups = to_float32([[5], [5], [4], [5]]), np.array([0, 0, 0, 1])
    actual = {"argmax": np.array([[argmax], [3]])}
    cells = {"feats": values, "coors": np.outer(groups, [1, 1, 1]), "return_argmax": True}
    check_verdict("dynamic_scatter", cells, actual, verdict)
    check_verdict("scatter_max", {"src": values, "index": groups}, actual, verdict)
    transposed = {"src": values.T, "index": groups, "dim": -1}
    check_verdict("scatter_max", transposed, {"argmax": actual["argmax"].T}, verdict)
    points = to_float32([[-1, 0, 1]] * 3 + [[1, 0, 1]])
    pool = {"rois": [[0, 0, 0, 4, 2, 2, 0]], "pts": points, "pts_feature": values}
    check_verdict("roiaware_pool3d", pool | {"out_size": (2, 1, 1)}, actual, verdict)


def test_sparse_conv3d(check_verdict):
    rng = np.random.default_rng(0)
    features, weight = (
        to_float32(rng.normal(size=s)) for s in [(len(SITES), 32), (3, 3, 3, 32, 8)]
    )
    arguments = {"features": features, "indices": SITES, "weight": weight, **CONV}
    exact = run_reference("sparse_conv3d", **arguments | {"features": features.astype(float)})
    order = create_permutation(len(exact["indices"]))
    ported = {"features": to_float32(exact["features"][order]), "indices": exact["indices"][order]}
    check_verdict("sparse_conv3d", arguments, ported, AGREE)
    check_verdict(
        "sparse_conv3d", arguments, ported | {"features": np.float16(ported["features"])}, AGREE
    )
    check_verdict("sparse_conv3d", arguments, ported | {"indices": exact["indices"]}, REAL)
    missing_one_term = run_reference(
        "sparse_conv3d", **arguments | {"weight": replace_element(weight, (0,) * 5, 0)}
    )
    assert "(site [0, " in check_verdict("sparse_conv3d", arguments, missing_one_term, REAL)


def test_rulebook(check_verdict):
    arguments = {"indices": SITES, "kernel_size": 3, **CONV}
    sites, offsets, slots = run_reference("sparse_conv3d_rulebook", **arguments).values()
    unused, *groups = np.split(slots, offsets[:-1])
    order = create_permutation(len(sites))
    groups = [unused, *(groups[row][::-1] for row in order)]
    ported = {
        "out_indices": sites[order],
        "unique_indices_offset": np.cumsum([len(group) for group in groups]),
        "sorted_idx_to_former_indices": np.concatenate(groups),
    }
    check_verdict("sparse_conv3d_rulebook", arguments, ported, AGREE)
    swapped = replace_element(np.concatenate(groups), [0, -1], [groups[-1][-1], unused[0]])
    incorrect = ported | {"sorted_idx_to_former_indices": swapped}
    assert ": 2 real" in check_verdict("sparse_conv3d_rulebook", arguments, incorrect, REAL)
    check_verdict("sparse_conv3d_rulebook", arguments, ported | {"out_indices": sites}, REAL)


TWO_BOXES = to_float32([[0, 0, 0, 4, 2, 2, 0], [1, 0, 0, 4, 2, 2, 0]])


@pytest.mark.parametrize(
    ("point", "box", "verdict"),
    [
        ([-2, 0, 1], 0, BORDERLINE),
        ([-2, 0, 1], 1, REAL),
        ([-2.001, 0, 1], 0, REAL),
        ([2, 0, 1], 0, BORDERLINE),
        ([2, 0, 1], -1, REAL),
        ([0, 0, 2], -1, BORDERLINE),
        ([0, 0, 1], 1, REAL),
    ],
)
def test_points_in_boxes(check_verdict, point, box, verdict):
    arguments = {"points": to_float32([point]), "boxes": TWO_BOXES}
    check_verdict("points_in_boxes", arguments, {"box_index": [box]}, verdict)


@pytest.mark.parametrize(("x", "verdict"), [(0, BORDERLINE), (0.01, REAL)])
def test_roi_cells(check_verdict, x, verdict):
    def build_scene(x):
        return {"rois": TWO_BOXES[:1], "pts": to_float32([[x, 0, 1], [-0.5, 0, 1], [1.5, 0, 1]])}

    for op, rest in [
        ("roiaware_pool3d", {"pts_feature": to_float32([[9], [1], [2]]), "out_size": (4, 1, 1)}),
        ("roiaware_avgpool3d_grad", {"grad_out": to_float32([1, 2, 3, 4]).reshape(1, 4, 1, 1, 1)}),
    ]:
        ported = run_reference(op, **build_scene(-0.01), **rest)
        check_verdict(op, build_scene(x) | rest, ported, verdict)
        name = next(iter(ported))
        incorrect_cell = replace_element(ported[name], (-1,) * ported[name].ndim, 7)
        check_verdict(op, build_scene(x) | rest, {name: incorrect_cell}, REAL)


def test_iou_tolerance_grows_with_distance_from_origin(check_verdict):
    arguments = {"a": BOXES, "b": BOXES + to_float32(0.3)}
    iou = run_reference("boxes_iou_bev", **arguments)["iou"]
    check_verdict("boxes_iou_bev", arguments, {"iou": iou + to_float32(2e-5)}, AGREE)
    check_verdict("boxes_iou_bev", arguments, {"iou": iou + to_float32(1e-3)}, REAL)


@pytest.mark.parametrize(
    ("keep", "verdict"),
    [
        ([0, 1, 3, 4], AGREE),
        ([0, 2, 3, 4], BORDERLINE),
        ([0, 1, 4, 3], BORDERLINE),
        ([1, 0, 3, 4], REAL),
        ([0, 1, 2, 3, 4], REAL),
        ([0, 3, 4], REAL),
        ([0, 1, 3], REAL),
    ],
)
def test_nms(check_verdict, keep, verdict):
    """Box 1 overlaps box 0 by exactly the threshold, and box 2 survives only without box 1."""
    boxes = to_float32([[x, 0, 0, 3, 1, 1, 0] for x in (0, 1, 1.5, 10, 20)])
    arguments = {"boxes": boxes, "scores": to_float32([9, 8, 7, 5, 5]), "iou_threshold": 0.5}
    check_verdict("nms3d", arguments, {"keep": keep}, verdict)


def test_empty_inputs(check_verdict):
    no_points, cells = np.empty((0, 3), np.float32), np.empty((0, 3), int)
    for op, arguments, spurious in [
        ("radius", {"x": no_points, "y": no_points, "r": 1}, {"edges": [[0], [0]]}),
        ("dynamic_scatter", {"feats": no_points, "coors": cells}, {"voxel_coors": [[0, 0, 0]]}),
        ("nms3d", {"boxes": BOXES[:0], "scores": [], "iou_threshold": 0.5}, {"keep": [0]}),
        ("knn", {"x": no_points, "y": XYZ[:1], "k": 1}, {"indices": [[0]]}),
        (
            "hard_voxelize",
            {"points": no_points, **GRID, "max_points": 1, "max_voxels": 1},
            {"coors": [[0, 0, 0]]},
        ),
    ]:
        check_verdict(op, arguments, run_reference(op, **arguments), AGREE)
        check_verdict(op, arguments, spurious, REAL)


LATTICE = to_float32(np.random.default_rng(0).integers(-12, 12, (900, 3)) * 0.1 + [30, -7, 0])
SQUARE_BOXES = to_float32(
    [[30 + 0.3 * n, -7, -0.7, 1.2, 0.6, 1.2, n * np.pi / 2] for n in range(-3, 4)]
)
PAIR = {"x": LATTICE, "y": LATTICE[:200]}
POOL = {"rois": SQUARE_BOXES, "pts": LATTICE, "max_pts_per_voxel": 3}
ON_BOUNDARIES = {
    "radius": {
        "x": LATTICE - to_float32([30, -7, 0]),
        "y": LATTICE[:200] - to_float32([30, -7, 0]),
        "r": 0.5,
    },
    "ball_query": {**PAIR, "r": 0.5, "k": 16},
    "knn": {**PAIR, "k": 8},
    "dynamic_voxelize": {"points": LATTICE, **GRID},
    "hard_voxelize": {"points": LATTICE, **GRID, "max_points": 4, "max_voxels": 60},
    "roiaware_pool3d": {**POOL, "pts_feature": SCAN[:900], "out_size": 3},
    "roiaware_avgpool3d_grad": {**POOL, "grad_out": SCAN[:189].reshape(7, 3, 3, 3, 4)},
}


@pytest.mark.parametrize("op", ON_BOUNDARIES)
def test_float64_port_has_only_borderline_differences(check_verdict, op):
    arguments = ON_BOUNDARIES[op]
    float64_arguments = {
        k: v.astype(float) if isinstance(v, np.ndarray) else v for k, v in arguments.items()
    }
    check_verdict(op, arguments, run_reference(op, **float64_arguments), BORDERLINE)


FAULTY_BACKEND = """
from pointserve.backends import Backend

class Faulty(Backend):
    name, priority = "faulty", 99

    def run(self, call, run):
        return {"out": abs(call.inputs["x"])}
"""


def test_incorrect_plugin_is_detected_and_not_used_as_reference(spawn_cli, working_directory):
    Path("faulty.py").write_text(FAULTY_BACKEND)
    env = os.environ | declare_plugin(working_directory, "faulty", "faulty:Faulty")
    result = spawn_cli("compare relu x=1.0,-2.0 --against faulty", env=env)
    assert result.status == 1, result
    assert "[1]: 2.0, expected 0.0" in result.out


LARGE_NEGATIVE = to_float32([[-1e6], [1]])


@pytest.mark.parametrize(
    ("op", "arguments", "output"),
    [
        ("scatter_max", {"src": LARGE_NEGATIVE, "index": [0, 0]}, "out"),
        ("dynamic_scatter", {"feats": LARGE_NEGATIVE, "coors": [[0, 0, 0]] * 2}, "voxel_feats"),
        (
            "roiaware_pool3d",
            {
                "rois": [[0, 0, 0, 4, 4, 4, 0]],
                "pts": to_float32([[0.5, 0.5, 1]] * 2),
                "pts_feature": LARGE_NEGATIVE,
                "out_size": 1,
            },
            "pooled",
        ),
        ("reduce", {"a": LARGE_NEGATIVE}, "out"),
        ("relu", {"x": LARGE_NEGATIVE[:1]}, "out"),
    ],
)
def test_large_negative_input_does_not_widen_tolerance_of_maximum(
    check_verdict, op, arguments, output
):
    check_verdict(op, arguments, {output: run_reference(op, **arguments)[output] + 2}, REAL)
