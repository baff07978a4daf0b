"""Apply an operator's declared comparison rule. Outputs that it omits are compared row by row."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.errors import InputError
from pointserve.core.tensors import Role
from pointserve.testing.case import Case, Finding
from pointserve.testing.rows import compare_rows

type Rule = Callable[[Case], Iterator[Finding]]


def resolve_rule(name: str) -> Rule:
    """Import the function in `rules` that `name` gives as "module.function"."""
    module_name, _, function_name = name.rpartition(".")
    return getattr(import_module(f"pointserve.testing.rules.{module_name}"), function_name)


def compare_outputs(case: Case) -> list[Finding]:
    """Return one finding for each output in `case.actual`, in the operator's output order."""
    operator = case.request.operator
    if unexpected := case.actual.keys() - case.expected.keys():
        raise InputError(
            f"this call returns no {min(unexpected)}; see `pointserve ops {operator.name}`"
        )
    rule_name, key_output, aligned_outputs, _ = operator.comparison
    with np.errstate(all="ignore"):
        valid_outputs, findings = _validate_outputs(case)
        case = replace(case, actual=valid_outputs)
        if rule_name and valid_outputs:
            findings |= {finding.output: finding for finding in resolve_rule(rule_name)(case)}
        for name, array in valid_outputs.items():
            if name not in findings:
                format_finding = _check_format(case, name, array, case.expected[name].shape)
                findings[name] = format_finding or compare_rows(case, name)
            is_unaligned = name in aligned_outputs and key_output not in valid_outputs
            if is_unaligned and findings[name].real_count:
                findings[name].hint = f"the rows were not aligned, which requires {key_output}"
    return [findings[name] for name in case.expected if name in findings]


def _validate_outputs(case: Case) -> tuple[dict[str, Array], dict[str, Finding]]:
    """Return the outputs with a comparable shape and dtype, and findings for the others."""
    valid_outputs: dict[str, Array] = {}
    findings = {}
    key_output = case.request.operator.comparison.key_output
    for name in sorted(case.actual, key=lambda name: name != key_output):
        shape = _get_expected_shape(case, name, valid_outputs)
        array = _reshape_if_compatible(case.actual[name], shape)
        if format_finding := _check_format(case, name, array, shape):
            findings[name] = format_finding
        elif case.get_output_role(name) is Role.INDEX:
            valid_outputs[name] = _convert_indices(array, case.expected[name])
        else:
            valid_outputs[name] = array
    return valid_outputs, findings


def _convert_indices(actual: Array, expected: Array) -> Array:
    """Return `actual` as int64. If `expected` fits int32, clip it to that, as the rules assume."""
    if expected.size and max(-int(expected.min()), int(expected.max())) >= INT32_MAX:
        return actual.astype(np.int64, copy=False)
    if actual.dtype not in (np.int32, np.int64):
        actual = actual.astype(np.float64)
    return np.clip(actual, -INT32_MAX, INT32_MAX).astype(np.int64, copy=False)


def _get_expected_shape(
    case: Case, name: str, valid_outputs: Mapping[str, Array]
) -> tuple[int, ...]:
    """Return the shape that the output must have. -1 matches any size."""
    _, key_output, aligned_outputs, key_axis = case.request.operator.comparison
    shape = list(case.expected[name].shape)
    if name == key_output:
        shape[key_axis] = -1
    elif key_output and name in aligned_outputs and key_output in valid_outputs:
        shape[0] += len(valid_outputs[key_output]) - len(case.expected[key_output])
    return tuple(shape)


def _reshape_if_compatible(array: Array, shape: tuple[int, ...]) -> Array:
    """Accept a flattened array, batch axes on a vector, and axes of size 1."""
    squeezed = [[size for size in sizes if size != 1] for sizes in (array.shape, shape)]
    if array.ndim == 1 or len(shape) == 1 or squeezed[0] == squeezed[1]:
        with suppress(ValueError):
            return array.reshape(shape)
    return array


def _check_format(case: Case, name: str, array: Array, shape: tuple[int, ...]) -> Finding | None:
    is_index = case.get_output_role(name) is Role.INDEX
    if array.ndim != len(shape) or any(
        size not in (actual_size, -1) for actual_size, size in zip(array.shape, shape, strict=True)
    ):
        expected = ", ".join("any" if size < 0 else str(size) for size in shape)
        error = f"has shape {list(array.shape)}; expected [{expected}]"
    elif is_index and array.dtype.kind == "f" and (array != np.rint(array)).any():
        error = f"has non-integer {array.dtype} values; expected integers"
    else:
        return None
    return Finding(name, 0, "rows", real_count=1, format_error=error)
