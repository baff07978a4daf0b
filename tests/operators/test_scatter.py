from contextlib import suppress

import numpy as np
import pytest

from pointserve import LimitError, ops
from pointserve.core.memory import MIB
from tests.operators.draw import INT32_MAX, NOT_FINITE
from tests.operators.harness import (
    assert_gradient,
    assert_matches_oracle,
    assert_refused,
    call_oracle,
    run_with_settings,
)
from tests.operators.oracles import scatter as oracles
from tests.operators.oracles.scatter import replace_size
from tests.support.memory import measure_memory

REDUCTIONS = ["sum", "mean", "max"]
SCATTERS = ["scatter_mean", "scatter_add", "scatter_max", "scatter_min"]


def draw_coors(draw, min_column_count=3):
    """Draw a few unique voxels, on axes whose extents range from 1 to the int32 maximum."""
    point_count, columns = draw.draw_size(), []
    for _ in range(draw.draw_integer(min_column_count, 4)):
        extent = draw.choose(1, 2, 4, 40, 1500, 70_000, INT32_MAX)
        values = draw.choose([0, extent], draw.rng.integers(extent, size=4), [extent - 1, extent])
        columns.append(draw.rng.choice(values, point_count))
    return draw.overwrite_entries(
        np.column_stack(columns), [-1, -7, -INT32_MAX - 1], draw.choose(0, 0, 0.05, 0.6)
    )


def draw_scatter(draw):
    """Draw `src`, `index` in one of its forms, `dim`, and the group count."""
    group_count = draw.choose(0, 1, 3, 3, 20, 20, 200)
    if draw.draw_boolean(0.4):
        shape, dim = (draw.draw_size(), *[draw.draw_channel_count()] * draw.draw_boolean(0.8)), 0
    else:
        shape = [draw.choose(0, *[1, 2, 3, 4] * 6) for _ in range(draw.draw_integer(2, 4))]
        dim, group_count = draw.draw_integer(0, len(shape) - 1), min(group_count, 20)
        shape = replace_size(shape, dim, draw.draw_size(20))
    leading = shape[: draw.draw_integer(dim + 1, len(shape))]
    index_shape = draw.choose((shape[dim],), leading, leading + (1,) * (len(shape) - len(leading)))
    if len(index_shape) > 1 and draw.draw_boolean(0.4):
        index_shape = replace_size([draw.choose(1, size) for size in index_shape], dim, shape[dim])
    dim -= len(shape) * draw.draw_boolean(0.3)
    return (
        draw.draw_features(shape),
        draw.draw_group_index(index_shape, group_count),
        dim,
        group_count,
    )


def test_dynamic_scatter_matches_the_oracle(draw):
    coors = draw_coors(draw)
    feats = draw.draw_features((len(coors), draw.draw_channel_count()))
    for reduce_type in REDUCTIONS:
        attributes = {"reduce_type": reduce_type, "return_argmax": draw.draw_boolean(0.7)}
        assert_matches_oracle(oracles.dynamic_scatter, draw, feats=feats, coors=coors, **attributes)


def test_dynamic_scatter_grad_matches_the_oracle(draw):
    coors = draw_coors(draw)
    feats = draw.draw_features((len(coors), draw.draw_channel_count()))
    run_forward = call_oracle(oracles.dynamic_scatter, feats=feats, coors=coors, return_argmax=True)
    for reduce_type in REDUCTIONS:
        assert_matches_oracle(
            oracles.dynamic_scatter_grad,
            draw,
            grad_voxel_feats=draw.draw_features(run_forward["argmax"].shape),
            point_to_voxel=run_forward["point_to_voxel"],
            argmax=run_forward["argmax"] if reduce_type == "max" else None,
            reduce_type=reduce_type,
        )


