"""The schemas, responses and operations that several routes share."""

from collections.abc import Iterable
from typing import Any

from pointserve.core import errors
from pointserve.core.arrays import INT32_MAX, MAX_DIMS
from pointserve.wire import problems
from pointserve.wire.json_format import NON_FINITE
from pointserve.wire.tensors import DTYPES

Json = dict[str, Any]

STRING = {"type": "string"}
_ERRORS = (
    errors.DecodeError,
    errors.AuthError,
    errors.BackendError,
    errors.LimitError,
    errors.MediaTypeError,
    errors.InputError,
    errors.WorkerError,
    errors.BusyError,
    errors.DeadlineError,
)
PROBLEM_DESCRIPTIONS = {
    **{kind.status: kind.__doc__ for kind in _ERRORS},
    403: "The request's Origin or Host header is not allowed.",
    408: "The upload exceeded the idle timeout or the deadline.",
}
MODEL_PROBLEMS = {
    404: "There is no model of this name.",
    500: "The model raised an exception, or its outputs do not match their declarations.",
}


def build_reference(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def build_array_schema(items: Json) -> Json:
    return {"type": "array", "items": items}


def build_map_schema(values: Json) -> Json:
    return {"type": "object", "additionalProperties": values}


def build_object_schema(properties: Json, required: Iterable[str]) -> Json:
    closed = {"type": "object", "additionalProperties": False}
    return {**closed, "properties": properties, "required": list(required)}


def build_tensor_schema() -> Json:
    size = {"type": "integer", "minimum": 0, "maximum": INT32_MAX}
    binary = {**STRING, "format": "binary", "description": "In msgpack: C order, little-endian."}
    properties = {
        "dtype": {"enum": list(DTYPES)},
        "shape": {**build_array_schema(size), "maxItems": MAX_DIMS},
        "data": {"anyOf": [binary, build_reference("JsonData")]},
    }
    return build_object_schema(properties, properties)


def build_json_data_schema() -> Json:
    value = [{"type": ["number", "boolean"]}, {"enum": list(NON_FINITE)}, {"type": "array"}]
    return {
        **build_array_schema({"anyOf": value}),
        "description": "In JSON: the values, flat or nested.",
    }


def build_problem_response(status: int, description: str | None) -> Json:
    content = {problems.MEDIA_TYPE: {"schema": build_reference("Problem")}}
    retry_after = {
        "description": "Seconds to wait.",
        "required": True,
        "schema": {"type": "integer"},
    }
    headers = {"headers": {"Retry-After": retry_after}} if status == 503 else {}
    return {"description": description, "content": content, **headers}


def build_problem_references(*statuses: int) -> Json:
    return {str(n): {"$ref": f"#/components/responses/Problem{n}"} for n in statuses}


def build_responses(content: Json, *statuses: int) -> Json:
    return {
        "200": {"description": "Success.", "content": content},
        **build_problem_references(*statuses),
    }


def build_get_operation(
    name: str, summary: str, schema: Json, tag: str = "service", kind: str = "application/json"
) -> Json:
    return {
        "operationId": name,
        "summary": summary,
        "tags": [tag],
        "responses": build_responses({kind: {"schema": schema}}, 401, 403),
    }


def build_post_operation(
    name: str, doc: str, tag: str, request: Json, example: Json, reply: Json
) -> Json:
    summary, _, description = doc.partition("\n\n")
    content = {
        "application/json": {"schema": request, "example": example},
        "application/msgpack": {"schema": request},
    }
    return {
        "operationId": name,
        "summary": summary,
        "description": description,
        "tags": [tag],
        "requestBody": {"required": True, "content": content},
        "responses": build_responses(
            {kind: {"schema": build_object_schema(reply, reply)} for kind in content},
            *PROBLEM_DESCRIPTIONS,
        ),
    }


def build_name_parameter(description: str) -> Json:
    return {
        "name": "name",
        "in": "path",
        "required": True,
        "schema": STRING,
        "description": description,
    }
