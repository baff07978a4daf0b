"""The worked examples of the declarations, and the rules that hold for every operator."""

import numpy as np
import pytest

from pointserve import InputError
from pointserve.core.tensors import Role
from pointserve.operators import OPERATORS
from tests.operators.draw import LAYOUTS, cast
from tests.operators.harness import (
    annotate_failure,
    assert_outputs_match,
    assert_refused,
    run_operator,
)

pytestmark = pytest.mark.parametrize("name", OPERATORS)


def list_example_calls(name, float_type=np.float32):
    requests = [
        example.build_request(float_type=float_type) for example in OPERATORS[name].examples
    ]
    assert requests
    return [(request.inputs, request.attrs) for request in requests]


@pytest.mark.parametrize("float_type", [np.float16, np.float32, np.float64])
def test_the_examples_give_their_expected_outputs(backend, name, float_type):
    roles = {spec.name: spec.role for spec in OPERATORS[name].outputs}
    dtypes = {Role.INDEX: np.int32, Role.COUNTS: np.promote_types(float_type, np.float32)}
    calls = zip(list_example_calls(name, float_type), OPERATORS[name].examples, strict=True)
    for (inputs, attrs), example in calls:
        outputs = run_operator(name, inputs | attrs, backend)
        has_floats = any(array.dtype.kind == "f" for array in inputs.values())
        expected = {
            key: cast(value, dtypes.get(roles[key], float_type if has_floats else np.float32))
            for key, value in example.outputs.items()
        }
        # The glue's types are NumPy's, which its own tests check.
        untyped = [key for key in expected if roles[key] is Role.ANY]
        expected |= {key: expected[key].astype(outputs[key].dtype) for key in untyped}
        in_order = {key: expected[key] for key in roles if key in expected}
        assert_outputs_match(
            outputs, in_order, tolerance=2e-3 if float_type is np.float16 else 1e-4
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_an_input_does_not_matter(backend, name, layout):
    for inputs, attrs in list_example_calls(name):
        converted = {key: layout(value) for key, value in inputs.items()}
        expected = run_operator(name, inputs | attrs, backend)
        assert_outputs_match(run_operator(name, converted | attrs, backend), expected, tolerance=0)


def test_lists_give_the_same_outputs_as_arrays(backend, name):
    for inputs, attrs in list_example_calls(name, np.float64):
        lists = {key: value.tolist() for key, value in inputs.items()}
        expected = run_operator(name, inputs | attrs, backend)
        assert_outputs_match(run_operator(name, lists | attrs, backend), expected, tolerance=0)


def test_an_output_is_the_same_when_only_it_is_requested(backend, name):
    for inputs, attrs in list_example_calls(name):
        for key, value in run_operator(name, inputs | attrs, backend).items():
            single = run_operator(name, inputs | attrs | {"outputs": [key]}, backend)
            assert_outputs_match(single, {key: value}, tolerance=0)


def test_two_calls_share_no_output_memory(backend, name):
    for inputs, attrs in list_example_calls(name):
        first, second = (
            run_operator(name, inputs | attrs, backend),
            run_operator(name, inputs | attrs, backend),
        )
        assert not any(np.shares_memory(first[key], second[key]) for key in first)


def test_a_non_numeric_input_is_refused(name):
    inputs, attrs = list_example_calls(name)[0]
    for field, array in inputs.items():
        for invalid in (
            array.astype(complex),
            array.astype(str),
            array.astype(object),
            [[1], [2, 3]],
        ):
            assert_refused(name, inputs | attrs | {field: invalid}, field)


def test_an_index_outside_int32_is_refused_and_not_wrapped(name):
    indices = [spec.name for spec in OPERATORS[name].inputs if spec.role is Role.INDEX]
    for inputs, attrs in list_example_calls(name):
        for field in inputs.keys() & indices:
            wraps_to_itself = inputs[field].astype(np.int64) + 2**32
            row = 0 if inputs[field].ndim else None
            assert_refused(name, inputs | attrs | {field: wraps_to_itself}, field, row)


def test_an_attribute_that_is_not_finite_is_refused(name):
    inputs, attrs = list_example_calls(name)[0]
    for field in OPERATORS[name].attribute_names:
        for value in np.nan, np.inf:
            invalid = np.full(np.shape(attrs.get(field)), value)
            assert_refused(name, inputs | attrs | {field: invalid}, field)


def test_a_missing_or_unknown_argument_is_named(name):
    operator, (inputs, attrs) = OPERATORS[name], list_example_calls(name)[0]
    required = [spec.name for spec in operator.inputs if not spec.optional]
    for field in required + [spec.name for spec in operator.attributes if spec.required]:
        with annotate_failure(f"without {field}"):
            remaining = {key: value for key, value in (inputs | attrs).items() if key != field}
            assert_refused(name, remaining, field)
    assert_refused(name, inputs | attrs | {"colour": 1}, "colour")


def test_masked_elements_are_refused(name):
    inputs, attrs = list_example_calls(name)[0]
    for field, array in inputs.items():
        for masked in np.ma.array(array, mask=True), [[np.ma.array(array, mask=True)]]:
            with pytest.raises(InputError, match=f"^{field} has masked elements"):
                run_operator(name, inputs | attrs | {field: masked}, "numpy")


def test_an_integer_that_float64_would_round_is_refused(name):
    operator, (inputs, attrs) = OPERATORS[name], list_example_calls(name)[0]
    keeps_integers = operator.get_reduction(operator.bind_attributes(attrs)) in (
        "sum",
        "max",
        "min",
    )
    for spec in operator.inputs:
        if spec.name in inputs and spec.role not in (Role.INDEX, Role.ANY):
            integers = np.full(inputs[spec.name].shape, 2**53 + 1)
            mixed_list = np.append(integers.astype(object), 0.5).tolist()
            is_exact = keeps_integers and spec.role is Role.FEATURES
            for value in [mixed_list] if is_exact else [mixed_list, integers]:
                with pytest.raises(InputError, match=f"^{spec.name}.*9007199254740993"):
                    run_operator(name, inputs | attrs | {spec.name: value}, "numpy")
