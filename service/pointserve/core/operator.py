"""One declaration per operator, from which checks, routes, schemas, methods and docs derive."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from typing import Any, get_args

import numpy as np

from pointserve.core.attributes import AttributeSpec
from pointserve.core.backward import Backward
from pointserve.core.comparison import Comparison
from pointserve.core.errors import InputError, check_known
from pointserve.core.prepared import get_array
from pointserve.core.results import Reply, Result
from pointserve.core.run import Run
from pointserve.core.tensors import Dtypes, Role, TensorBinder, TensorSpec

# What a declaration returns after its checks: the computation, not yet started.
type Plan[R: Result] = Callable[[], R]

# By output name. A string names a data-dependent size, and None marks an absent output.
OutputShapes = Mapping[str, Sequence[int | str] | None]


@dataclass
class Request:
    """A call as the caller made it, unchecked."""

    operator: Operator
    inputs: Mapping[str, object]
    attrs: Mapping[str, object]
    backend: str = "auto"
    outputs: Sequence[str] | None = None
    soc: str | None = None


@dataclass
class Call:
    """A checked request, as a backend receives it.

    `inputs` are contiguous and in their compute dtypes. Absent optional inputs are omitted, while
    `attrs` has every attribute.
    """

    request: Request
    inputs: dict[str, Any]
    attrs: dict[str, Any]
    dtypes: Dtypes
    plan: Plan[Result]

    @property
    def operator(self) -> Operator:
        return self.request.operator


@dataclass(frozen=True)
class Example:
    """A small call with its expected outputs, for the docs, the tests and warm-up."""

    operator: Operator
    arguments: dict[str, Any]
    outputs: dict[str, Any]

    def build_request(self, backend: str = "auto", float_type: type = np.float32) -> Request:
        """Return the example as a request, with floats of `float_type` and indices as wide."""
        index_type = np.int64 if float_type is np.float64 else np.int32
        inputs: dict[str, object] = {}
        for spec in self.operator.inputs:
            if spec.name in self.arguments:
                array = np.asarray(self.arguments[spec.name])
                is_float = (
                    array.dtype == float if spec.role is Role.ANY else spec.role != Role.INDEX
                )
                inputs[spec.name] = array.astype(float_type if is_float else index_type)
        attrs = {name: value for name, value in self.arguments.items() if name not in inputs}
        return Request(self.operator, inputs, attrs, backend)


def declare_operator(
    *, reduction: str | None = None, comparison: Comparison | None = None
) -> Callable[[Callable[..., Plan[Result]]], Operator]:
    """Decorate a declaration: a function that checks its arguments and returns a `Plan`.

    Its parameters are the run, the input tensors and, keyword-only, the attributes. These are
    already checked against their annotations. The body handles metadata only: it reads shapes and
    dtypes, takes views, states constraints, and calls primitives and `Run.read_sizes`.

    `reduction` is what the operator applies to its features ("sum", "mean", "max" or "min"), or
    the name of the attribute that selects it.
    """
    return partial(Operator, reduction=reduction, comparison=comparison or Comparison())


class Operator:
    """A declaration with its parsed signature, backward passes and comparison rule."""

    def __init__(
        self,
        declaration: Callable[..., Plan[Result]],
        reduction: str | None,
        comparison: Comparison,
    ) -> None:
        self.declaration = declaration
        self.comparison = comparison
        self.backwards: list[Backward] = []
        self._reduction = reduction
        self._shape_function: Callable[..., OutputShapes] | None = None
        self.name = declaration.__name__
        self.doc = inspect.getdoc(declaration) or ""
        self.summary = self.doc.partition("\n")[0]
        self.family = declaration.__module__.rpartition(".")[0]
        # Glue falls back to the CPU on a backend that does not implement it.
        self.glue = self.family.endswith(".glue")
        signature = inspect.signature(declaration)
        _, *parameters = signature.parameters.values()
        self.signature = signature.replace(parameters=parameters)
        self.result: type[Result] = get_args(signature.return_annotation)[0]
        self.inputs = [
            TensorSpec.from_annotation(p.name, p.annotation)
            for p in parameters
            if p.kind is not p.KEYWORD_ONLY
        ]
        self.attributes = [
            AttributeSpec(p.name, p.annotation, p.default)
            for p in parameters
            if p.kind is p.KEYWORD_ONLY
        ]
        self.outputs = [
            TensorSpec.from_annotation(name, annotation)
            for name, annotation in inspect.get_annotations(self.result).items()
        ]
        self.input_names = [spec.name for spec in self.inputs]
        self.attribute_names = [spec.name for spec in self.attributes]
        self.output_names = [spec.name for spec in self.outputs]
        self._has_prepared_output = any(spec.prepared for spec in self.outputs)
        self._binder = TensorBinder(self.inputs)
        self._known_inputs = frozenset(self.input_names)
        self._required_inputs = frozenset(spec.name for spec in self.inputs if not spec.optional)
        self._attributes_by_name = {spec.name: spec for spec in self.attributes}
        self._attribute_defaults = {spec.name: spec.default for spec in self.attributes}
        self._required_attributes = [spec.name for spec in self.attributes if spec.required]

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    @property
    def signature_text(self) -> str:
        """The signature in one line, with `?` after each optional tensor."""
        inputs, outputs = (
            [spec.name + "?" * spec.optional for spec in specs]
            for specs in (self.inputs, self.outputs)
        )
        attrs = [a.name if a.required else f"{a.name}={a.default!r}" for a in self.attributes]
        parameters = [*inputs, "*", *attrs] if attrs else inputs
        return f"{self.name}({', '.join(parameters)}) -> {', '.join(outputs)}"

    @cached_property
    def examples(self) -> list[Example]:
        """The operator's entries in its family's `examples` module."""
        family_examples = import_module(f"{self.family}.examples").EXAMPLES
        return [example for example in family_examples if example.operator is self]

    def get_reduction(self, attrs: Mapping[str, Any]) -> str | None:
        return self._reduction and attrs.get(self._reduction, self._reduction)

    def register_backward[F: Callable[..., Any]](self, **fields: Any) -> Callable[[F], F]:
        """Decorate a backward function. `fields` are those of `Backward`."""

        def add_backward(function: F) -> F:
            self.backwards.append(Backward(function, **fields))
            return function

        return add_backward

    def find_backward(self, attrs: Mapping[str, Any]) -> Backward | None:
        """Return the backward pass for a call with these bound attributes, if it has one."""
        for backward in self.backwards:
            if backward.when.items() <= attrs.items():
                return backward
        return None

    def register_shapes[F: Callable[..., OutputShapes]](self, function: F) -> F:
        """Decorate a function that returns the output shapes that the patterns do not determine.

        It receives every input (None if absent) and attribute by name, and reads only shapes,
        whose sizes may be symbolic.
        """
        self._shape_function = function
        return function

    def infer_output_shapes(
        self, inputs: Mapping[str, Any], attrs: Mapping[str, Any]
    ) -> OutputShapes:
        """Return every output's shape, from the `shape` of each input and the bound attributes."""
        sizes = dict(attrs)
        for spec in self.inputs:
            if spec.name in inputs and spec.shape.dims:
                sizes.update(zip(spec.shape.dims, inputs[spec.name].shape, strict=False))
        shapes: dict[str, Sequence[int | str] | None] = {
            spec.name: [int(d) if d.isdigit() else sizes.get(d, d) for d in spec.shape.dims]
            for spec in self.outputs
            if spec.shape.dims is not None
        }
        if self._shape_function:
            arguments = {name: inputs.get(name) for name in self.input_names}
            shapes.update(self._shape_function(**arguments, **attrs))
        return shapes

    def check_input_names(self, names: Collection[str]) -> None:
        if self._required_inputs <= frozenset(names) <= self._known_inputs:
            return
        for name in names:
            check_known(f"input of {self.name}", name, self.input_names)
        for spec in self.inputs:
            if not spec.optional and spec.name not in names:
                raise self._build_missing_error("input", spec.name)

    def bind_attributes(self, values: Mapping[str, object]) -> dict[str, Any]:
        """Check the attributes, and add the defaults."""
        bound, specs = self._attribute_defaults.copy(), self._attributes_by_name
        for name, value in values.items():
            if name not in specs:
                check_known(f"attribute of {self.name}", name, specs)
            bound[name] = specs[name].bind(value)
        for name in self._required_attributes:
            if name not in values:
                raise self._build_missing_error("attribute", name, ", given by name")
        return bound

    def bind_request(self, run: Run, request: Request) -> Call:
        """Check a request, and convert its inputs for the run's device."""
        self.check_input_names(request.inputs)
        for name in request.outputs or ():
            if name not in self.output_names:
                check_known(f"output of {self.name}", name, self.output_names, "outputs")
        attrs = self.bind_attributes(request.attrs)
        run.requested_outputs = request.outputs
        inputs, dtypes = self._binder.bind(run, request.inputs, self.get_reduction(attrs))
        return Call(request, inputs, attrs, dtypes, self.declaration(run, **inputs, **attrs))

    def build_result(self, reply: Reply, outputs: Mapping[str, Any] | None = None) -> Result:
        """Return the typed result of a reply, with `outputs` if given. A missing output is None."""
        if outputs is None:
            outputs = reply.outputs
            if self._has_prepared_output:
                outputs = {name: get_array(value) for name, value in outputs.items()}
        result = self.result(*map(outputs.get, self.output_names))
        result.backend, result.tiling, result.timing = reply.backend, reply.tiling, reply.timing
        return result

    def _build_missing_error(self, kind: str, name: str, hint: str = "") -> InputError:
        return InputError(f"{self.name} needs the {kind} {name}{hint}", field=name, code="missing")
