"""Checks for the limits that several kernels share. Each yields a limit if it is violated."""

from collections.abc import Iterator

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.results import DeviceLimit

Violations = Iterator[DeviceLimit]


def report_unsupported(message: str) -> DeviceLimit:
    """Return a limit for an input that the SDK or its adapter rejects or does not document."""
    return DeviceLimit("unsupported", message)


def report_wrong_result(message: str) -> DeviceLimit:
    """Return a limit for an input that the SDK accepts, but computes incorrectly."""
    return DeviceLimit("wrong_result", message)


def check_maximum(maximum: int, name: str, count: int, unit: str) -> Violations:
    if count > maximum:
        yield report_unsupported(f"{name} has {count} {unit}; the device's limit is {maximum}")


def check_int32_offset(name: str, count: int) -> Violations:
    if count > INT32_MAX:
        yield report_wrong_result(f"{name} is {count}, which overflows the device's 32-bit offsets")


def check_values(name: str, values: Array, is_invalid: Array, reason: str) -> Violations:
    """Report the first element or row of `values` at which `is_invalid` is true."""
    if count := np.count_nonzero(is_invalid):
        index = tuple(map(int, np.unravel_index(np.argmax(is_invalid), is_invalid.shape)))
        suffix = f" (and {count - 1} more)" if count > 1 else ""
        value = values[index].tolist()
        yield report_wrong_result(f"{name}{list(index)} is {value}{suffix}; {reason}")
