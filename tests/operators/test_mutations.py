"""A mutated example gives a result or a PointserveError.

Under NUMBA_BOUNDSCHECK=1, an index that reaches a kernel unchecked fails here as an IndexError.
"""

import numpy as np
import pytest

from pointserve import DeadlineError, InputError, LimitError
from pointserve.core.memory import MIB
from pointserve.operators import OPERATORS
from tests.operators.conftest import SEEDS
from tests.operators.draw import INT32_MAX, NOT_FINITE, InputGenerator, cast
from tests.operators.harness import BACKENDS, annotate_failure, run_with_settings

DTYPES = [bool, "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
INTEGERS = [0, 1, 2, 3, 5, -1, -2, 16, 17, 255, 2**16, 2**30, INT32_MAX - 1, INT32_MAX, -(2**31)]
FLOATS = [*NOT_FINITE, 0.0, -0.0, 0.5, -1.0, 1e-45, 1e-20, 1e-310, 2.0**31, 1e19, 3e38, -1e308]
INVALID_VALUES = [
    None,
    True,
    "max",
    "sum",
    "avg",
    "",
    [],
    [1],
    [[1]],
    {},
    2**31,
    2**63,
    -(2**64),
    10**400,
]


def mutate_values(draw, array):
    array = array.copy()
    values = cast(draw.rng.choice(FLOATS if array.dtype.kind == "f" else INTEGERS, 2), array.dtype)
    return draw.overwrite_entries(array.reshape(-1), values, draw.choose(0.2, 1)).reshape(
        array.shape
    )


def mutate_dtype(draw, array):
    with np.errstate(invalid="ignore"):
        return cast(array, draw.choose(*DTYPES))


def mutate_rank(draw, array):
    if not array.size:
        return array[None]
    return draw.choose(array[None], array[..., None], array.ravel(), array.T, np.array(array.max()))


def resize_axis(array, axis, size):
    if not array.shape[axis]:
        return array
    return array.take(np.arange(size) % array.shape[axis], axis)


def mutate_length(draw, array):
    if not array.ndim:
        return array
    axis = draw.draw_integer(0, array.ndim - 1)
    return resize_axis(array, axis, draw.choose(0, 1, array.shape[axis] + 1, 17))


def mutate_attribute(draw, value):
    if isinstance(value, tuple | list) and draw.draw_boolean(0.8):
        return [mutate_attribute(draw, item) if draw.draw_boolean(0.4) else item for item in value]
    same_kind = FLOATS if isinstance(value, float) else INTEGERS
    return draw.choose(*draw.choose(same_kind, same_kind, INTEGERS[:6], FLOATS + INVALID_VALUES))


def resize_together(draw, inputs):
    """Change one size wherever it occurs, which often passes the checks on shapes."""
    old = draw.choose(1, *[size for array in inputs.values() for size in array.shape])
    new = draw.choose(0, 0, 1, 2, 17, 33)
    for key, array in inputs.items():
        for axis in np.flatnonzero(np.equal(array.shape, old))[:2]:
            inputs[key] = resize_axis(inputs[key], axis, new)


def mutate_example(draw, operator):
    request = draw.choose(*operator.examples).build_request(float_type=draw.draw_float_type())
    inputs, attrs = dict(request.inputs), dict(request.attrs)
    for _ in range(draw.choose(1, 1, 2, 3)):
        if operator.attributes and draw.draw_boolean(0.35):
            key = draw.choose(*operator.attribute_names)
            attrs[key] = mutate_attribute(draw, attrs.get(key))
        elif draw.draw_boolean(0.25):
            resize_together(draw, inputs)
        else:
            key = draw.choose(*inputs, *inputs, *operator.input_names)
            change = draw.choose(*[mutate_values] * 4, mutate_dtype, mutate_rank, mutate_length)
            inputs[key] = change(draw, inputs.get(key, draw.choose(*inputs.values())))
    return inputs | attrs


def get_outcome(name, arguments, backend):
    """Return the error, or the outputs without their float values, or None at a limit."""
    try:
        outputs = run_with_settings(name, arguments, backend, memory_limit=8 * MIB, timeout=0.1)
    except InputError as error:
        return str(error)
    except (LimitError, DeadlineError):
        return None
    return {
        key: (value.dtype, value.shape, value.dtype.kind == "f" or value.tobytes())
        for key, value in outputs.items()
    }


@pytest.mark.parametrize("name", OPERATORS)
def test_a_mutated_example_has_the_same_outcome_on_both_backends(name):
    success_count = 0
    for seed in range(10 * SEEDS):
        arguments = mutate_example(InputGenerator(seed, name), OPERATORS[name])
        with annotate_failure(f"seed {seed}: {name}(**{arguments})"):
            reference, actual = (get_outcome(name, arguments, backend) for backend in BACKENDS)
            assert actual == reference or None in (actual, reference)
        success_count += isinstance(actual, dict)
    assert success_count >= SEEDS // 2, "too few mutations got past the checks to test the kernels"
