import gc
import weakref
from contextlib import suppress

import numpy as np
import pytest

from pointserve import InputError, LimitError, Pipeline, ops
from pointserve.core.device import HOST
from pointserve.core.memory import MIB
from pointserve.core.operator import Request
from pointserve.core.primitive import NUMBA_KERNELS
from pointserve.operators import OPERATORS
from pointserve.operators.sparse_conv import primitives
from tests.operators.draw import INT32_MAX
from tests.operators.harness import (
    assert_gradient,
    assert_matches_oracle,
    assert_refused,
    run_operator,
    run_with_settings,
)
from tests.operators.oracles import sparse_conv as oracles
from tests.support.memory import measure_memory

CONVOLUTIONS = ["sparse_conv3d", "subm_conv3d", "sparse_inverse_conv3d", "sparse_conv_transpose3d"]
GRADIENTS = [f"{name}_grad" for name in CONVOLUTIONS]
# The number of spatial axes, and whether sites may repeat.
SITE_FORMS = pytest.mark.parametrize(
    "form", [(3, False), (3, True), (2, False), (2, True)], ids="{0[0]}d-repeats={0[1]}".format
)


def draw_per_axis(draw, axis_count, low, high):
    values = tuple(draw.draw_integer(low, high) for _ in range(axis_count))
    return values[0] if draw.draw_boolean(0.3) else values


def draw_repeats(draw, sites):
    """Return a sample of `sites` with replacement or, sometimes, `sites` itself."""
    if not len(sites) or draw.draw_boolean(0.2):
        return sites
    return sites[
        draw.rng.integers(draw.choose(len(sites), min(len(sites), 3)), size=len(sites) + 1)
    ]


def draw_sites(draw, shape, max_count):
    """Draw distinct sites near both ends of each axis, where packed keys would wrap around."""
    count, samples = draw.draw_size(max_count), draw.choose([0], [0], [0, 1], [1, 5, INT32_MAX])
    columns = [draw.rng.choice(samples, count)]
    for size in shape:
        depth = draw.rng.integers(min(size, draw.choose(2, 4)), size=count)
        is_low = draw.rng.random(count) < draw.choose(0, 0.5, 1)
        columns.append(np.where(is_low, depth, size - 1 - depth))
    sites = np.unique(np.column_stack(columns), axis=0)
    return sites if draw.draw_boolean(0.3) else draw.rng.permutation(sites)


def draw_strided(draw, form, transposed=False):
    """Return sites, a kernel size, and the attributes of a strided convolution on them."""
    axis_count, allow_duplicates = form
    random_geometry = [
        draw_per_axis(draw, axis_count, *r) for r in [(1, 4), (1, 4), (0, 2), (1, 4)]
    ]
    geometry = draw.choose((3, 2, 1, 1), (2, 2, 0, 1), *[random_geometry] * 4)
    kernel, stride, padding, dilation = geometry
    largest = 2**28 if transposed else INT32_MAX - 4
    shape = [
        max(
            draw.choose(1, 3, 4, 7, 8, 64, 2048, 2**21, largest),
            2 * p + 1 if transposed else gap * (k - 1) + 1 - 2 * p,
        )
        for k, _, p, gap in oracles.expand_per_axis(np.empty((0, axis_count + 1)), *geometry)
    ]
    sites = draw_sites(draw, shape, 20 if transposed else 70)
    attributes = {
        "spatial_shape": shape,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
    }
    return draw_repeats(draw, sites) if allow_duplicates else sites, kernel, attributes