def test_unique_voxel_matches_the_oracle(draw):
    assert_matches_oracle(oracles.unique_voxel, draw, coors=draw_coors(draw, min_column_count=1))


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_match_the_oracle(draw, name):
    src, index, dim, group_count = draw_scatter(draw)
    out = draw.draw_features(
        replace_size(src.shape, dim, group_count), draw.draw_second_dtype(src.dtype), finite=True
    )
    if name in ("scatter_max", "scatter_min") and out.dtype.kind == "f":
        draw.overwrite_entries(out, NOT_FINITE)
    size = draw.choose(
        {}, {"dim_size": group_count}, {"out": out}, {"out": out, "dim_size": group_count}
    )
    assert_matches_oracle(getattr(oracles, name), draw, src=src, index=index, dim=dim, **size)


@pytest.mark.parametrize("name", ["scatter_add", "scatter_max", "scatter_min"])
def test_scatters_of_integers_match_the_oracle(draw, name):
    src, index, dim, group_count = draw_scatter(draw)
    dtype, high = draw.choose((np.int8, 127), (np.int32, INT32_MAX), *[(np.int64, 2**55)] * 2)
    src, out = (
        draw.rng.integers(-high, high, shape, dtype)
        for shape in (src.shape, replace_size(src.shape, dim, group_count))
    )
    out = draw.choose(None, out)
    assert_matches_oracle(getattr(oracles, name), draw, src=src, index=index, out=out, dim=dim)


def test_scatter_softmax_and_its_gradient_match_the_oracle(draw):
    src, index, dim, _ = draw_scatter(draw)
    assert_matches_oracle(oracles.scatter_softmax, draw, src=src, index=index, dim=dim)
    grad, out = (draw.draw_features(src.shape, finite=True) for _ in range(2))
    assert_matches_oracle(
        oracles.scatter_softmax_grad, draw, grad_out=grad, out=out, index=index, dim=dim
    )


@pytest.mark.parametrize("reduce", [*REDUCTIONS, "min"])
def test_segment_csr_and_its_gradient_match_the_oracle(draw, reduce):
    row_shape = draw.choose((), (draw.draw_channel_count(),), (draw.draw_channel_count(),), (2, 3))
    src = draw.draw_features((draw.draw_size(), *row_shape))
    ptr = np.sort(draw.rng.integers(len(src) + 1, size=draw.choose(1, 2, 9, 40, 300)))
    assert_matches_oracle(oracles.segment_csr, draw, src=src, ptr=ptr, reduce=reduce)
    grad = draw.draw_features(
        (len(ptr) - 1, *row_shape), draw.draw_second_dtype(src.dtype), finite=True
    )
    assert_matches_oracle(
        oracles.segment_csr_grad, draw, grad_out=grad, src=src, ptr=ptr, reduce=reduce
    )


def test_the_gradients_of_sums_match_the_oracle(draw):
    src, index, dim, group_count = draw_scatter(draw)
    count = call_oracle(oracles.scatter_mean, src=src, index=index, dim=dim, dim_size=group_count)[
        "count"
    ]
    grad = draw.draw_features(replace_size(src.shape, dim, group_count))
    count = count.astype(draw.choose(count.dtype, count.dtype, np.int64))
    assert_matches_oracle(
        oracles.scatter_mean_grad, draw, grad_out=grad, index=index, count=count, dim=dim
    )
    assert_matches_oracle(oracles.scatter_add_grad, draw, grad_out=grad, index=index, dim=dim)
    assert_matches_oracle(oracles.scatter_out_grad, draw, grad_out=grad, count=count, dim=dim)


def test_the_gradients_of_scatter_max_match_the_oracle(draw):
    src, index, dim, _ = draw_scatter(draw)
    argmax = call_oracle(oracles.scatter_max, src=src, index=index, dim=dim)["argmax"]
    arguments, size = {"grad_out": draw.draw_features(argmax.shape), "dim": dim}, src.shape[dim]
    assert_matches_oracle(oracles.scatter_max_grad, draw, **arguments, argmax=argmax, size=size)
    assert_matches_oracle(oracles.scatter_out_grad, draw, **arguments, argmax=argmax)
    repeated = draw.draw_group_index(argmax.shape, size)
    assert_matches_oracle(oracles.scatter_max_grad, draw, **arguments, argmax=repeated, size=size)


