"""The routes of the Open Inference Protocol."""

from pointserve.server.openapi.components import (
    STRING,
    Json,
    build_array_schema,
    build_get_operation,
    build_map_schema,
    build_name_parameter,
    build_object_schema,
    build_reference,
    build_responses,
    build_tensor_schema,
)
from pointserve.wire.open_inference import DATATYPES, HEADER_LENGTH_FIELD


def build_open_inference_paths() -> Json:
    status = {"type": "object"}
    paths = {
        f"/v2{path}": {"get": build_get_operation(f"v2_{name}", summary, schema, "open inference")}
        for path, name, summary, schema in [
            ("", "describe_server", "Describe the server", build_reference("ServerMetadata")),
            ("/health/live", "live", "Check liveness", status),
            ("/health/ready", "ready", "Check readiness", status),
            (
                "/models/{name}",
                "describe_model",
                "Describe a model",
                build_reference("ModelMetadata"),
            ),
            ("/models/{name}/ready", "model_ready", "Check a model's readiness", status),
        ]
    }
    paths["/v2/models/{name}/infer"] = {"post": _build_inference_operation()}
    error_content = {
        "application/json": {"schema": build_object_schema({"error": STRING}, ["error"])}
    }
    error = {
        "description": "An error, with the same status as under /v1.",
        "content": error_content,
    }
    for path, operations in paths.items():
        for operation in operations.values():
            operation["responses"] = {"200": operation["responses"]["200"], "default": error}
            if "{name}" in path:
                name = build_name_parameter("A served model or an operator.")
                operation["parameters"] = [name, *operation.get("parameters", ())]
    return paths


def _build_inference_operation() -> Json:
    parameters = build_map_schema({"type": ["string", "number", "boolean"]})
    output = {"name": STRING, "parameters": parameters}
    tensor = output | {
        "datatype": {"enum": list(DATATYPES.values())},
        "shape": build_tensor_schema()["properties"]["shape"],
        "data": build_reference("JsonData"),
    }
    tensors = build_array_schema(build_object_schema(tensor, ["name", "datatype", "shape"]))
    outputs = build_array_schema(build_object_schema(output, ["name"]))
    shared = {"id": STRING, "parameters": parameters}
    request = build_object_schema(shared | {"inputs": tensors, "outputs": outputs}, ["inputs"])
    reply = build_object_schema(
        shared | {"model_name": STRING, "outputs": tensors}, ["model_name", "outputs"]
    )
    binary = {"application/octet-stream": {"schema": {**STRING, "format": "binary"}}}
    header_length = {
        "name": HEADER_LENGTH_FIELD,
        "in": "header",
        "schema": {"type": "integer", "minimum": 0},
        "description": "The length of the JSON, if binary tensor data follows it.",
    }
    return {
        "operationId": "v2_infer",
        "summary": "Run a served model or an operator",
        "tags": ["open inference"],
        "parameters": [header_length],
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": request}} | binary,
        },
        "responses": build_responses({"application/json": {"schema": reply}} | binary),
    }
