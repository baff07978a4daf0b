"""Recording a chain of operators from ordinary calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pointserve.core.arrays import Array, as_array, copy_into
from pointserve.core.errors import (
    InputError,
    PointserveError,
    add_step_name,
    check_known,
    quote_value,
)
from pointserve.core.operator import Request
from pointserve.core.pipeline import PipelineReply, PipelineRequest, Step, check_name
from pointserve.core.results import Result
from pointserve.core.tensor_type import TensorType, bind_declared_inputs
from pointserve.core.tensors import TensorSpec
from pointserve.interface.methods import Methods
from pointserve.interface.reference import Reference

# Elements that are compared to find the constants that may equal a new one.
_SAMPLE_SIZE = 64


class Pipeline(Methods):
    """Records operator calls, to run them all at once, in process or as one request.

        p = Pipeline()
        points = p.input("points", dtype="float32", shape=(-1, 4))
        coors = p.dynamic_voxelize(points, voxel_size=size, coors_range=extent).coors
        p.output(means=p.dynamic_scatter(points, coors, reduce_type="mean").voxel_feats)
        p.run(points=scan).outputs["means"]          # or client.run(p, points=scan)

    An array that is passed to a call is copied then, and equal arrays are sent once. `backend` and
    `soc` apply to each call that does not set its own.
    """

    def __init__(self, *, backend: str = "auto", soc: str | None = None) -> None:
        self._backend, self._soc = backend, soc
        self.input_types: dict[str, TensorType] = {}
        self._constants: dict[str, Array] = {}
        self._constant_names_by_fingerprint: dict[object, list[str]] = {}
        self._steps: list[Step] = []
        self.output_references: dict[str, str] = {}

    def input(self, name: str, *, dtype: DTypeLike, shape: Sequence[int]) -> Any:
        """Declare a tensor that each run supplies. A size of -1 in `shape` matches any size."""
        check_name("input", name, "name")
        if not name.isidentifier() or name in self.input_types:
            detail = f"the input name {quote_value(name)} is already declared, or not an identifier"
            raise InputError(detail, field="name")
        self.input_types[name] = TensorType.parse(name, dtype, shape)
        return Reference(self, name)

    def output(self, /, **tensors: ArrayLike) -> None:
        """Request tensors, under the names that they have in the reply."""
        self.output_references.update(
            {name: self._resolve(name, value) for name, value in tensors.items()}
        )

    def run(self, /, **inputs: ArrayLike) -> PipelineReply:
        """Run in this process, with a value for each declared input."""
        from pointserve import ops

        return self.rename_outputs(ops.submit_pipeline(self.build_request(**inputs)))

    def submit(self, request: Request) -> Any:
        """Add a step, and return its result with references in place of arrays."""
        operator = request.operator
        name = f"{operator.name}_{len(self._steps)}"
        outputs = operator.output_names if request.outputs is None else request.outputs
        try:
            operator.check_input_names(request.inputs)
            for key in request.outputs or ():
                check_known(f"output of {operator.name}", key, operator.output_names, "outputs")
            bound = operator.bind_attributes(request.attrs)
            inputs = {key: self._resolve(key, value) for key, value in request.inputs.items()}
        except PointserveError as error:
            add_step_name(error, name)
            raise
        attrs = {key: bound[key] for key in request.attrs}
        backend = None if request.backend == "auto" else request.backend
        self._steps.append(Step(name, operator, inputs, attrs, backend, request.soc))
        references = {key: Reference(self, f"{name}.{key}") for key in outputs}
        return operator.result(*map(references.get, operator.output_names))

    def build_request(self, /, **inputs: ArrayLike) -> PipelineRequest:
        self._check_has_outputs()
        tensors = self._constants | bind_declared_inputs(self.input_types, inputs)
        outputs = list(dict.fromkeys(self.output_references.values()))
        return PipelineRequest(
            tensors, list(self._steps), outputs, self._backend, self._soc, has_checked_steps=True
        )

    def rename_outputs(self, reply: PipelineReply) -> PipelineReply:
        """Return the reply to `build_request` with the output names that `output` was given."""
        outputs, seen = {}, set()
        for name, reference in self.output_references.items():
            if reference in reply.outputs:
                array = reply.outputs[reference]
                outputs[name] = array.copy() if reference in seen else array
                seen.add(reference)
        return PipelineReply(outputs, reply.steps, reply.timing)

    def get_output_types(self) -> dict[str, TensorType | TensorSpec]:
        """Return each output's declaration: that of its operator, or of an input or constant."""
        self._check_has_outputs()
        types: dict[str, TensorType | TensorSpec] = dict(self.input_types)
        for name, array in self._constants.items():
            types[name] = TensorType(array.dtype, array.shape)
        for step in self._steps:
            types |= {f"{step.name}.{spec.name}": spec for spec in step.operator.outputs}
        return {name: types[reference] for name, reference in self.output_references.items()}

    def _check_has_outputs(self) -> None:
        if not self.output_references:
            detail = "the pipeline has no outputs; name them with output()"
            raise InputError(detail, field="outputs", code="missing")

    def _resolve(self, name: str, value: object) -> str:
        """Return the name by which steps refer to `value`. An array becomes a constant."""
        if isinstance(value, Reference):
            if value.pipeline is not self:
                raise InputError(f"{name} is {value.name} of another pipeline", field=name)
            return value.name
        if isinstance(value, Result):
            choices = " or ".join(f".{output}" for output in value.outputs)
            raise InputError(f"{name} is a whole result; expected its {choices}", field=name)
        return self._add_constant(as_array(name, value))

    def _add_constant(self, array: Array) -> str:
        sample = array.flat[:: array.size // _SAMPLE_SIZE + 1]
        fingerprint = array.dtype, array.shape, sample.tobytes()
        candidates = self._constant_names_by_fingerprint.setdefault(fingerprint, [])
        # Bits are compared, since NaN differs from itself and -0.0 equals 0.0.
        bits = f"u{array.itemsize}"
        for name in candidates:
            if np.array_equal(self._constants[name].view(bits), array.view(bits)):
                return name
        # No declared input can have this name, which is not an identifier.
        name = f"constant-{len(self._constants)}"
        self._constants[name] = _copy_constant(array)
        candidates.append(name)
        return name


def _copy_constant(array: Array) -> Array:
    """Copy into a pooled buffer, since a program may record a pipeline for each scan."""
    from pointserve import ops

    pool = ops.engine.buffer_pool
    buffer = pool.allocate(array.nbytes) if pool else None
    return copy_into(np.ndarray(array.shape, array.dtype, buffer), array)
