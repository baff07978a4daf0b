"""Checking a backend's results against the NumPy reference."""

from collections.abc import Mapping

import numpy as np

from pointserve.backends.external import convert_external_errors
from pointserve.core.arrays import Array
from pointserve.core.backend import Backend
from pointserve.core.errors import PointserveError
from pointserve.core.memory import MIB, MemoryBudget
from pointserve.core.operator import Operator, Request
from pointserve.core.prepared import get_array
from pointserve.core.run import Run
from pointserve.core.thread_pool import ThreadPool

# Allows float32 sums in any order, but not reduced precision, whose error is about 1e-3.
_RELATIVE_TOLERANCE = 1e-4


class ExampleVerifier:
    """Runs an operator's examples on a backend at first use, and caches the result.

    The examples name the backend, so its `declines` may call the verifier for calls under `auto`.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._results: dict[str, str | None] = {}

    def verify_operator(self, operator: Operator) -> str | None:
        """Return the first failure on an example that the backend accepts, or None."""
        if operator.name not in self._results:
            self._results[operator.name] = self._find_failure(operator)
        return self._results[operator.name]

    def get_failures(self) -> dict[str, str]:
        """Return the failures found so far, by operator name."""
        return {name: failure for name, failure in self._results.copy().items() if failure}

    def _find_failure(self, operator: Operator) -> str | None:
        for number, example in enumerate(operator.examples, 1):
            for float_type in np.float32, np.float64:
                request = example.build_request(self._backend.name, float_type)
                if failure := self._verify_request(request):
                    return f"it failed example {number} in {float_type.__name__}: {failure}"
        return None

    def _verify_request(self, request: Request) -> str | None:
        backend, run = self._backend, create_test_run()
        run.select_device(backend.device, backend.kernels)
        try:
            with convert_external_errors("the call"):
                call = request.operator.bind_request(run, request)
                if backend.declines(call, run):
                    return None
                outputs = backend.run(call, run)
            actual = {name: run.to_host(get_array(value)) for name, value in outputs.items()}
        except PointserveError as error:
            return str(error)
        return find_mismatch(actual, compute_reference(request))


def create_test_run() -> Run:
    """Return a run on the NumPy kernels that shares no budget or deadline with a request."""
    return Run(ThreadPool(1), MemoryBudget(256 * MIB))


def compute_reference(request: Request) -> Mapping[str, Array]:
    """Return the outputs of the NumPy specification for a small request."""
    return request.operator.bind_request(create_test_run(), request).plan().outputs


def find_mismatch(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> str | None:
    """Describe the first difference from `expected`, or return None. Integers must be equal."""
    for name, value in expected.items():
        if name not in actual:
            return f"{name} is missing"
        reference, result = get_array(value), get_array(actual[name])
        if result.shape != reference.shape:
            return f"{name} has shape {list(result.shape)}; expected {list(reference.shape)}"
        if not (matches := _compare_elements(result, reference)).all():
            index = tuple(map(int, np.unravel_index(np.argmin(matches), matches.shape)))
            spec = "g" if reference.dtype.kind == "f" else ""
            values = f"{result[index]:{spec}}; expected {reference[index]:{spec}}"
            return f"{name}{list(index)} is {values}"
    return None


def _compare_elements(actual: Array, expected: Array) -> Array:
    if expected.dtype.kind != "f":
        return np.asarray(actual == expected)
    # A fixed absolute tolerance would accept zeros for small gradients, and reject large sums
    # that cancel.
    magnitudes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    scale = float(magnitudes.mean(dtype=np.float64)) if magnitudes.size else 1.0
    tolerances = _RELATIVE_TOLERANCE, _RELATIVE_TOLERANCE * scale
    return np.asarray(np.isclose(actual, expected, *tolerances, equal_nan=True))