def draw_convolution(draw, name, form, *, finite):
    """Return a convolution's arguments except for `bias`, and the shape of its output."""
    axis_count, allow_duplicates = form
    sites, kernel, attributes = draw_strided(draw, form, name == "sparse_conv_transpose3d")
    if name == "sparse_conv_transpose3d":
        attributes["output_padding"] = draw_per_axis(draw, axis_count, 0, 2)
        outputs = oracles.compute_transposed_outputs(sites, kernel=kernel, **attributes)
    elif name == "subm_conv3d":
        kernels = [(3, 3, 3)] * 3 + [(1, 1, 1), (1, 3, 3), (3, 1, 1), (3, 5, 1), (1, 3, 5)]
        kernel = draw.choose(*kernels)[-axis_count:]
        outputs, attributes = sites, {"dilation": draw.choose(1, attributes["dilation"])}
    else:
        outputs = oracles.compute_strided_outputs(sites, kernel=kernel, **attributes)
    if name == "sparse_inverse_conv3d":
        # Coarse sites may be missing, in any order, or connected to no fine site.
        subset, unconnected = outputs[draw.rng.random(len(outputs)) < 0.9], [9] + [0] * axis_count
        coarse = draw.choose(outputs, draw.rng.permutation(np.vstack([subset, unconnected])))
        del attributes["spatial_shape"]
        attributes["out_indices"] = outputs = sites
        sites = draw_repeats(draw, coarse) if allow_duplicates else coarse
    dtype, c_in, c_out = (
        draw.draw_float_type(),
        draw.draw_channel_count(),
        draw.draw_channel_count(),
    )
    weight_shape = (*np.broadcast_to(kernel, axis_count), c_in, c_out)
    arguments = {
        "features": draw.draw_features((len(sites), c_in), dtype, finite=finite),
        "indices": sites,
        "weight": draw.draw_features(weight_shape, draw.draw_second_dtype(dtype), finite=True) / 8,
        "allow_duplicates": allow_duplicates,
    }
    return arguments | attributes, (len(outputs), c_out)


@SITE_FORMS
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_match_the_oracle(draw, name, form):
    arguments, (_, c_out) = draw_convolution(draw, name, form, finite=False)
    bias = draw.choose(None, draw.draw_features(c_out, arguments["features"].dtype, finite=True))
    assert_matches_oracle(getattr(oracles, name), draw, **arguments, bias=bias)


@SITE_FORMS
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_match_the_oracle(draw, name, form):
    arguments, shape = draw_convolution(draw, name.removesuffix("_grad"), form, finite=True)
    grad = draw.draw_features(shape, arguments["features"].dtype, finite=True)
    assert_matches_oracle(getattr(oracles, name), draw, grad_out=grad, **arguments)


@SITE_FORMS
def test_sparse_conv3d_rulebook_matches_the_oracle(draw, form):
    sites, kernel, attributes = draw_strided(draw, form)
    attributes |= {"kernel_size": kernel, "allow_duplicates": form[1]}
    assert_matches_oracle(oracles.sparse_conv3d_rulebook, draw, indices=sites, **attributes)


@SITE_FORMS
@pytest.mark.parametrize("mode", ["max", "avg"])
def test_sparse_pool3d_and_its_gradient_match_the_oracle(draw, mode, form):
    sites, kernel, attributes = draw_strided(draw, form)
    output_count = len(oracles.compute_strided_outputs(sites, kernel=kernel, **attributes))
    features = draw.draw_features((len(sites), draw.draw_channel_count()), draw.draw_float_type())
    arguments = {"features": features, "indices": sites, "kernel_size": kernel, "mode": mode}
    arguments |= attributes | {"allow_duplicates": form[1]}
    assert_matches_oracle(oracles.sparse_pool3d, draw, **arguments)
    grad = draw.draw_features((output_count, features.shape[1]), features.dtype, finite=True)
    assert_matches_oracle(oracles.sparse_pool3d_grad, draw, grad_out=grad, **arguments)


def test_sparse_inverse_conv3d_img2col_matches_the_oracle(draw):
    kernel, group_count = draw_per_axis(draw, draw.choose(2, 3), 1, 3), draw.draw_size(40)
    tap_count = kernel**3 if isinstance(kernel, int) else np.prod(kernel)
    slots = draw.rng.permutation(draw.draw_size(30) * tap_count)
    assert_matches_oracle(
        oracles.sparse_inverse_conv3d_img2col,
        draw,
        features=draw.draw_features((group_count, draw.draw_channel_count())),
        unique_indices_offset=draw.draw_offsets(len(slots), group_count + 1)[1:],
        sorted_idx_to_former_indices=draw.overwrite_entries(slots, [-1], draw.choose(0, 0, 0.1)),
        kernel_size=kernel,
    )


