import numpy as np
import pytest

from pointserve import InputError, ops
from tests.operators.harness import assert_matches_oracle, assert_refused
from tests.operators.oracles import glue as oracles
from tests.operators.oracles.scatter import replace_size
from tests.support.memory import measure_memory


def draw_shape(draw):
    return tuple(draw.choose(0, *[1, 2, 3, 5, 17] * 3) for _ in range(draw.draw_integer(1, 3)))


def draw_axis(draw, shape):
    return draw.draw_integer(-len(shape), len(shape) - 1)


def draw_tensor(draw, shape, is_promoted=False):
    """Draw floats, or integers of any bit pattern. Integers to be promoted fit float64."""
    if draw.draw_boolean(0.6):
        return draw.draw_features(shape)
    limits = np.iinfo(draw.choose(np.int8, np.uint8, np.int16, np.int32, np.int32, np.int64))
    integers = draw.rng.integers(limits.min, limits.max, shape, limits.dtype, endpoint=True)
    return integers >> 10 if is_promoted and limits.bits == 64 else integers


def test_gather_matches_the_oracle(draw):
    a = draw_tensor(draw, draw_shape(draw))
    assert_matches_oracle(
        oracles.gather, draw, a=a, indices=draw.draw_group_index(draw_shape(draw)[:2], len(a))
    )


def test_concat_matches_the_oracle(draw):
    shape = draw_shape(draw)
    axis, names = draw_axis(draw, shape), ["x1", "x2", "x3", "x4"][: draw.draw_integer(2, 4)]
    parts = {
        name: draw_tensor(draw, replace_size(shape, axis, draw.draw_size(9)), is_promoted=True)
        for name in names
    }
    assert_matches_oracle(oracles.concat, draw, **parts, axis=axis)


def test_slice_matches_the_oracle(draw):
    a = draw_tensor(draw, draw_shape(draw))
    start, stop = (draw.choose(None, None, 0, 1, 3, -1, -4, 99) for _ in range(2))
    step, axis = draw.choose(1, 1, 2, 7, -1, -3), draw_axis(draw, a.shape)
    assert_matches_oracle(oracles.slice, draw, a=a, start=start, stop=stop, step=step, axis=axis)


def test_reshape_matches_the_oracle(draw):
    a = draw_tensor(draw, draw_shape(draw))
    shape = draw.choose(a.shape, a.shape[::-1], (-1,), (1, -1, 1), (*a.shape, 1))
    assert_matches_oracle(oracles.reshape, draw, a=a, shape=shape)


def test_cast_matches_the_oracle(draw):
    dtype = draw.choose("float16", "float32", "float64", "bool", "int8", "int32", "int64")
    shape = draw_shape(draw)
    a = draw.draw_features(shape, finite=True) if "int" in dtype else draw_tensor(draw, shape)
    assert_matches_oracle(oracles.cast, draw, a=a, dtype=dtype)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
def test_arithmetic_matches_the_oracle(draw, name):
    shape = draw_shape(draw)
    shapes = [[draw.choose(size, size, 1) for size in shape] for _ in range(2)]
    x1, x2 = (
        draw_tensor(draw, shape[draw.draw_integer(0, len(shape) - 1) :], is_promoted=True)
        for shape in shapes
    )
    assert_matches_oracle(getattr(oracles, name), draw, x1=x1, x2=x2)


def test_relu_matches_the_oracle(draw):
    assert_matches_oracle(oracles.relu, draw, x=draw_tensor(draw, draw_shape(draw)))


def test_linear_matches_the_oracle(draw):
    dtype, c_in, c_out = (
        draw.draw_float_type(),
        draw.draw_channel_count(),
        draw.draw_channel_count(),
    )
    leading = draw.choose((), (draw.draw_size(),), (draw.draw_size(),), (draw.draw_size(9), 7))
    x = draw.draw_features((*leading, c_in), dtype)
    weight = draw.draw_features((c_in, c_out), draw.draw_second_dtype(dtype), finite=True)
    bias = draw.choose(None, draw.draw_features(c_out, dtype, finite=True))
    assert_matches_oracle(oracles.linear, draw, x=x, weight=weight, bias=bias)


@pytest.mark.parametrize("op", ["max", "sum", "mean"])
def test_reduce_matches_the_oracle(draw, op):
    shape = draw_shape(draw)
    axis = draw_axis(draw, shape)
    a = draw_tensor(
        draw, replace_size(shape, axis, draw.draw_size(40) + (op != "sum")), is_promoted=op != "max"
    )
    assert_matches_oracle(
        oracles.reduce, draw, a=a, op=op, axis=axis, keepdims=draw.draw_boolean(0.5)
    )


def test_multiply_by_a_scalar_keeps_the_dtype(backend):
    out = ops.multiply(np.float32([1, 3]), 0.5, backend=backend).out
    assert (out.tolist(), out.dtype) == ([0.5, 1.5], np.float32)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i8", "u8", "f2", "f4"])
