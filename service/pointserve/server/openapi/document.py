"""Assembling the document, and the routes of the service itself."""

from collections.abc import Iterable

import msgspec

from pointserve import __version__
from pointserve.core.pipeline import StepReport
from pointserve.core.results import BackendChoice, Tiling, Timing
from pointserve.operators import OPERATORS
from pointserve.server import scan_upload
from pointserve.server.access import PUBLIC_PATHS
from pointserve.server.listing import (
    BackendInfo,
    Health,
    ModelInfo,
    ModelMetadata,
    OperatorInfo,
    ServerMetadata,
)
from pointserve.server.models import ServedModel
from pointserve.server.openapi.components import (
    MODEL_PROBLEMS,
    PROBLEM_DESCRIPTIONS,
    STRING,
    Json,
    build_array_schema,
    build_get_operation,
    build_json_data_schema,
    build_object_schema,
    build_problem_references,
    build_problem_response,
    build_reference,
    build_responses,
    build_tensor_schema,
)
from pointserve.server.openapi.models import build_model_paths
from pointserve.server.openapi.open_inference import build_open_inference_paths
from pointserve.server.openapi.operators import build_call_operation, build_pipeline_operation
from pointserve.wire import problems


def build_openapi(models: Iterable[ServedModel] = ()) -> Json:
    structs = [BackendChoice, Tiling, Timing, StepReport, OperatorInfo, BackendInfo, Health]
    structs += [ModelInfo, ModelMetadata, ServerMetadata]
    _, schemas = msgspec.json.schema_components(
        [*structs, problems.Problem], ref_template="#/components/schemas/{name}"
    )
    schemas.update(Tensor=build_tensor_schema(), JsonData=build_json_data_schema())
    paths: Json = {}
    for operator in OPERATORS.values():
        paths[f"/v1/ops/{operator.name}"] = {
            "post": build_call_operation(operator),
            "get": build_get_operation(
                f"describe_{operator.name}",
                f"Describe {operator.name}",
                build_reference("OperatorInfo"),
                "catalog",
            ),
        }
    paths["/v1/pipeline"] = {"post": build_pipeline_operation()}
    paths |= build_model_paths(models) | build_open_inference_paths()
    paths["/v1/read_points"] = {"post": _build_read_points_operation()}
    paths["/v1/ops"] = {
        "get": build_get_operation(
            "list_operators",
            "List the operators",
            build_array_schema(build_reference("OperatorInfo")),
        )
    }
    paths["/v1/backends"] = {
        "get": build_get_operation(
            "list_backends",
            "List the backends",
            build_array_schema(build_reference("BackendInfo")),
        )
    }
    paths["/healthz"] = {
        "get": build_get_operation("alive", "Check liveness", build_reference("Health"))
    }
    paths["/readyz"] = {
        "get": build_get_operation("ready", "Check readiness", build_reference("Health"))
    }
    paths["/readyz"]["get"]["responses"].update(build_problem_references(503))
    paths["/metrics"] = {
        "get": build_get_operation("metrics", "Prometheus metrics", STRING, kind="text/plain")
    }
    for path in PUBLIC_PATHS & paths.keys():
        probe = paths[path]["get"]
        probe["security"] = []
        for status in "401", "403":
            probe["responses"].pop(status, None)
    key = {"type": "http", "scheme": "bearer", "description": "The service's --api-key, if any."}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "pointserve",
            "version": __version__,
            "description": "Point-cloud operators for LiDAR perception, on msgpack or JSON.",
            "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"},
        },
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {
            "schemas": schemas,
            "responses": {
                f"Problem{status}": build_problem_response(status, description)
                for status, description in (PROBLEM_DESCRIPTIONS | MODEL_PROBLEMS).items()
            },
            "securitySchemes": {"key": key},
        },
    }


def _build_read_points_operation() -> Json:
    text = {**STRING, "maxLength": scan_upload.MAX_PARAMETER_LENGTH}
    name = {**text, "minLength": 1, "description": "Its extension selects the format."}
    selectors = {**text, "description": "As on the command line, such as 6:float64."}
    reply = {
        "outputs": build_object_schema({"points": build_reference("Tensor")}, ["points"]),
        "shape": build_array_schema({"type": "integer"}),
        "dtype": STRING,
        "warnings": build_array_schema(STRING),
    }
    body = {scan_upload.MEDIA_TYPE: {"schema": {**STRING, "format": "binary"}}}
    content = {"application/msgpack": {"schema": build_object_schema(reply, reply)}}
    return {
        "operationId": "read_points",
        "summary": "Read the x, y and z of a scan file.",
        "tags": ["files"],
        "parameters": [
            {"name": "name", "in": "query", "required": True, "schema": name},
            {"name": "selectors", "in": "query", "schema": selectors},
        ],
        "requestBody": {"required": True, "content": body},
        "responses": build_responses(content, *PROBLEM_DESCRIPTIONS),
    }