def draw_sites_in_cube(rng, count, size):
    cells = rng.choice(size**3, count, replace=False)
    return np.column_stack(np.unravel_index(cells, (1, size, size, size)))


@pytest.mark.parametrize("allow_duplicates", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_gradients_match_finite_differences(backend, rng, name, allow_duplicates):
    sites, kernel = draw_sites_in_cube(rng, 14, 4), (3, 1, 3)
    sites = np.vstack([sites[:5], sites]) if allow_duplicates else sites
    geometry = {"stride": (2, 1, 2), "padding": (1, 0, 2), "dilation": (1, 1, 2)}
    coarse = oracles.compute_strided_outputs(sites, 4, kernel, **geometry)
    layer = {
        "sparse_conv3d": {"indices": sites, "spatial_shape": 4, **geometry},
        "subm_conv3d": {"indices": sites, "dilation": (1, 1, 2)},
        "sparse_inverse_conv3d": {"indices": coarse, "out_indices": sites, **geometry},
        "sparse_conv_transpose3d": {"indices": sites, "spatial_shape": 4, **geometry},
    }[name] | {"allow_duplicates": allow_duplicates}
    layer["features"] = rng.normal(size=(len(layer["indices"]), 2))
    layer["weight"] = rng.normal(size=(*kernel, 2, 3))
    arguments = layer | {"bias": rng.normal(size=3)}
    grad = rng.normal(size=run_operator(name, arguments, backend)["features"].shape)
    gradients = run_operator(f"{name}_grad", layer | {"grad_out": grad}, backend)
    for input_name in "features", "weight", "bias":

        def run_forward(value, input_name=input_name):
            return run_with_settings(name, arguments | {input_name: value}, backend)["features"]

        assert_gradient(gradients[f"grad_{input_name}"], run_forward, arguments[input_name], grad)


def test_sparse_inverse_conv3d_equals_img2col_times_weight(backend, rng):
    sites = draw_sites_in_cube(rng, 200, 9)
    geometry = {"stride": 2, "padding": 1, "backend": backend}
    rulebook = ops.sparse_conv3d_rulebook(sites, spatial_shape=9, kernel_size=3, **geometry)
    coarse, *slots = rulebook.outputs.values()
    features, weight = rng.normal(size=(len(coarse), 5)), rng.normal(size=(3, 3, 3, 5, 4))
    columns = ops.sparse_inverse_conv3d_img2col(features, *slots, kernel_size=3, backend=backend)
    restored = ops.sparse_inverse_conv3d(features, coarse, sites, weight, **geometry)
    np.testing.assert_allclose(restored.features, columns.img2col @ weight.reshape(-1, 4))


@pytest.mark.parametrize("order", ["ascending", "two ascending runs", "shuffled"])
@pytest.mark.parametrize("axis_count", [2, 3])
def test_sites_of_many_tiles_are_sorted_stably(rng, axis_count, order):
    sites = rng.integers(1, 60, (140_001, axis_count + 1), np.int32)
    if order != "shuffled":
        sites = sites[np.lexsort(sites.T[::-1])]
        # The only descent is at the boundary between two tiles.
        sites = np.roll(sites[1:], 70_000, axis=0) if order == "two ascending runs" else sites
    run = ops.engine.start_run()
    run.select_device(HOST, NUMBA_KERNELS)
    expected = primitives.sort_sites.run_reference(run, sites)
    for actual_array, expected_array in zip(
        primitives.sort_sites(run, sites), expected, strict=True
    ):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


@pytest.mark.parametrize("axis_count", [2, 3])
def test_a_rulebook_of_many_tiles_equals_the_specification(rng, axis_count):
    sites = rng.integers(2, 40, (30_000, axis_count + 1))
    arguments = {"indices": sites, "spatial_shape": 40, "allow_duplicates": True}
    arguments |= {"kernel_size": 3, "stride": 2, "padding": 1}
    actual, expected = (
        run_operator("sparse_conv3d_rulebook", arguments, name) for name in ("numba", "numpy")
    )
    np.testing.assert_equal(actual, expected)


ADJACENT_SITES, ONES = [(0, 1, 1, 1), (0, 1, 1, 2)], np.ones((3, 3, 3, 1, 1))


def test_subm_conv3d_adds_the_bias(backend):
    """Covers the symptom of traveller59/spconv#719."""
    result = ops.subm_conv3d([[1], [2]], ADJACENT_SITES, ONES, [0.5], backend=backend)
    assert result.features.tolist() == [[3.5], [3.5]]


def test_an_inverse_convolution_restores_the_sites_of_a_strided_one(backend):
    geometry = {"stride": 2, "padding": 1, "backend": backend}
    coarse = ops.sparse_conv3d([[1], [2]], ADJACENT_SITES, ONES, spatial_shape=8, **geometry)
    fine = ops.sparse_inverse_conv3d(*coarse.outputs.values(), ADJACENT_SITES, ONES, **geometry)
    assert fine.features.tolist() == [[16], [12]]


def test_subm_conv3d_equals_dense_convolution_on_every_run(backend, rng):
    """Covers the symptom of traveller59/spconv#679."""
    sites = draw_sites_in_cube(rng, 3221, 20)
    features = rng.normal(size=(3221, 32)).astype(np.float32)
    weight = rng.normal(size=(3, 3, 3, 32, 32)).astype(np.float32)
    padded, dense = np.zeros((22, 22, 22, 32)), np.zeros((20, 20, 20, 32))
    padded[*(sites[:, 1:] + 1).T] = features
    for a, b, c in np.ndindex(3, 3, 3):
        dense += padded[a : a + 20, b : b + 20, c : c + 20] @ weight[a, b, c]
    arguments = {"features": features, "indices": sites, "weight": weight}
    runs = [
        run_with_settings("subm_conv3d", arguments, backend, threads=5)["features"]
        for _ in range(50)
    ]
    np.testing.assert_allclose(runs[0], dense[*sites[:, 1:].T], atol=1e-3)
    assert len({features.tobytes() for features in runs}) == 1


def test_max_pooling_is_exact_on_int64(backend):
    features, windows = np.array([[2**53 + 1], [2**53]]), {"kernel_size": 4, "stride": 4}
    result = ops.sparse_pool3d(
        features, ADJACENT_SITES, spatial_shape=4, **windows, backend=backend
    )
    np.testing.assert_array_equal(result.features, features[:1], strict=True)


def test_global_pooling_needs_no_memory_per_tap(rng):
    sites, features = draw_sites_in_cube(rng, 5000, 1000), rng.normal(size=(5000, 2))
    windows = dict.fromkeys(["spatial_shape", "kernel_size", "stride"], 1000)
    arguments = {"features": features, "indices": sites, **windows}
    pooled = run_with_settings("sparse_pool3d", arguments, "numba", memory_limit=2 * MIB)
    assert pooled["features"].tolist() == [features.max(axis=0).tolist()]


@pytest.mark.parametrize("axis", range(3))
def test_a_rulebook_with_a_long_kernel_stays_within_the_memory_budget(backend, axis):
    def build_rulebook(length):
        kernel = np.where(np.arange(3) == axis, length, 1).tolist()
        arguments = dict.fromkeys(["spatial_shape", "kernel_size", "stride"], kernel)
        arguments["indices"] = [[0, 0, 0, 0]]
        return run_with_settings(
            "sparse_conv3d_rulebook", arguments, backend, memory_limit=32 * MIB
        )

    build_rulebook(3)  # Compile outside the measurement.
    with measure_memory() as get_peak:
        with suppress(LimitError):
            assert build_rulebook(2_500_000)["unique_indices_offset"].tolist() == [2499999, 2500000]
        assert get_peak() <= 32 * MIB


def test_a_convolution_with_many_taps_stays_within_the_memory_budget():
    def interrupt_the_match_stage():
        if sum(stage.name == "match" for stage in context.collect_tiling().stages):
            raise TimeoutError

    weight = np.ones((1, 1, 1_000_001, 1, 1), np.float32)
    inputs = {"features": np.ones((1, 1), np.float32), "indices": [[0] * 4], "weight": weight}
    context = ops.engine.start_run()
    context.checkpoint = interrupt_the_match_stage
    with measure_memory() as get_peak:
        with pytest.raises(TimeoutError):
            ops.engine.execute(Request(OPERATORS["subm_conv3d"], inputs, {}, "numpy"), context)
        assert get_peak() <= context.memory.used + MIB


def test_sites_keep_neither_their_outputs_nor_the_kernel_maps_to_them(backend):
    inputs = {"features": [[1], [2]], "indices": ADJACENT_SITES, "weight": ONES}
    request = Request(OPERATORS["sparse_conv3d"], inputs, {"spatial_shape": 8}, backend)
    call, reply = ops.engine.dispatch(request, ops.engine.start_run())
    fine, coarse = call.inputs["indices"], weakref.ref(reply.outputs["indices"])
    size_with_kernel_map = fine.nbytes
    gc.disable()  # Reference counting alone must free them.
    try:
        del call, reply
        assert coarse() is None
    finally:
        gc.enable()
    assert fine.nbytes < size_with_kernel_map


def test_layers_on_repeated_sites_share_their_kernel_maps(backend):
    pipeline, features = Pipeline(backend=backend), np.ones((4, 1))
    for _ in range(2):
        sites = ADJACENT_SITES * 2
        features = pipeline.subm_conv3d(features, sites, ONES, allow_duplicates=True).features
    pipeline.output(features=features)
    first, second = ({stage.name for stage in step.tiling.stages} for step in pipeline.run().steps)
    assert {"match", "expand"} <= first
    assert second - {"pack"} == {"multiply"}


def test_output_sites_are_checked_against_a_smaller_grid(backend):
    pipeline = Pipeline(backend=backend)
    coarse = pipeline.sparse_conv3d([[1], [2]], ADJACENT_SITES, ONES, spatial_shape=8, padding=1)
    result = pipeline.sparse_conv3d(coarse.features, coarse.indices, ONES, spatial_shape=3)
    pipeline.output(features=result.features)
    with pytest.raises(InputError, match=r"is \[0, 0, 0, 3\]; expected a site inside"):
        pipeline.run()


SITES = [(0, 1, 1, 1), (0, 1, 1, 2), (1, 1, 1, 1), (0, 3, 3, 3)]
LAYER = {"features": np.ones((4, 2)), "indices": SITES, "weight": np.ones((1, 1, 1, 2, 3))}
VALID_CALLS = {
    "sparse_conv3d": {**LAYER, "spatial_shape": 4},
    "sparse_conv_transpose3d": {**LAYER, "spatial_shape": 4, "output_padding": 0},
    "subm_conv3d": LAYER,
    "sparse_inverse_conv3d": {**LAYER, "out_indices": SITES, "stride": 1, "padding": 0},
}
VALID_CALLS |= {
    f"{name}_grad": {"grad_out": np.ones((4, 3)), **VALID_CALLS[name]} for name in CONVOLUTIONS
}
VALID_CALLS["sparse_conv3d_rulebook"] = {"indices": SITES, "spatial_shape": 4, "kernel_size": 3}
POOL = {"features": np.ones((4, 3)), "indices": SITES, "spatial_shape": 4, "mode": "max"}
VALID_CALLS["sparse_pool3d"] = {**POOL, "kernel_size": 1, "stride": 1}
VALID_CALLS["sparse_pool3d_grad"] = {"grad_out": np.ones((4, 3)), **VALID_CALLS["sparse_pool3d"]}
VALID_CALLS["sparse_inverse_conv3d_img2col"] = {
    "features": np.ones((2, 1)),
    "unique_indices_offset": [1, 2, 4],
    "sorted_idx_to_former_indices": [3, 0, 1, 2],
    "kernel_size": (1, 1, 2),
}
# (field, value, first invalid row). Each applies to every valid call that has the field.
INVALID_VALUES = [
    *[
        (field, sites, row)
        for field in ("indices", "out_indices")
        for sites, row in [
            ([*SITES[:2], SITES[1], SITES[0]], 2),
            ([*SITES[:3], (0, 0, -1, 0)], 3),
            ([SITES[0], (-1, 0, 0, 0), *SITES[2:]], 1),
            ([*SITES[:3], (0, 0, 2**32 + 1, 0)], 3),
            ([site[2:] for site in SITES], None),
        ]
    ],
    ("weight", np.ones((1, 1, 1, 3, 3)), None),
    ("weight", np.ones((1, 0, 1, 2, 3)), None),
    ("weight", np.ones((1, 2, 3)), None),
    ("weight", np.ones((1, 1, 2, 3)), None),
    ("weight", np.ones(()), None),
    ("out_indices", [(0, 0, x) for x in range(4)], None),
    ("stride", (1, 1), None),
    ("output_padding", -1, None),
    ("output_padding", (0, 0), None),
    ("mode", "sum", None),
    ("spatial_shape", (4, 4), None),
    ("kernel_size", 0, None),
    ("stride", (1, 0, 1), None),
    ("padding", -1, None),
    ("unique_indices_offset", [1, 3, 2], 2),
    ("unique_indices_offset", [1, 2, 5], 2),
    ("unique_indices_offset", [-1, 2, 4], 0),
    ("unique_indices_offset", [1, 4], None),
    ("sorted_idx_to_former_indices", [3, 0, 1, 0], 3),
    ("sorted_idx_to_former_indices", [3, 0, 4, 2], 2),
    ("sorted_idx_to_former_indices", [3, 0, 1, 2, 4], None),
]


@pytest.mark.parametrize(
    ("name", "field", "value", "row"),
    [
        *[
            (name, *invalid)
            for name, arguments in VALID_CALLS.items()
            for invalid in INVALID_VALUES
            if invalid[0] in arguments
        ],
        *[(name, "bias", np.ones(2), None) for name in CONVOLUTIONS],
        *[(name, "dilation", 0, None) for name in CONVOLUTIONS],
        ("subm_conv3d", "weight", np.ones((3, 2, 3, 2, 3)), None),
        ("subm_conv3d_grad", "weight", np.ones((3, 2, 3, 2, 3)), None),
    ],
)
def test_invalid_input_is_refused(name, field, value, row):
    assert_refused(name, VALID_CALLS[name] | {field: value}, field, row)


@pytest.mark.parametrize("name", [*GRADIENTS, "sparse_pool3d_grad"])
@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (4, 2)])
def test_a_grad_out_of_the_wrong_shape_is_refused(backend, name, shape):
    with pytest.raises(InputError, match="grad_out"):
        run_operator(name, VALID_CALLS[name] | {"grad_out": np.ones(shape)}, backend)


