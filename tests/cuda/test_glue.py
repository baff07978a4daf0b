"""The cases in which torch's conversions and integer types differ from NumPy's."""

import numpy as np
import pytest

from tests.cuda.harness import assert_matches_numpy

UNSIGNED_DTYPES = [np.uint8, np.uint16, np.uint32, np.uint64]


def test_a_cast_from_float64_to_float16_rounds_once():
    tie = 1 + 2.0**-11
    a = np.array([tie + 2.0**-40, tie, -tie - 2.0**-40, 1e-300, 1e300, -np.inf, np.nan])
    outputs = assert_matches_numpy("cast", dict(a=a, dtype="float16"))
    assert outputs["out"][:2].tolist() == [1 + 2.0**-10, 1]


@pytest.mark.parametrize("dtype", UNSIGNED_DTYPES)
def test_unsigned_integers_with_the_highest_bit_set(dtype):
    a = np.array([1, np.iinfo(dtype).max, 0, np.iinfo(dtype).max // 2], dtype)
    for name in "add", "subtract", "multiply":
        assert_matches_numpy(name, dict(x1=a, x2=a[::-1]))
    for op in "max", "sum":
        assert_matches_numpy("reduce", dict(a=a, op=op))
    assert_matches_numpy("relu", dict(x=a))
    assert_matches_numpy("slice", dict(a=a, step=-1))
    assert_matches_numpy("gather", dict(a=a, indices=[1, -1]))
    assert_matches_numpy("concat", dict(x1=a, x2=a))
    assert_matches_numpy("cast", dict(a=a, dtype="int64"))


@pytest.mark.parametrize(
    ("value", "dtype", "is_valid"),
    [
        (-(2.0**63), "int64", True),
        (2.0**63, "int64", False),
        (2.0**63, "uint64", True),
        (2.0**64, "uint64", False),
        (-0.9, "uint8", True),
        (-1, "uint64", False),
        (np.nan, "int8", False),
    ],
)
def test_a_cast_at_the_limits_of_an_integer_type(value, dtype, is_valid):
    outcome = assert_matches_numpy("cast", dict(a=np.array([value]), dtype=dtype))
    assert isinstance(outcome, dict) == is_valid
