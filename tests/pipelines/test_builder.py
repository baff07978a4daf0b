from itertools import combinations

import numpy as np
import pytest

from pointserve import InputError, LimitError, Pipeline, ops
from pointserve.core.pipeline import MAX_STEPS

VOXELS = {"voxel_size": (0.4, 0.4, 0.4), "coors_range": (-40, -40, -3, 40, 40, 1)}
DOWNSAMPLING = {"spatial_shape": (10, 200, 200), "stride": 2, "padding": 1}
SITES = np.array([[0, 1, 1, 1], [0, 1, 1, 2]], np.int32)
WEIGHT = np.random.default_rng(0).standard_normal((3, 3, 3, 4, 4), "f")


def run_encoder_decoder(api, points, batch):
    """`api` is `ops`, which runs each call immediately, or a `Pipeline`, which records it."""
    coors = api.dynamic_voxelize(points, batch, **VOXELS).coors
    voxels = api.dynamic_scatter(points, coors, reduce_type="mean")
    sites = voxels.voxel_coors
    x = api.subm_conv3d(voxels.voxel_feats, sites, WEIGHT).features
    coarse = api.sparse_conv3d(x, sites, WEIGHT, **DOWNSAMPLING)
    y = api.subm_conv3d(coarse.features, coarse.indices, WEIGHT).features
    y = api.subm_conv3d(y, coarse.indices, WEIGHT).features
    y = api.sparse_inverse_conv3d(y, coarse.indices, sites, WEIGHT, stride=2, padding=1).features
    return api.subm_conv3d(x + y, sites, WEIGHT).features


def test_a_pipeline_is_bitwise_equal_to_separate_calls(run, scan, backend):
    class Ops:
        def __getattr__(self, name):
            return lambda *args, **kwargs: getattr(ops, name)(*args, **kwargs, backend=backend)

    p = Pipeline(backend=backend)
    p.output(features=run_encoder_decoder(p, scan.points, 0))
    reply = run(p)
    np.testing.assert_array_equal(
        reply.outputs["features"], run_encoder_decoder(Ops(), scan.points, 0)
    )
    assert {step.backend.name for step in reply.steps} == {backend}
    assert 0 < sum(step.timing.compute_ms for step in reply.steps) <= reply.timing.total_ms


def test_a_batch_equals_its_scans_run_separately(run, scan):
    scans = scan.points[::2], scan.points[1::2]
    p = Pipeline()
    p.output(features=run_encoder_decoder(p, np.vstack(scans), np.repeat([0, 1], len(scans[0]))))
    separate = np.vstack([run_encoder_decoder(ops, points, 0) for points in scans])
    np.testing.assert_allclose(run(p).outputs["features"], separate, 0, 1e-5 * abs(separate).max())


def list_match_stages(reply):
    """Return, for each convolution, whether it built a rulebook."""
    convolutions = [step for step in reply.steps if "conv" in step.name]
    return [any(stage.name == "match" for stage in step.tiling.stages) for step in convolutions]


def test_layers_on_the_same_sites_share_a_rulebook(run, scan, backend):
    p = Pipeline(backend=backend)
    p.output(features=run_encoder_decoder(p, scan.points[::8], 0))
    for _ in range(2):  # No rulebook is cached between requests.
        assert list_match_stages(run(p)) == [True, True, True, False, False, False]


def test_sites_that_are_an_input_share_a_rulebook_by_geometry(run):
    p, x = Pipeline(), np.ones((2, 4), np.float32)
    for dilation in 1, 1, 2, 1:
        x = p.subm_conv3d(x, SITES, WEIGHT, dilation=dilation).features
    p.output(x=x)
    assert list_match_stages(run(p)) == [True, False, True, False]
    assert len(p.build_request().inputs) == 3


def test_a_call_can_name_its_own_backend(run):
    p = Pipeline(backend="numba")
    first = p.scatter_mean([1.0, 3], [0, 0], backend="numpy").out
    p.output(out=p.scatter_mean(first, [0]).out)
    assert [step.backend.name for step in run(p).steps] == ["numpy", "numba"]


def test_no_output_shares_memory_with_an_input_or_another_output(run):
    p, x = Pipeline(), np.ones((2, 4), np.float32)
    first, second = (p.sparse_conv3d(x, SITES, WEIGHT, **DOWNSAMPLING) for _ in range(2))
    p.output(given=x, first=first.indices, second=second.indices, again=first.indices)
    p.output(flat=p.reshape(x, shape=[-1]).out, same=p.cast(x, dtype="float32").out)
    outputs = run(p).outputs
    assert list(outputs) == ["given", "first", "second", "again", "flat", "same"]
    assert all(array.flags.writeable for array in outputs.values())
    assert not any(np.shares_memory(*pair) for pair in combinations([x, *outputs.values()], 2))


def test_an_output_that_a_call_does_not_produce_is_omitted_and_cannot_be_an_input(run):
    p = Pipeline()
    voxels = p.dynamic_scatter([[1.0]], [[0, 0, 0]], reduce_type="sum")
    p.output(count=voxels.count, argmax=voxels.argmax)
    assert list(run(p).outputs) == ["count"]
    p.relu(voxels.argmax)
    with pytest.raises(InputError, match=r"step 'relu_1': x refers to dynamic_scatter_0\.argmax"):
        run(p)