@pytest.mark.parametrize(
    "name", [name for name, arguments in VALID_CALLS.items() if "spatial_shape" in arguments]
)
def test_a_site_outside_the_grid_is_refused(name):
    assert_refused(name, VALID_CALLS[name] | {"spatial_shape": (4, 3, 4)}, "indices", row=3)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_error_for_a_weight_in_spconv_layout_names_spconv(name):
    with pytest.raises(InputError, match="spconv"):
        run_operator(name, VALID_CALLS[name] | {"weight": np.ones((5, 3, 3, 3, 2))}, "numpy")


def test_a_transposed_grid_past_int32_is_refused():
    arguments = VALID_CALLS["sparse_conv_transpose3d"] | {"stride": 2**30}
    assert_refused("sparse_conv_transpose3d", arguments, "spatial_shape")


def test_three_numbers_for_2d_sites_are_refused():
    arguments = {"indices": [[0, 0, 0]], "spatial_shape": 4, "kernel_size": (1, 3, 3)}
    assert_refused("sparse_conv3d_rulebook", arguments, "kernel_size")


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("sparse_conv3d_rulebook", {"allow_duplicates": True}, "allow_duplicates"),
        ("sparse_conv3d_rulebook", {"indices": [[0, 1, 1]]}, "indices has shape"),
        ("sparse_inverse_conv3d", {"allow_duplicates": True}, "allow_duplicates"),
        ("sparse_inverse_conv3d_img2col", {"kernel_size": (1, 2)}, "3-D only"),
        ("sparse_conv_transpose3d", {}, "no Ascend adapter"),
        ("sparse_pool3d", {}, "no Ascend adapter"),
    ],
)
def test_ascend_declines_what_its_adapters_do_not_support(name, changes, reason):
    result = getattr(ops, name)(**VALID_CALLS[name] | changes, backend="numpy", soc="910B3")
    assert reason in str(result.tiling.ascend)
