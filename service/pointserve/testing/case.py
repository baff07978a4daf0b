"""One call with its expected and actual outputs, and the result of comparing one output."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.errors import InputError
from pointserve.core.operator import Request
from pointserve.core.results import Result
from pointserve.core.tensors import Role
from pointserve.interface.functions import build_request
from pointserve.operators import find_operator

_DEFAULT_RTOL_BY_ITEMSIZE = {2: 1e-3, 4: 1e-5, 8: 1e-12}


@dataclass
class Finding:
    """The differences in one output, counted in `unit`.

    A difference is borderline if rounding or a tie explains it, and real otherwise. `examples`
    describes the largest differences, real ones first.
    """

    output: str
    total_count: int
    unit: str
    real_count: int = 0
    borderline_count: int = 0
    examples: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # A likely cause of the differences.
    hint: str | None = None
    # Why the output could not be compared.
    format_error: str | None = None


@dataclass(frozen=True)
class Tolerance:
    """The allowed error of a float. If `rtol` is None, it depends on the dtype."""

    rtol: float | None = None
    atol: float = 0.0

    def __post_init__(self) -> None:
        for name, value in ("rtol", self.rtol or 0), ("atol", self.atol):
            if not 0 <= value < math.inf:
                raise InputError(f"{name} is {value}; expected a finite number >= 0", field=name)


@dataclass
class Case:
    """`request` has array inputs and bound attributes. `submit` runs the reference."""

    request: Request
    submit: Callable[[Request], Result]
    expected: dict[str, Array]
    actual: dict[str, Array]
    tolerance: Tolerance = field(default_factory=Tolerance)
    max_examples: int = 5

    @property
    def inputs(self) -> Mapping[str, Any]:
        return self.request.inputs

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.request.attrs

    def run_reference(self, operator_name: str, /, **arguments: object) -> dict[str, Array]:
        """Return the outputs of any operator on the reference backend."""
        arguments["backend"] = self.request.backend
        return self.submit(build_request(find_operator(operator_name), (), arguments)).outputs

    def rerun_reference(self, **overrides: object) -> dict[str, Array]:
        """Return the expected outputs of this call with some arguments replaced."""
        arguments = {**self.inputs, **self.attrs, **overrides}
        return self.run_reference(self.request.operator.name, **arguments)

    @cached_property
    def rounding_error(self) -> float:
        """The relative error of four roundings in the coordinates' compute dtype."""
        dtypes = [self.inputs[name].dtype for name in self._get_input_names(Role.COORDS)]
        is_float32 = all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in dtypes)
        return 4 * float(np.finfo(np.float32 if is_float32 else np.float64).eps)

    @cached_property
    def magnitudes(self) -> dict[str, Array]:
        """For each output element, the sum of the absolute values of its terms.

        The rounding error of a sum is proportional to this, even if its terms cancel. A maximum,
        a minimum and a function of one tensor's elements have a single term.
        """
        operator = self.request.operator
        reduction = operator.get_reduction(self.attrs)
        names = self._get_input_names(Role.FEATURES, Role.ANY)
        is_unary = reduction is None and [spec.role for spec in operator.inputs] == [Role.ANY]
        if reduction in ("max", "min") or is_unary or not names:
            return self.expected
        absolute_inputs = {
            name: np.abs(self.inputs[name], dtype=np.result_type(self.inputs[name], np.float32))
            for name in names
        }
        return self.rerun_reference(**absolute_inputs)

    def get_output_role(self, name: str) -> Role:
        return next(spec.role for spec in self.request.operator.outputs if spec.name == name)

    def get_rtol(self, name: str) -> float | None:
        """Return the relative tolerance of an output, or None if it must be exact."""
        if self.expected[name].dtype.kind != "f" or self.get_output_role(name) is Role.COUNTS:
            return None
        if self.tolerance.rtol is not None:
            return self.tolerance.rtol
        return _DEFAULT_RTOL_BY_ITEMSIZE[self.get_narrowest_float_dtype(name).itemsize]

    def get_narrowest_float_dtype(self, name: str) -> np.dtype[Any]:
        dtypes = self.expected[name].dtype, self.actual[name].dtype
        return min((d for d in dtypes if d.kind == "f"), key=lambda dtype: dtype.itemsize)

    def _get_input_names(self, *roles: Role) -> list[str]:
        specs = self.request.operator.inputs
        return [spec.name for spec in specs if spec.role in roles and spec.name in self.inputs]
