"""The base class of the adapters, which map an operator's calls onto the SDK."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np

from pointserve.backends.ascend.chips import Chip, KernelTiling
from pointserve.backends.ascend.limits import Violations, report_unsupported
from pointserve.backends.extensions import list_used_options
from pointserve.core.arrays import Array
from pointserve.core.errors import InputError
from pointserve.core.operator import Call, Operator, Request
from pointserve.core.prepared import get_array
from pointserve.core.run import Run
from pointserve.core.shapes import Shape
from pointserve.core.tensors import Role

TestCases = Iterator[dict[str, Any]]


class DeviceFunction(Protocol):
    """Runs the operator's function of `worker/sdk_calls.py` on an NPU."""

    def __call__(self, tensors: Mapping[str, Array], /, **attrs: object) -> dict[str, Array]: ...


class Adapter(ABC):
    """The limits, tiling and SDK call for one call that has passed `check_signature`."""

    # Every input that the adapter handles, with its shape pattern.
    input_shapes: ClassVar[Mapping[str, str]]
    # Every attribute that it handles, and for an enumeration the values that it handles.
    attribute_names: ClassVar[tuple[str, ...]]
    attribute_choices: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # The input whose last axis has the channels.
    channel_input: ClassVar[str]

    def __init__(self, call: Call, run: Run) -> None:
        self.inputs = {name: get_array(value) for name, value in call.inputs.items()}
        self.operator, self.attrs, self.run = call.operator, call.attrs, run

    @classmethod
    def check_signature(cls, call: Call) -> Violations:
        """Report each argument, value and shape that the adapter does not list."""
        required_names = [spec.name for spec in call.operator.attributes if spec.required]
        for name in dict.fromkeys([*call.inputs, *required_names, *list_used_options(call)]):
            if name not in cls.input_shapes and name not in cls.attribute_names:
                yield report_unsupported(f"the Ascend adapter does not support {name}")
        for name, choices in cls.attribute_choices.items():
            if (value := call.attrs[name]) not in choices:
                yield report_unsupported(f"the Ascend adapter does not support {name}={value!r}")
        for name, value in call.inputs.items():
            try:
                Shape(cls.input_shapes.get(name, "...")).check(name, get_array(value).shape, {})
            except InputError as error:
                yield report_unsupported(f"{error} for the Ascend adapter")

    def find_violations(self, *chips: Chip) -> Violations:
        """Report each limit that the call violates on any of `chips`, cheapest check first."""
        float_names = [spec.name for spec in self.operator.inputs if spec.role is not Role.INDEX]
        for name, array in self.inputs.items():
            if name in float_names and array.dtype != np.float32:
                yield report_unsupported(
                    f"{name} is computed in {array.dtype}; the device supports only float32"
                )
                break
        for name, array in self.inputs.items():
            if not array.size:
                yield report_unsupported(
                    f"{name} is empty (shape {list(array.shape)}); "
                    "the SDK requires at least one row and one channel"
                )
                break
        yield from self.check_limits()
        for chip in chips:
            yield from self.check_chip_limits(chip)

    @abstractmethod
    def check_limits(self) -> Violations:
        """Check the operator's limits that apply to every chip."""

    def check_chip_limits(self, chip: Chip) -> Violations:
        """Check the limits that depend on the tiling for `chip`."""
        yield from ()

    def compute_tiling(self, chip: Chip) -> KernelTiling | None:
        """Return None if the kernel has no model, or if its formulas are undefined for the call."""
        return None

    def get_channel_count(self) -> int:
        return self.inputs[self.channel_input].shape[-1]

    @abstractmethod
    def compute_outputs(self, device: DeviceFunction) -> Mapping[str, Array]:
        """Convert to the SDK's layouts, call it, and convert back. Requires no violated limit."""

    @staticmethod
    @abstractmethod
    def generate_test_cases(rng: "np.random.Generator") -> TestCases:
        """Yield self-test arguments that are within the device's limits and use all its cores."""


def find_adapter(operator: Operator) -> type[Adapter] | None:
    # Deferred, since every program imports this module and few need an adapter.
    from pointserve.backends.ascend.adapters import ADAPTERS

    return ADAPTERS.get(operator.name)


def run_on_cpu(request: Request, run: Run) -> Mapping[str, Array]:
    """Return the outputs of `request`, within the budget and deadline of another call's `run`."""
    saved_state = run.requested_outputs, run.donated_buffers
    run.donated_buffers = ()
    try:
        return request.operator.bind_request(run, request).plan().outputs
    finally:
        run.requested_outputs, run.donated_buffers = saved_state
