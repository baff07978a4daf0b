"""A chain of operators as one request, and its reply."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from pointserve.core.errors import (
    InputError,
    LimitError,
    annotate_step_errors,
    check_known,
    quote_value,
)
from pointserve.core.operator import Operator
from pointserve.core.results import BackendChoice, Tiling, Timing

MAX_STEPS = 1024
MAX_TENSORS = 4096
NAME_PATTERN = r"[A-Za-z0-9_-]{1,64}"


@dataclass
class Step:
    """Each of `inputs` refers to an input of the pipeline, or to an earlier `step.output`."""

    name: str
    operator: Operator
    inputs: Mapping[str, str]
    attrs: Mapping[str, object]
    backend: str | None = None
    soc: str | None = None


@dataclass
class PipelineRequest:
    inputs: Mapping[str, object]
    steps: Sequence[Step]
    outputs: Sequence[str]
    backend: str = "auto"
    soc: str | None = None
    # Whether a builder has checked each step as it was added.
    has_checked_steps: bool = False

    def check(self) -> None:
        """Check all names, references and attributes."""
        check_step_count(len(self.steps))
        if self.has_checked_steps:
            return
        for name in self.inputs:
            check_name("input", name, "inputs")
        references = set(self.inputs)
        step_names = set()
        for step in self.steps:
            check_name("step", step.name, "steps")
            with annotate_step_errors(step.name):
                if step.name in step_names:
                    raise InputError("an earlier step has the same name", field="name")
                step_names.add(step.name)
                step.operator.check_input_names(step.inputs)
                step.operator.bind_attributes(step.attrs)
                for name, reference in step.inputs.items():
                    check_known("input or earlier output", reference, references, name)
            references.update(f"{step.name}.{output}" for output in step.operator.output_names)
        for reference in self.outputs:
            check_known("output", reference, references, "outputs")


@dataclass(frozen=True)
class ModelRequest:
    """A call of a served model. `outputs` is None if all are requested."""

    inputs: Mapping[str, object]
    outputs: Sequence[str] | None = None


class StepReport(Struct):
    name: str
    backend: BackendChoice
    tiling: Tiling
    timing: Timing


class PipelineReply(Struct):
    outputs: dict[str, Any]
    steps: list[StepReport]
    timing: Timing


def check_step_count(step_count: int) -> None:
    if step_count > MAX_STEPS:
        raise LimitError(
            f"the pipeline has {step_count:,} steps; the limit is {MAX_STEPS:,}", field="steps"
        )


def check_name(kind: str, name: str, field: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        detail = f"the {kind} name {quote_value(name)} is not 1 to 64 letters, digits, '_' or '-'"
        raise InputError(detail, field=field)
