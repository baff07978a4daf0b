import numpy as np
import pytest

from pointserve import ops
from pointserve.operators import OPERATORS
from tests.operators.draw import NOT_FINITE, cast
from tests.operators.harness import assert_matches_oracle, assert_refused
from tests.operators.oracles import weighted_gather as oracles


def draw_maps(draw, *shape):
    """Return the maps' shapes and first rows, and the row count. Maps may be empty or overlap."""
    shapes = draw.rng.integers(draw.choose(0, 1, 1), 6, (*shape, 2))
    sizes = shapes.prod(axis=-1)
    row_count = int(sizes.sum()) + draw.draw_integer(0, 2)
    return shapes, draw.rng.integers(0, row_count - sizes + 1), row_count


def draw_locations(draw, shape, dtype):
    locations = draw.rng.uniform(-0.3, 1.3, (*shape, 2))
    return cast(draw.overwrite_entries(locations, [*NOT_FINITE, 0, 1, 0.5, 1e30]), dtype)


def test_attention_and_its_gradient_match_the_oracle(draw):
    dtype, channel_count = draw.draw_float_type(), draw.draw_channel_count()
    shape = [draw.choose(0, *[1, 2, 3] * 5) for _ in range(4)] + [draw.choose(1, 4, 9)]
    batch_size, query_count, head_count, level_count, _ = shape
    shapes, starts, row_count = draw_maps(draw, level_count)
    arguments = {
        "value": draw.draw_features(
            (batch_size, row_count, head_count, channel_count), dtype, finite=True
        ),
        "spatial_shapes": shapes,
        "level_start_index": starts,
        "sampling_locations": draw_locations(draw, shape, draw.draw_second_dtype(dtype)),
        "attention_weights": draw.draw_features(shape, dtype, finite=True),
    }
    assert_matches_oracle(oracles.multi_scale_deformable_attn, draw, **arguments)
    grad = draw.draw_features(
        (batch_size, query_count, head_count * channel_count), dtype, finite=True
    )
    assert_matches_oracle(
        oracles.multi_scale_deformable_attn_grad, draw, grad_out=grad, **arguments
    )


def test_aggregation_and_its_gradient_match_the_oracle(draw):
    dtype, shape = draw.draw_float_type(), [draw.choose(0, *[1, 2, 3] * 5) for _ in range(5)]
    group_count = draw.draw_integer(1, 3)
    channel_count = group_count * draw.draw_channel_count()
    shapes, starts, row_count = draw_maps(draw, *shape[3:])
    arguments = {
        "feat": draw.draw_features((shape[0], row_count, channel_count), dtype, finite=True),
        "spatial_shapes": shapes,
        "scale_start_index": starts,
        "sampling_locations": draw_locations(draw, shape[:4], dtype),
        "weights": draw.draw_features((*shape, group_count), dtype, finite=True),
    }
    assert_matches_oracle(oracles.deformable_aggregation, draw, **arguments)
    grad = draw.draw_features((*shape[:2], channel_count), dtype, finite=True)
    assert_matches_oracle(oracles.deformable_aggregation_grad, draw, grad_out=grad, **arguments)


def test_bev_pool_and_its_gradient_match_the_oracle(draw):
    dtype, term_count, cell_count = draw.draw_float_type(), draw.draw_size(400), draw.draw_size(12)
    arguments = {"ranks_bev": draw.draw_group_index(term_count, cell_count)}
    for name, row_shape in [("feat", (draw.draw_channel_count(),)), ("depth", ())][
        : draw.choose(1, 2, 2)
    ]:
        row_count = term_count
        if draw.draw_boolean(0.7):
            row_count = draw.draw_size(40)
            arguments[f"ranks_{name}"] = draw.draw_group_index(term_count, row_count)
        arguments[name] = draw.draw_features((row_count, *row_shape), dtype, finite=True)
    assert_matches_oracle(oracles.bev_pool, draw, **arguments, num_cells=cell_count)
    grad = draw.draw_features((cell_count, arguments["feat"].shape[1]), dtype, finite=True)
    assert_matches_oracle(oracles.bev_pool_grad, draw, grad_out=grad, **arguments)


