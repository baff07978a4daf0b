import pytest

from tests.operators.draw import INT32_MAX
from tests.operators.harness import assert_matches_oracle, assert_refused
from tests.operators.oracles import heatmap as oracles


def test_draw_gaussian_to_heatmap_matches_the_oracle(draw):
    count, shape = (
        draw.draw_size(12),
        (draw.draw_integer(0, 3), draw.draw_size(14), draw.draw_size(14)),
    )
    arguments = {
        "centers": draw.overwrite_entries(
            draw.rng.integers(-4, 18, (count, 2)), [INT32_MAX, -INT32_MAX]
        ),
        "radii": draw.overwrite_entries(draw.rng.integers(6, size=count), [INT32_MAX]),
        "labels": draw.draw_group_index(count, shape[0]),
    }
    assert_matches_oracle(oracles.draw_gaussian_to_heatmap, draw, **arguments, shape=shape)


@pytest.mark.parametrize(("field", "values"), [("radii", [1, -1]), ("labels", [0, 2])])
def test_an_invalid_object_is_refused(field, values):
    arguments = {"centers": [[0, 0]] * 2, "radii": [1, 1], "labels": [0, 1], "shape": (2, 3, 3)}
    assert_refused("draw_gaussian_to_heatmap", arguments | {field: values}, field, 1)
