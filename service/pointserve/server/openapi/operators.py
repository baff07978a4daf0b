"""The routes of the operators and of pipelines."""

from collections.abc import Sequence

import msgspec
import numpy as np

from pointserve.core.operator import Operator
from pointserve.core.pipeline import MAX_STEPS, NAME_PATTERN
from pointserve.core.tensors import TensorSpec
from pointserve.operators import OPERATORS
from pointserve.server.openapi.components import (
    STRING,
    Json,
    build_array_schema,
    build_map_schema,
    build_object_schema,
    build_post_operation,
    build_reference,
)
from pointserve.wire.json_format import encode_json_tensor

_OPTIONS = {
    "backend": {**STRING, "default": "auto", "description": "auto, or a name from /v1/backends."},
    "soc": {**STRING, "description": "Also report the Ascend tiling and limits for this chip."},
}


def build_call_operation(operator: Operator) -> Json:
    required_attrs = [spec.name for spec in operator.attributes if spec.required]
    request = {
        "inputs": _build_tensor_map_schema(operator.inputs, required=True),
        "attrs": build_object_schema(
            {spec.name: spec.schema() for spec in operator.attributes}, required_attrs
        ),
        "outputs": {
            **build_array_schema({"enum": operator.output_names}),
            "description": "Send only these.",
        },
        **_OPTIONS,
    }
    reply = {
        "outputs": _build_tensor_map_schema(operator.outputs, required=False),
        "backend": build_reference("BackendChoice"),
        "tiling": build_reference("Tiling"),
        "timing": build_reference("Timing"),
    }
    schema = build_object_schema(request, ["inputs", "attrs"] if required_attrs else ["inputs"])
    tag = operator.family.rpartition(".")[2]
    return build_post_operation(
        operator.name, operator.doc, tag, schema, _build_example(operator), reply
    )


def build_pipeline_operation() -> Json:
    step = {
        "name": {**STRING, "pattern": f"^{NAME_PATTERN}$"},
        "op": {"enum": list(OPERATORS)},
        "inputs": build_map_schema(STRING),
        "attrs": {"type": "object"},
        **_OPTIONS,
    }
    request = {
        "inputs": build_map_schema(build_reference("Tensor")),
        "steps": {
            **build_array_schema(build_object_schema(step, ["name", "op", "inputs"])),
            "maxItems": MAX_STEPS,
        },
        "outputs": build_array_schema(STRING),
        **_OPTIONS,
    }
    reply = {
        "outputs": build_map_schema(build_reference("Tensor")),
        "steps": build_array_schema(build_reference("StepReport")),
        "timing": build_reference("Timing"),
    }
    call = _build_example(OPERATORS["radius"])
    first_step = {"name": "near", "op": "radius", "inputs": {name: name for name in call["inputs"]}}
    example = {
        "inputs": call["inputs"],
        "steps": [{**first_step, "attrs": call["attrs"]}],
        "outputs": ["near.edges"],
    }
    doc = (
        "Run a chain of operators in one request.\n\n"
        "A step's inputs, and `outputs`, refer to the request's inputs or to `step.output`."
    )
    schema = build_object_schema(request, ["inputs", "steps", "outputs"])
    return build_post_operation("pipeline", doc, "pipeline", schema, example, reply)


def _build_tensor_map_schema(specs: Sequence[TensorSpec], required: bool) -> Json:
    properties = {
        spec.name: {**build_reference("Tensor"), "description": f"{spec.role.value} {spec.shape}"}
        for spec in specs
    }
    return build_object_schema(
        properties, (spec.name for spec in specs if required and not spec.optional)
    )


def _build_example(operator: Operator) -> Json:
    request = operator.examples[0].build_request()
    inputs = {name: encode_json_tensor(np.asarray(value)) for name, value in request.inputs.items()}
    return {"inputs": inputs, "attrs": msgspec.json.decode(msgspec.json.encode(request.attrs))}