@pytest.mark.parametrize("scalar", [3, 0.5, np.float32(2), np.uint8(2)], ids=repr)
def test_a_scalar_promotes_as_a_python_number_does(name, dtype, scalar):
    array = np.array([1, 4]).astype(dtype)
    expected = getattr(np, name)(np.asarray(scalar).item(), array)
    np.testing.assert_array_equal(getattr(ops, name)(scalar, array).out, expected, strict=True)


def test_a_refused_cast_allocates_no_copy_of_its_input(backend):
    a = np.zeros(4_000_000, np.float16)
    a[-1] = 300
    with measure_memory() as get_peak:
        with pytest.raises(InputError, match="row 3999999"):
            ops.cast(a, dtype="int8", backend=backend)
        assert get_peak() < a.nbytes


def test_reduce_keeps_an_integer_maximum_exact(backend):
    assert ops.reduce(np.uint64([2**64 - 2, 2**64 - 1]), backend=backend).out.item() == 2**64 - 1


@pytest.mark.parametrize(
    "shapes",
    [
        [(300_000, 3), (3,)],
        [(1, 4), (5000, 4)],
        [(9000, 32, 4), (9000, 1, 4)],
        [(70, 1, 3), (1, 90, 3)],
        [(5000, 1), (3,)],
    ],
    ids=str,
)
def test_subtract_broadcasts_a_short_row(rng, shapes):
    x1, x2 = rng.random(shapes[0], np.float32), rng.integers(9, size=shapes[1], dtype=np.int16)
    np.testing.assert_array_equal(ops.subtract(x1, x2).out, x1 - x2, strict=True)


@pytest.mark.parametrize("dtype", ["?", "i2", "f4", ">f4", "f8"])
@pytest.mark.parametrize(
    "view", [np.s_[..., :3], np.s_[::-1, ::2, 1:], np.s_[..., ::2], np.s_[..., 2:3]], ids=str
)
def test_concat_reads_strided_views(rng, dtype, view):
    a = (rng.random((50, 6, 5)) * 3).round().astype(dtype)[view]
    np.testing.assert_array_equal(ops.concat(a, a, axis=-1).out, np.concatenate([a, a], -1))


A = np.ones((3, 2))
# float64 rounds the second element.
INEXACT = np.array([2**60, 2**53 + 1])


@pytest.mark.parametrize(
    ("name", "arguments", "field", "row"),
    [
        ("gather", {"a": A, "indices": [0, 3, 4]}, "indices", 1),
        ("gather", {"a": A, "indices": [[0, -1], [0, -2]]}, "indices", 1),
        ("gather", {"a": A[:0], "indices": [0]}, "indices", 0),
        ("gather", {"a": A, "indices": [0.0]}, "indices", None),
        ("concat", {"x1": A, "x2": A, "x3": A.T}, "x3", None),
        ("concat", {"x1": A, "x2": A[0]}, "x2", None),
        ("concat", {"x1": A, "x2": A, "axis": 2}, "axis", None),
        ("slice", {"a": A, "step": 0}, "step", None),
        ("slice", {"a": A, "axis": -3}, "axis", None),
        ("reshape", {"a": A, "shape": (4, -1)}, "shape", None),
        ("reshape", {"a": A, "shape": (-1, -1)}, "shape", None),
        ("cast", {"a": A, "dtype": "object"}, "dtype", None),
        ("cast", {"a": [1.0, np.nan, 1e10], "dtype": "int32"}, "a", 1),
        ("cast", {"a": [1.0, 2.0**63], "dtype": "int64"}, "a", 1),
        ("cast", {"a": [255, 0, 256], "dtype": "uint8"}, "a", 2),
        ("add", {"x1": A, "x2": A.T}, "x2", None),
        ("add", {"x1": np.uint8([1]), "x2": 256}, "x2", None),
        ("add", {"x1": INEXACT, "x2": 0.5}, "x1", 1),
        ("multiply", {"x1": A, "x2": INEXACT}, "x2", 1),
        ("subtract", {"x1": INEXACT, "x2": np.uint64([1, 1])}, "x1", 1),
        ("subtract", {"x1": [True], "x2": [True]}, "x2", None),
        ("divide", {"x1": INEXACT, "x2": 1}, "x1", 1),
        ("concat", {"x1": A[0], "x2": INEXACT}, "x2", 1),
        ("reduce", {"a": INEXACT, "op": "mean"}, "a", 1),
        ("linear", {"x": A, "weight": A}, "x", None),
        ("linear", {"x": A, "weight": A.T, "bias": [1, 2]}, "bias", None),
        ("reduce", {"a": A, "axis": 2}, "axis", None),
        ("reduce", {"a": A, "op": "min", "axis": 0}, "op", None),
        ("reduce", {"a": A[:0], "op": "max", "axis": 0}, "a", None),
    ],
)
def test_invalid_arguments_are_refused(name, arguments, field, row):
    assert_refused(name, arguments, field, row)
