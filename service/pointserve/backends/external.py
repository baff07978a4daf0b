"""Error conversion and output validation for external code: a plug-in or a device library."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.errors import InputError, PointserveError, WorkerError
from pointserve.core.operator import Call
from pointserve.core.shapes import Sizes
from pointserve.core.tensors import Role, TensorSpec, get_compute_dtype

log = logging.getLogger("pointserve")


@contextmanager
def convert_external_errors(description: str) -> Iterator[None]:
    """Convert any exception but a PointserveError into a WorkerError that names `description`."""
    try:
        yield
    except PointserveError:
        raise
    except (Exception, SystemExit) as error:
        log.debug("%s failed", description, exc_info=True)
        raise WorkerError(f"{description} raised {type(error).__name__}: {error}"[:500]) from error


def validate_outputs(call: Call, outputs: Mapping[str, object]) -> dict[str, Array]:
    """Return the requested outputs. Raise WorkerError if a dtype or shape is not as declared."""
    sizes: Sizes = {}
    for spec in call.operator.inputs:
        if spec.name in call.inputs:
            spec.shape.check(spec.name, np.asarray(call.inputs[spec.name]).shape, sizes)
    requested_outputs, validated = call.request.outputs, {}
    for spec in call.operator.outputs:
        if requested_outputs is not None and spec.name not in requested_outputs:
            continue
        if outputs.get(spec.name) is not None:
            validated[spec.name] = _validate_array(
                call, spec, np.asarray(outputs[spec.name]), sizes
            )
        elif not spec.optional:
            raise WorkerError(f"the output {spec.name} is missing")
    return validated


def _validate_array(call: Call, spec: TensorSpec, array: Array, sizes: Sizes) -> Array:
    try:
        spec.shape.check(spec.name, array.shape, sizes)
    except InputError as error:
        raise WorkerError(f"the output {error}") from None
    expected: np.dtype[Any]
    if spec.role is Role.INDEX or spec.role in call.dtypes:
        expected = get_compute_dtype(spec.role, call.dtypes)
    else:
        expected = array.dtype if array.dtype.kind in "biuf" else np.dtype(np.float32)
    if array.dtype != expected:
        raise WorkerError(f"the output {spec.name} has dtype {array.dtype}; expected {expected}")
    return array if array.flags.writeable else array.copy()