TIMESTAMPS = np.array([1700000000000000001, 1700000000000000101])


def assert_integers(actual, expected, dtype=np.int64):
    assert (actual.tolist(), actual.dtype) == (expected, dtype)


def test_maxima_and_minima_of_integers_are_exact(backend):
    """Covers the symptom of pyg-team/pytorch_geometric#327."""
    first, second = TIMESTAMPS.tolist()
    out, argmax = ops.scatter_max(TIMESTAMPS, [0, 0], backend=backend)
    assert_integers(out, [second])
    assert argmax.tolist() == [1]
    assert_integers(ops.scatter_min(TIMESTAMPS[::-1], [1, 1], backend=backend).out, [0, first])
    assert_integers(
        ops.segment_csr(TIMESTAMPS, [0, 2], reduce="max", backend=backend).out, [second]
    )
    voxels = ops.dynamic_scatter(TIMESTAMPS[:, None], [[0, 0, 0]] * 2, backend=backend)
    assert_integers(voxels.voxel_feats, [[second]])
    assert_integers(
        ops.scatter_max(np.uint8([255, 3]), [0, 0], backend=backend).out, [255], np.uint8
    )


def generate_sum_calls(values):
    """Yield (operator name, arguments, input name) for each way to add `values`."""
    yield "scatter_add", {"src": values, "index": [0] * len(values)}, "src"
    yield (
        "scatter_add",
        {"src": values[1:], "index": [0] * (len(values) - 1), "out": values[:1]},
        "src",
    )
    yield "segment_csr", {"src": values, "ptr": [0, len(values)]}, "src"
    coors = [[0, 0, 0]] * len(values)
    yield (
        "dynamic_scatter",
        {"feats": values[:, None], "coors": coors, "reduce_type": "sum"},
        "feats",
    )
    yield "reduce", {"a": values, "op": "sum"}, "a"


@pytest.mark.parametrize(
    "values",
    [
        TIMESTAMPS,
        np.int8([127, 127]),
        np.uint32([2**32 - 1, 1]),
        np.int64([2**53, 1]),
        np.int64([2**62, 2**62 - 1]),
        np.int64([-(2**62), -(2**62)]),
        np.int64([2**63 - 1, 2**63 - 1, -(2**63)]),
    ],
    ids=str,
)
def test_sums_of_integers_are_exact(backend, values):
    for name, arguments, _ in generate_sum_calls(values):
        total, *_ = getattr(ops, name)(**arguments, backend=backend)
        assert_integers(total.ravel(), [sum(values.tolist())])


@pytest.mark.parametrize(
    "values",
    [
        np.int64([2**62, 2**62]),
        np.int64([-(2**63), -1]),
        np.int64([2**62] * 4),
        np.uint64([2**63, 0]),
    ],
    ids=str,
)
def test_a_sum_that_overflows_int64_is_refused(values):
    for name, arguments, field in generate_sum_calls(values):
        if values.dtype.kind == "i" or "out" not in arguments:
            assert_refused(name, arguments, field)


def test_a_mean_refuses_integers_that_float64_rounds():
    assert_refused("scatter_mean", {"src": TIMESTAMPS, "index": [0, 0]}, "src", row=0)


@pytest.mark.parametrize("index_shape", [(2, 1, 5, 4), (1, 1, 5, 1), (1, 3, 5), (1, 1, 5, 4)])
def test_index_broadcasts_along_dimensions_of_size_one(backend, rng, index_shape):
    """Covers the symptom of rusty1s/pytorch_scatter#60."""
    src, index = rng.normal(size=(2, 3, 5, 4)), rng.integers(-1, 3, index_shape)
    expanded = np.broadcast_to(index.reshape((*index_shape, 1)[:4]), src.shape)
    options = {"dim": 2, "backend": backend}
    for name in *SCATTERS, "scatter_softmax":
        actual, expected = (getattr(ops, name)(src, i, **options).out for i in (index, expanded))
        np.testing.assert_array_equal(actual, expected, strict=True)
    out, count = ops.scatter_mean(src, index, **options)
    assert count.shape == replace_size(index_shape, 2, out.shape[2])
    grad = rng.normal(size=out.shape)
    gradient = ops.scatter_mean_grad(grad, index, count, **options).grad_in
    assert_gradient(gradient, lambda src: ops.scatter_mean(src, index, **options).out, src, grad)


