"""Every operator's examples, with valid and invalid values."""

import numpy as np
import pytest

from pointserve.core.tensors import Role
from pointserve.operators import OPERATORS
from tests.cuda.harness import (
    assert_bfloat16_matches_numpy,
    assert_matches_numpy,
    get_example_arguments,
)

# A launch in the interpreter would corrupt memory or crash on the largest of these, if unmasked.
INVALID_INDICES = [-7, 2**31 - 1]


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize("name", OPERATORS)
def test_examples_match_numpy(name, dtype):
    for example in OPERATORS[name].examples:
        outputs = assert_matches_numpy(name, get_example_arguments(example, np.dtype(dtype).type))
        assert isinstance(outputs, dict) or dtype == "float16"


@pytest.mark.parametrize(
    "name", [n for n, o in OPERATORS.items() if any(s.role is Role.FEATURES for s in o.inputs)]
)
def test_bfloat16_matches_numpy(name):
    assert_bfloat16_matches_numpy(name, get_example_arguments(OPERATORS[name].examples[0]))


@pytest.mark.parametrize("name", OPERATORS)
def test_invalid_values_get_the_outcome_of_numpy(name):
    tested = set()
    for example in OPERATORS[name].examples:
        for spec in OPERATORS[name].inputs:
            if spec.name in tested or spec.name not in example.arguments or spec.role is Role.ANY:
                continue
            tested.add(spec.name)
            for value in INVALID_INDICES if spec.role is Role.INDEX else [np.nan]:
                arguments = get_example_arguments(example)
                arguments[spec.name].flat[-1:] = value
                assert_matches_numpy(name, arguments)
