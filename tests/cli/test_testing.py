"""`pointserve.testing`, the library behind `pointserve compare`."""

import numpy as np
import pytest

import pointserve
from pointserve import InputError, ops
from pointserve.operators import OPERATORS
from pointserve.testing import assert_outputs_close
from pointserve.testing.comparison import resolve_rule

SCATTER_ARGUMENTS = {"src": [1.0, 3.0, 8.0], "index": [0, 0, 1], "backend": "numpy"}


@pytest.mark.parametrize(
    "operator", [op for op in OPERATORS.values() if op.comparison.rule], ids=lambda op: op.name
)
def test_declared_rule_resolves_and_names_existing_outputs(operator):
    rule_name, key_output, aligned_outputs, _ = operator.comparison
    assert callable(resolve_rule(rule_name))
    assert {key_output, *aligned_outputs} <= {None, *operator.output_names}


def test_actual_can_be_a_mapping_a_tuple_an_array_or_a_result():
    result = ops.scatter_mean(**SCATTER_ARGUMENTS)
    for actual in {"count": [2, 1]}, ([2.0, 8.0], [2, 1]), (None, [2, 1]), [2.0, 8.0], result:
        pointserve.testing.assert_outputs_close("scatter_mean", actual, **SCATTER_ARGUMENTS)
        with pytest.raises(AssertionError, match="DISAGREE: real"):
            assert_outputs_close("scatter_mean", actual, **SCATTER_ARGUMENTS | {"index": [0, 1, 1]})


def test_failure_reports_the_row_and_tolerances_apply():
    with pytest.raises(AssertionError, match=r"\[1\]: 8.1, expected 8.0"):
        assert_outputs_close("scatter_mean", [2.0, 8.1], **SCATTER_ARGUMENTS)
    assert_outputs_close("scatter_mean", [2.0, 8.1], atol=0.2, **SCATTER_ARGUMENTS)
    assert_outputs_close("scatter_mean", [2.0, 8.1], rtol=0.02, **SCATTER_ARGUMENTS)


def test_borderline_difference_fails_unless_allowed():
    arguments = {"x": [[3.0, 4.0]], "y": [[0.0, 0.0]], "r": 5, "backend": "numpy"}
    with pytest.raises(AssertionError, match="allow_borderline=True accepts"):
        assert_outputs_close("radius", [[0], [0]], **arguments)
    assert_outputs_close("radius", [[0], [0]], allow_borderline=True, **arguments)


def test_torch_tensors_that_require_grad_are_accepted():
    torch = pytest.importorskip("torch")
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    assert_outputs_close("relu", x.relu(), x=x, backend="numpy")
    with pytest.raises(AssertionError, match="real differences in out"):
        assert_outputs_close("relu", x.abs(), x=x, backend="numpy")


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        ({}, "actual has no output"),
        (None, "actual has no output"),
        ({"cont": [2, 1]}, "did you mean 'count'"),
        ((np.zeros(2),) * 3, "actual has 3 outputs"),
    ],
)
def test_invalid_actual_is_an_input_error(actual, message):
    with pytest.raises(InputError, match=message):
        assert_outputs_close("scatter_mean", actual, **SCATTER_ARGUMENTS)