@pytest.mark.parametrize("reduce_type", REDUCTIONS)
@pytest.mark.parametrize("voxel", [-1, 0])
def test_dynamic_scatter_grad_stays_within_the_memory_budget(backend, reduce_type, voxel):
    point_to_voxel, memory_limit = np.full(6_000_000, voxel, np.int32), 32 * MIB
    arguments = {"grad_voxel_feats": np.float32([[1]]), "argmax": [[0]], "reduce_type": reduce_type}

    def compute_gradient(point_to_voxel):
        all_arguments = {**arguments, "point_to_voxel": point_to_voxel}
        run_with_settings("dynamic_scatter_grad", all_arguments, backend, memory_limit=memory_limit)

    compute_gradient([0])
    compute_gradient([0] * 99)
    with measure_memory() as get_peak:
        with suppress(LimitError):
            compute_gradient(point_to_voxel)
        # One tile's temporary arrays are not charged.
        assert get_peak() < memory_limit + 16 * MIB


@pytest.mark.parametrize("reduce_type", REDUCTIONS)
def test_dynamic_scatter_grad_is_the_numerical_gradient(backend, rng, reduce_type):
    feats, coors = rng.normal(size=(24, 3)), rng.choice([-1, 0, 0, 0, 1, 1, 1], (24, 3))
    options = {"reduce_type": reduce_type, "backend": backend}

    def run_forward(feats):
        return ops.dynamic_scatter(feats, coors, return_argmax=True, **options)

    voxels = run_forward(feats)
    grad = rng.normal(size=voxels.voxel_feats.shape)
    result = ops.dynamic_scatter_grad(grad, voxels.point_to_voxel, voxels.argmax, **options)
    assert_gradient(result.grad_feats, lambda feats: run_forward(feats).voxel_feats, feats, grad)


PARAMETRIZE_INDEX_FORMS = pytest.mark.parametrize(
    ("index_shape", "dim"), [((6,), 1), ((2, 6), 1), ((2, 6, 1), -2), ((2, 6, 3), 1), ((2, 6), 0)]
)


@PARAMETRIZE_INDEX_FORMS
def test_scatter_mean_grad_is_the_numerical_gradient(backend, rng, index_shape, dim):
    src, index = rng.normal(size=(2, 6, 3)), rng.integers(-1, 3, index_shape)

    def run_forward(src):
        return ops.scatter_mean(src, index, dim=dim, backend=backend)

    grad = rng.normal(size=run_forward(src).out.shape)
    result = ops.scatter_mean_grad(grad, index, run_forward(src).count, dim=dim, backend=backend)
    assert_gradient(result.grad_in, lambda src: run_forward(src).out, src, grad)


@PARAMETRIZE_INDEX_FORMS
def test_scatter_max_grad_is_the_numerical_gradient(backend, rng, index_shape, dim):
    src, index = rng.normal(size=(2, 6, 3)), rng.integers(-1, 3, index_shape)

    def run_forward(src):
        return ops.scatter_max(src, index, dim=dim, backend=backend)

    grad, size = rng.normal(size=run_forward(src).out.shape), src.shape[dim]
    result = ops.scatter_max_grad(
        grad, run_forward(src).argmax, dim=dim, size=size, backend=backend
    )
    assert_gradient(result.grad_in, lambda src: run_forward(src).out, src, grad)


def test_scatter_mean_of_float16_does_not_overflow(backend):
    """Covers the symptom of rusty1s/pytorch_scatter#269."""
    src = np.full(70_000, 0.5, np.float16)
    result = ops.scatter_mean(src, np.zeros(len(src), int), backend=backend)
    assert (result.out.tolist(), result.out.dtype) == ([0.5], np.float16)
    assert (result.count.tolist(), result.count.dtype) == ([70_000], np.float32)