def test_three_interpolate_and_its_gradient_match_the_oracle(draw):
    dtype, row_count, shape = (
        draw.draw_float_type(),
        draw.draw_size(),
        (draw.draw_size(40), draw.choose(0, 1, 3, 70)),
    )
    arguments = {
        "features": draw.draw_features((row_count, draw.draw_channel_count()), dtype, finite=True),
        "indices": draw.draw_group_index(shape, row_count),
        "weights": draw.draw_features(shape, dtype, finite=True),
    }
    assert_matches_oracle(oracles.three_interpolate, draw, **arguments)
    grad = draw.draw_features((shape[0], arguments["features"].shape[1]), dtype, finite=True)
    assert_matches_oracle(oracles.three_interpolate_grad, draw, grad_out=grad, **arguments)


@pytest.mark.parametrize("name", ["multi_scale_deformable_attn", "deformable_aggregation"])
@pytest.mark.parametrize("group_size", [3, 47])
def test_several_blocks_of_samples_match_the_specification(rng, name, group_size):
    """A query has 600 samples per group, which the Numba kernels locate in three blocks."""
    shapes, starts = np.array([[4, 5], [3, 2]]), np.array([0, 20])
    value = rng.normal(size=(2, 26, 2, group_size))
    if name == "deformable_aggregation":
        locations, weights = rng.random((2, 3, 300, 1, 2)), rng.random((2, 3, 300, 1, 2, 2))
        inputs = value.reshape(2, 26, -1), shapes[None], starts[None], locations, weights
    else:
        locations, weights = rng.random((2, 3, 2, 2, 300, 2)), rng.random((2, 3, 2, 2, 300))
        inputs = value, shapes, starts, locations, weights
    grad_out = rng.normal(size=(2, 3, 2 * group_size))
    for operator, arguments in (name, inputs), (f"{name}_grad", (grad_out, *inputs)):
        actual, expected = (
            getattr(ops, operator)(*arguments, backend=backend).outputs
            for backend in ("numba", "numpy")
        )
        for output in expected:
            np.testing.assert_allclose(actual[output], expected[output], atol=1e-10)


def get_example(name):
    return OPERATORS[name].examples[0].arguments


def test_a_corner_outside_the_map_does_not_read_the_adjacent_row(backend):
    """The second query's left corners would be the NaN at the end of the row before."""
    value = np.array([[[[1]], [[np.nan]], [[3]], [[4]]]])
    locations = [[[[[[0.5, 0.5]]]], [[[[0, 0.75]]]]]]
    arguments = get_example("multi_scale_deformable_attn") | {
        "value": value,
        "sampling_locations": locations,
    }
    out = ops.multi_scale_deformable_attn(**arguments, backend=backend).out
    np.testing.assert_array_equal(out.ravel(), [np.nan, 3])


def test_millions_of_terms_in_one_cell_stay_accurate(backend):
    ranks = np.zeros(2_000_000, np.int32)
    out = ops.bev_pool(
        np.float32([[0.1]]), ranks, ranks_feat=ranks, num_cells=1, backend=backend
    ).out
    np.testing.assert_allclose(out, len(ranks) * float(np.float32(0.1)), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "changes", "field", "row"),
    [
        ("multi_scale_deformable_attn", {"level_start_index": [1]}, "level_start_index", 0),
        ("multi_scale_deformable_attn", {"spatial_shapes": [[-2, -2]]}, "spatial_shapes", 0),
        ("multi_scale_deformable_attn", {"spatial_shapes": [[2**16] * 2]}, "level_start_index", 0),
        ("multi_scale_deformable_attn_grad", {"grad_out": np.ones((1, 2, 2))}, "grad_out", None),
        ("deformable_aggregation", {"scale_start_index": [[-1]]}, "scale_start_index", 0),
        ("deformable_aggregation", {"weights": np.ones((1, 2, 1, 1, 1, 2))}, "weights", None),
        ("bev_pool", {"ranks_bev": [0, 2, 0]}, "ranks_bev", 1),
        ("bev_pool", {"ranks_feat": [0, 0, 2]}, "ranks_feat", 2),
        ("bev_pool", {"ranks_depth": [3, 0, 0]}, "ranks_depth", 0),
        ("bev_pool", {"ranks_feat": None}, "feat", None),
        ("bev_pool", {"depth": [1.0]}, "depth", None),
        ("bev_pool", {"depth": None, "ranks_depth": [0, 0, 0]}, "depth", None),
        ("bev_pool_grad", {"num_cells": 3}, "grad_out", None),
        ("three_interpolate", {"indices": [[0, 3]]}, "indices", 0),
    ],
)
def test_invalid_input_is_refused(name, changes, field, row):
    assert_refused(name, get_example(name) | changes, field, row)
