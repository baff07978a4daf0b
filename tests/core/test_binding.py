"""The conversion of a call's inputs, whose dtypes are resolved once per signature."""

import math

import numpy as np
import pytest

from pointserve import InputError, ops


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize("dtype", ["<i8", ">i8"])
@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, 2**32, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("row_count", [3, 400_000])
def test_an_index_outside_int32_is_refused_with_its_row(backend, dtype, value, row_count):
    index = np.zeros(row_count, dtype)
    index[-1] = value
    message = rf"\(row {row_count - 1}\) is {value}; expected a value that fits int32"
    with pytest.raises(InputError, match=message):
        ops.scatter_add(np.zeros(row_count, np.float32), index, backend=backend)


@pytest.mark.parametrize("step", [1, 2])
def test_the_limits_of_int32_are_accepted(step):
    coors = np.array([[2**31 - 1], [-(2**31)], [5]], np.int64).repeat(step, axis=0)[::step]
    assert ops.unique_voxel(coors).voxel_coors.tolist() == [[5], [2**31 - 1]]


def test_an_empty_float_index_does_not_make_a_later_one_valid():
    assert ops.scatter_add([], [], backend="numpy").out.shape == (0,)
    with pytest.raises(InputError, match="index has dtype float64; expected an integer type"):
        ops.scatter_add([1.0], [0.0], backend="numpy")


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (), (5, 3)])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<i8"])
def test_a_strided_input_of_any_size_keeps_its_values(shape, dtype):
    array = np.arange(200, dtype=dtype)[::2][: math.prod(shape)].reshape(shape)
    np.testing.assert_array_equal(ops.relu(array, backend="numpy").out, array)