def test_an_error_in_the_values_names_its_step_and_field(run):
    p = Pipeline()
    p.output(out=p.gather(p.relu([1.0, 2]).out, [0, 2]).out)
    with pytest.raises(InputError, match=r"step 'gather_1': indices\[1\]") as caught:
        run(p)
    assert (caught.value.step, caught.value.field) == ("gather_1", "indices")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, x: p.radius(x.out, x.out, r=-1), "r is -1"),
        (lambda p, x: p.radius(x.out, x.out), "needs the attribute r"),
        (lambda p, x: p.radius(x.out, r=1), "needs the input y"),
        (lambda p, x: p.radius(x.out, x.out, r=1, outputs=["edge"]), "did you mean 'edges'"),
        (lambda p, x: p.radius(x.out, "y", r=1), "y has dtype"),
        (lambda p, x: p.radius(x.out, x, r=1), r"y is a whole result; expected its \.out"),
        (lambda p, x: p.radius(x.out, Pipeline().relu([1]).out, r=1), "y is .* another pipeline"),
    ],
)
def test_an_invalid_call_fails_when_recorded_and_adds_no_step(call, message):
    p = Pipeline()
    x = p.relu([[1.0]])
    with pytest.raises(InputError, match=f"step 'radius_1': .*{message}"):
        call(p, x)
    p.output(x=x.out)
    assert len(p.run().steps) == 1


def test_a_pipeline_without_outputs_is_refused(run):
    with pytest.raises(InputError, match="no outputs"):
        run(Pipeline())


def test_a_constant_is_copied_when_its_call_is_recorded(run):
    p, buffer = Pipeline(), np.array([1.0, -2.0])
    first = p.relu(buffer).out
    buffer[:] = 3, 4
    p.output(first=first, second=p.relu(buffer).out)
    buffer[:] = 0
    outputs = run(p).outputs
    assert (outputs["first"].tolist(), outputs["second"].tolist()) == ([1, 0], [3, 4])


def test_constants_are_shared_only_if_their_bits_are_equal():
    p, values = Pipeline(), np.full(5000, np.nan)
    changed = values.copy()
    changed[1] = 0
    for constant in values, values.copy(), changed, 0.0, -0.0:
        p.output(out=p.relu(constant).out)
    assert len(p.build_request().inputs) == 4


def build_doubling_pipeline():
    p = Pipeline()
    p.output(out=p.input("points", dtype="float32", shape=(-1, 2)) * 2)
    return p


def test_a_declared_input_is_bound_at_each_run(client):
    p = build_doubling_pipeline()
    assert p.run(points=[[1, 2]]).outputs["out"].tolist() == [[2, 4]]
    out = client.run(p, points=np.ones((3, 2), np.float32)).outputs["out"]
    np.testing.assert_array_equal(out, np.full((3, 2), 2, np.float32), strict=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "the input points is missing"),
        ({"point": [[1, 2]]}, "did you mean 'points'"),
        ({"points": np.ones((1, 2))}, "points has dtype float64; expected float32"),
        ({"points": [[1, 2, 3]]}, r"points has shape \[1, 3\]; expected \[-1, 2\]"),
    ],
)
def test_a_declared_input_is_checked(inputs, message):
    with pytest.raises(InputError, match=message):
        build_doubling_pipeline().run(**inputs)


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [("points", "float32", ()), ("a-b", "int32", ()), ("x", "real", ()), ("x", "int32", (-2,))],
)
def test_an_invalid_input_declaration_is_refused(name, dtype, shape):
    with pytest.raises(InputError):
        build_doubling_pipeline().input(name, dtype=dtype, shape=shape)


def test_the_number_of_steps_is_limited(run):
    p = Pipeline()
    x = p.add([0], 1).out
    for _ in range(MAX_STEPS - 1):
        x = x + 1
    p.output(x=x)
    assert run(p).outputs["x"] == [MAX_STEPS]
    p.relu(x)
    with pytest.raises(LimitError, match="1,025 steps; the limit is 1,024"):
        run(p)


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: (1 - x) * 0.5 + x / 4 - 2 / x,
        lambda x: np.arange(4, dtype="f") * x + (np.float32(2) + x) * (3 * x),
        lambda x: x[1:, ::-2],
        lambda x: x[:, np.int64(1) : -1].reshape(2, -1).reshape((6,)),
        lambda x: x.max(axis=0) + x.sum(axis=1, keepdims=True) - x.mean(0),
        lambda x: (x * 1.5).astype(int),
    ],
)
def test_a_reference_has_array_semantics(expression):
    p, array = Pipeline(), np.arange(1, 13, dtype=np.float32).reshape(3, 4)
    p.output(out=expression(p.relu(array).out))
    np.testing.assert_array_equal(p.run().outputs["out"], expression(array), strict=True)


@pytest.mark.parametrize("use", [np.asarray, len, bool, list, lambda x: x[0], lambda x: x[[0]]])
def test_a_reference_has_no_values(use):
    with pytest.raises(TypeError, match=r"relu_0\.out"):
        use(Pipeline().relu([1.0]).out)


def test_an_ellipsis_selects_the_remaining_axes():
    a = np.arange(24.0).reshape(2, 3, 4)
    p = Pipeline()
    p.output(out=p.relu(a).out[1:, ..., :2])
    np.testing.assert_array_equal(p.run().outputs["out"], a[1:, ..., :2], strict=True)