def test_scatter_mean_adds_out_but_does_not_count_it(backend):
    """Covers the symptom of rusty1s/pytorch_scatter#156."""
    assert ops.scatter_mean([2, 4], [0, 0], [10, 7], backend=backend).out.tolist() == [8, 7]


def test_scatter_max_of_an_empty_group(backend):
    """Covers the symptom of rusty1s/pytorch_scatter#438."""
    result = ops.scatter_max([-3, -1, -2], [0, 0, 2], backend=backend)
    assert (result.out.tolist(), result.argmax.tolist()) == ([-1, 0, -2], [1, -1, 2])


@pytest.mark.parametrize("name", ["scatter_add", "scatter_mean"])
@pytest.mark.parametrize("repeats", [1, 200_000])
def test_a_sum_that_cancels_has_the_same_bits_every_time(backend, name, repeats):
    """Covers the symptom of rusty1s/pytorch_scatter#226."""
    src = np.tile(np.float32([1e8, 1, -1e8]), repeats)
    arguments = {"src": src, "index": np.zeros(len(src), np.int32)}
    sums = [run_with_settings(name, arguments, backend, threads=n)["out"] for n in (1, 2, 2, 5, 5)]
    assert len({total.tobytes() for total in sums}) == 1


@pytest.mark.parametrize("dropped", [0, 1])
def test_dynamic_scatter_loses_no_voxel(backend, dropped):
    """Covers the symptom of open-mmlab/mmdetection3d#1177."""
    feats, coors = [[1], [2], [9]], [(0, 0, 0), (0, 0, 1), (-1, -1, -1)]
    result = ops.dynamic_scatter(feats[: 2 + dropped], coors[: 2 + dropped], backend=backend)
    assert result.voxel_feats.tolist() == [[1], [2]]
    assert result.voxel_coors.tolist() == [[0, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("reduce_type", REDUCTIONS)
def test_dynamic_scatter_takes_an_empty_cloud(backend, reduce_type):
    """Covers the symptom of open-mmlab/mmdetection3d#417."""
    options = {"reduce_type": reduce_type, "backend": backend}
    feats, coors = np.zeros((0, 4), np.float32), np.zeros((0, 3), np.int32)
    out = ops.dynamic_scatter(feats, coors, return_argmax=True, **options)
    assert (out.voxel_feats.shape, out.voxel_coors.shape) == ((0, 4), (0, 3))
    grad = ops.dynamic_scatter_grad(out.voxel_feats, out.point_to_voxel, out.argmax, **options)
    assert grad.grad_feats.shape == (0, 4)


@pytest.mark.parametrize("name", SCATTERS)
@pytest.mark.parametrize(
    ("change", "field", "row"),
    [
        ({"index": [0, -1, -2, -3]}, "index", 2),
        ({"index": [0, 3, 1, 4], "dim_size": 3}, "index", 1),
        ({"index": [0, 0, 0, 2**32]}, "index", 3),
        ({"index": np.array([0, 2**64 - 1, 0, 0], np.uint64)}, "index", 1),
        ({"index": [[0, 0], [0, 0], [0, -5], [0, 0]]}, "index", 2),
        ({"index": [0.0, 1.0, 0.0, 1.0]}, "index", None),
        ({"index": [True, False, True, False]}, "index", None),
        ({"index": [0, 1, 0]}, "index", None),
        ({"index": [[0, 1]]}, "index", None),
        ({"index": np.zeros((4, 3), int)}, "index", None),
        ({"dim": 1}, "index", None),
        ({"dim": 2}, "dim", None),
        ({"dim": -3}, "dim", None),
        ({"dim_size": -1}, "dim_size", None),
    ],
)
def test_scatters_refuse_invalid_arguments(name, change, field, row):
    assert_refused(name, {"src": np.ones((4, 2)), "index": [0, 1, 0, 1]} | change, field, row)


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_refuse_an_out_that_contradicts_another_argument(name):
    valid_arguments = {"src": np.ones((4, 2)), "index": [0, 1, 2, 1]}
    assert_refused(name, valid_arguments | {"out": np.ones((3, 3))}, "out")
    assert_refused(name, valid_arguments | {"out": np.ones((2, 2))}, "index", row=2)
    assert_refused(name, valid_arguments | {"out": np.ones((3, 2)), "dim_size": 5}, "dim_size")


GRAD = np.ones((2, 1))
VALID_ARGUMENTS = {
    "dynamic_scatter": {"feats": np.ones((2, 1)), "coors": [[0, 0, 0], [0, 0, 1]]},
    "dynamic_scatter_grad": {
        "grad_voxel_feats": GRAD,
        "point_to_voxel": [0, 1, 1],
        "argmax": [[0], [2]],
    },
    "scatter_mean_grad": {"grad_out": GRAD, "index": [0, 1, 1], "count": [1, 2]},
    "scatter_max_grad": {"grad_out": GRAD, "argmax": [[0], [2]], "size": 3},
    "scatter_add_grad": {"grad_out": GRAD, "index": [0, 1, 1]},
    "scatter_out_grad": {"grad_out": GRAD, "count": [1, 2]},
    "scatter_softmax": {"src": GRAD, "index": [0, 1]},
    "scatter_softmax_grad": {"grad_out": GRAD, "out": GRAD, "index": [0, 1]},
    "segment_csr": {"src": GRAD, "ptr": [0, 2]},
    "segment_csr_grad": {"grad_out": GRAD, "src": GRAD, "ptr": [0, 1, 2]},
    "unique_voxel": {"coors": [[0]]},
}


@pytest.mark.parametrize(
    ("name", "field", "value", "row"),
    [
        ("dynamic_scatter", "coors", [[0, 0, 0], [0, 2**31, 0]], 1),
        ("dynamic_scatter", "coors", [[0, 0], [0, 1]], None),
        ("dynamic_scatter", "coors", [[0, 0, 0]], None),
        ("dynamic_scatter", "coors", np.zeros((2, 3)), None),
        ("dynamic_scatter", "reduce_type", "min", None),
        ("dynamic_scatter_grad", "point_to_voxel", [0, 2, 2], 1),
        ("dynamic_scatter_grad", "point_to_voxel", [0, 1, -2], 2),
        ("dynamic_scatter_grad", "argmax", [[0], [3]], 1),
        ("dynamic_scatter_grad", "argmax", [[0, 0], [2, 2]], None),
        ("dynamic_scatter_grad", "argmax", None, None),
        ("scatter_mean_grad", "index", [0, 2, -2], 1),
        ("scatter_mean_grad", "count", [1, 2, 0], None),
        ("scatter_max_grad", "argmax", [[0], [3]], 1),
        ("scatter_max_grad", "argmax", [[-2], [0]], 0),
        ("scatter_max_grad", "argmax", [[0]], None),
        ("scatter_max_grad", "dim", 2, None),
        ("scatter_add_grad", "index", [0, 2, 1], 1),
        ("scatter_out_grad", "count", [1, 2, 3], None),
        ("scatter_out_grad", "count", None, None),
        ("scatter_softmax", "index", [0, -2], 1),
        ("scatter_softmax_grad", "out", [1, 1], None),
        ("segment_csr", "ptr", [0, 3], 1),
        ("segment_csr", "ptr", [-1, 2], 0),
        ("segment_csr", "ptr", [0, 2, 1], 2),
        ("segment_csr", "ptr", [], None),
        ("segment_csr", "src", 1.0, None),
        ("segment_csr_grad", "grad_out", [[1.0]], None),
        ("unique_voxel", "coors", [[0] * 5], None),
    ],
)
def test_invalid_arguments_are_refused(name, field, value, row):
    assert_refused(name, VALID_ARGUMENTS[name] | {field: value}, field, row)
