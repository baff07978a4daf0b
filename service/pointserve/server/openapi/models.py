"""The routes of served models."""

import math
from collections.abc import Iterable

import numpy as np

from pointserve.server.models import ServedModel
from pointserve.server.openapi.components import (
    STRING,
    Json,
    build_array_schema,
    build_get_operation,
    build_map_schema,
    build_name_parameter,
    build_object_schema,
    build_post_operation,
    build_problem_references,
    build_reference,
)
from pointserve.wire.json_format import encode_json_tensor

_MAX_EXAMPLE_SIZE = 256


def build_model_paths(models: Iterable[ServedModel]) -> Json:
    listing = build_array_schema(build_reference("ModelInfo"))
    tensors = build_map_schema(build_reference("Tensor"))
    template = _build_model_operations("model", "a served model", tensors, tensors, {})
    for operation in template.values():
        operation["parameters"] = [build_name_parameter("A name from /v1/models.")]
        operation["responses"] |= build_problem_references(404)
    paths = {
        "/v1/models": {
            "get": build_get_operation("list_models", "List the served models", listing, "models")
        },
        "/v1/models/{name}": template,
    }
    for model in models:
        info = model.describe(is_ready=True)
        inputs, outputs = (
            {
                tensor.name: {
                    **build_reference("Tensor"),
                    "description": f"{tensor.dtype or 'any dtype'} {tensor.shape or ''}".strip(),
                }
                for tensor in declared
            }
            for declared in (info.inputs, info.outputs)
        )
        paths[f"/v1/models/{model.name}"] = _build_model_operations(
            f"model_{model.name}",
            model.name,
            build_object_schema(inputs, inputs),
            build_object_schema(outputs, ()),
            _build_model_example(model),
        )
    return paths


def _build_model_example(model: ServedModel) -> Json:
    """Return zeros for each input, except for those that are too large to display."""
    shapes = {name: list(map(abs, declared.shape)) for name, declared in model.input_types.items()}
    return {
        name: encode_json_tensor(np.zeros(shape, model.input_types[name].dtype))
        for name, shape in shapes.items()
        if math.prod(shape) <= _MAX_EXAMPLE_SIZE
    }


def _build_model_operations(
    identifier: str, title: str, inputs: Json, outputs: Json, example_inputs: Json
) -> Json:
    selection = {**build_array_schema(STRING), "description": "Send only these."}
    request = build_object_schema({"inputs": inputs, "outputs": selection}, ["inputs"])
    reply = {
        "outputs": outputs,
        "steps": build_array_schema(build_reference("StepReport")),
        "timing": build_reference("Timing"),
    }
    example = {"inputs": example_inputs}
    post = build_post_operation(
        f"run_{identifier}", f"Run {title}", "models", request, example, reply
    )
    post["responses"] |= build_problem_references(500)
    info = build_reference("ModelInfo")
    return {
        "post": post,
        "get": build_get_operation(f"describe_{identifier}", f"Describe {title}", info, "models"),
    }
