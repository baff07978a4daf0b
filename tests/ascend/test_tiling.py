"""The tiling models against results recorded from the host code of Ascend/DrivingSDK e667017e."""

import json
from pathlib import Path

import numpy as np
import pytest

from pointserve import InputError, ops
from pointserve.backends.ascend import build_ascend_report
from pointserve.core.operator import Request
from pointserve.engine import Engine
from pointserve.operators import OPERATORS

CASES = [
    json.loads(line)
    for line in Path(__file__).with_name("tiling_cases.jsonl").read_text().splitlines()
]


def make_zeros(*shape):
    return np.zeros(shape, np.float32)


def make_radius_call(dims, x, y, batches, **attrs):
    ptr = np.arange(batches + 1)
    inputs = {"x": make_zeros(x, dims), "y": make_zeros(y, dims)}
    return inputs | {"ptr_x": ptr * x // batches, "ptr_y": ptr * y // batches}, attrs


def make_dynamic_scatter_call(points, channels, voxels, **attrs):
    coors = np.column_stack(np.unravel_index(np.arange(points) % voxels, (2048, 2048, 256)))
    return {"feats": make_zeros(points, channels), "coors": coors}, attrs


def make_scatter_mean_grad_call(heads, rows, groups, tail):
    inputs = {"grad_out": make_zeros(heads, groups, tail), "count": make_zeros(heads, groups)}
    return inputs | {"index": np.zeros((heads, rows), np.int32)}, {"dim": 1}


def make_roiaware_maxpool3d_grad_call(rois, out_size, channels, **attrs):
    grad = make_zeros(rois, *out_size, channels)
    return {"argmax": grad.astype(np.int32), "grad_out": grad}, attrs


def make_sparse_inverse_conv3d_img2col_call(rows, channels, kernel_size):
    return {
        "features": make_zeros(rows, channels),
        "unique_indices_offset": np.arange(rows + 1),
        "sorted_idx_to_former_indices": np.arange(rows + -rows % kernel_size**3),
    }, {"kernel_size": kernel_size}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["op"])
def test_tiling_matches_recorded_result(case):
    operator, run = OPERATORS[case["op"]], Engine([]).start_run()
    request = Request(
        operator, *globals()[f"make_{case['op']}_call"](**case["sizes"]), backend="numpy"
    )
    report = build_ascend_report(operator.bind_request(run, request), run, case["soc"])
    assert (report.key, report.cores, report.data) == (case["key"], case["cores"], case["data"])


def test_reply_has_report_only_if_requested():
    x = make_zeros(600, 3)
    plain = ops.radius(x, x[:5], r=0.1, backend="numpy")
    requested = ops.radius(x, x[:5], r=0.1, backend="numpy", soc="910B3")
    report = requested.tiling.ascend
    assert plain.tiling.ascend is None
    assert (report.soc, report.modelled, report.sdk, report.cores) == ("910B3", True, "e667017e", 1)
    assert report.data["maxNumNeighbors"] == 600
    assert report.data["r"] == pytest.approx(0.0100000007, abs=1e-10)
    assert [limit.message for limit in report.limits] == [
        "x has 600 points in one batch; the device's limit is 512"
    ]
    assert np.array_equal(requested.edges, plain.edges)
    assert [s.name for s in requested.tiling.stages] == [s.name for s in plain.tiling.stages]


def test_unknown_chip_is_rejected():
    with pytest.raises(InputError, match="unknown chip '910B9'") as caught:
        ops.radius(make_zeros(1, 3), make_zeros(1, 3), r=1, soc="910B9")
    assert caught.value.field == "soc"


def test_inverse_convolution_reports_img2col_tiling():
    sites = np.column_stack([np.zeros((100, 3), int), np.arange(100)])
    arguments = make_zeros(100, 64), sites, sites, make_zeros(3, 3, 3, 64, 8)
    result = ops.sparse_inverse_conv3d(
        *arguments, stride=1, padding=1, backend="numpy", soc="910B3"
    )
    report = result.tiling.ascend
    assert (report.cores, report.data["moveLen"], report.data["vectorCoreTask"]) == (34, 265, 3)
    assert report.limits == []


@pytest.mark.parametrize("name", OPERATORS)
def test_report_does_not_change_example_outputs(name):
    for example in OPERATORS[name].examples:
        request = example.build_request("numpy")
        result = getattr(ops, name)(**request.inputs, **request.attrs, backend="numpy", soc="910B1")
        assert (result.tiling.ascend.soc, result.tiling.ascend.modelled) == ("910B1", True)
        np.testing.assert_equal(result.outputs, ops.submit(request).outputs)
