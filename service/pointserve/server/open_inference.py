"""The routes of the Open Inference Protocol. Each served model and each operator is a model."""

from dataclasses import dataclass, field

from fastapi import APIRouter, Request, Response

from pointserve import __version__
from pointserve.core import operator
from pointserve.core.arrays import Array
from pointserve.core.errors import DecodeError, LimitError, check_known, quote_value
from pointserve.core.memory import MIB
from pointserve.core.pipeline import ModelRequest, PipelineReply
from pointserve.core.results import Reply
from pointserve.operators import OPERATORS
from pointserve.server.calls import CallHandler
from pointserve.server.job import BodyHandler
from pointserve.server.listing import (
    ModelMetadata,
    ModelTensorInfo,
    ServerMetadata,
    TensorMetadata,
    describe_model_tensor,
)
from pointserve.server.models import ServedModel, find_model
from pointserve.server.responses import BufferResponse, build_json_response
from pointserve.wire.json_format import JsonFormat
from pointserve.wire.open_inference import (
    DATATYPES,
    HEADER_LENGTH_FIELD,
    ResponseOptions,
    build_operator_request,
    read_inference_request,
    write_inference_response,
)

router = APIRouter(prefix="/v2")


@router.get("")
async def get_server_metadata() -> Response:
    return build_json_response(ServerMetadata("pointserve", __version__, ["binary_tensor_data"]))


@router.get("/health/live")
async def get_liveness() -> Response:
    return build_json_response({"live": True})


@router.get("/health/ready")
async def get_readiness(request: Request) -> Response:
    request.app.state.service.check_ready()
    # The specification's schema names this key `live`, and KServe's server names it `ready`.
    return build_json_response({"live": True, "ready": True})


@router.get("/models/{name}")
async def get_model_metadata(request: Request, name: str) -> Response:
    target = _find_target(request, name)
    if isinstance(target, ServedModel):
        info = target.describe(is_ready=True)
        inputs, outputs = info.inputs, info.outputs
    else:
        inputs, outputs = (
            [describe_model_tensor(spec.name, spec) for spec in specs]
            for specs in (target.inputs, target.outputs)
        )
    metadata = ModelMetadata(
        name,
        "pointserve",
        [*map(_convert_tensor_info, inputs)],
        [*map(_convert_tensor_info, outputs)],
    )
    return build_json_response(metadata)


@router.get("/models/{name}/ready")
async def get_model_readiness(request: Request, name: str) -> Response:
    _find_target(request, name)
    request.app.state.service.check_ready()
    return build_json_response({"name": name, "ready": True})


def create_inference_handler(request: Request) -> BodyHandler:
    """Return the handler of `POST /v2/models/{name}/infer`. Clients may omit the Content-Type."""
    service, context = request.app.state.service, request.scope["context"]
    target = _find_target(request, request.path_params["name"])
    context.operator = target.name
    json_format = JsonFormat(service.settings.max_json_mb * MIB)
    max_body_size = service.settings.max_body_mb * MIB
    header_size = _parse_header_size(
        request.headers.get(HEADER_LENGTH_FIELD), json_format.max_bytes
    )
    if header_size is None:
        max_body_size = min(max_body_size, json_format.max_bytes)
    handler = _InferenceHandler(service.engine, target, json_format, context, header_size)
    return handler.to_body_handler(max_body_size)


@dataclass
class _InferenceHandler(CallHandler):
    """`header_size` is the length of the JSON, or None if that is the whole body."""

    target: operator.Operator | ServedModel
    wire_format: JsonFormat
    header_size: int | None
    options: ResponseOptions = field(init=False)

    def estimate_decode_memory(self, body: Array) -> int:
        header_size = len(body[: self.header_size])
        return self.wire_format.estimate_decode_memory(header_size) + len(body) - header_size

    def decode_request(self, body: Array) -> operator.Request | ModelRequest:
        header_size = len(body) if self.header_size is None else self.header_size
        if header_size > len(body):
            detail = f"{HEADER_LENGTH_FIELD} is {header_size}, but the body has {len(body)} bytes"
            raise DecodeError(detail)
        request = read_inference_request(self.wire_format, body, header_size)
        self.options = request.options
        if not isinstance(self.target, ServedModel):
            return build_operator_request(self.target, request)
        for name in request.parameters:
            check_known(f"parameter of {self.target.name}", name, ["binary_data_output"])
        return ModelRequest(request.inputs, request.output_names)

    def estimate_encode_memory(self, outputs: dict[str, Array]) -> int:
        return self.wire_format.estimate_encode_memory(
            array for name, array in outputs.items() if not self.options.is_binary(name)
        )

    def encode_reply(self, reply: Reply | PipelineReply) -> BufferResponse:
        parameters = {"backend": self.context.backend, "compute_ms": reply.timing.compute_ms}
        parts = write_inference_response(
            self.wire_format, self.target.name, reply.outputs, parameters, self.options
        )
        if len(parts) == 1:
            return BufferResponse(parts, "application/json", reply.timing)
        response = BufferResponse(parts, "application/octet-stream", reply.timing)
        response.add_header(HEADER_LENGTH_FIELD, str(len(parts[0])))
        return response


def _find_target(request: Request, name: str) -> operator.Operator | ServedModel:
    return OPERATORS.get(name) or find_model(request.app.state.models, name, OPERATORS)


def _parse_header_size(text: str | None, max_size: int) -> int | None:
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise DecodeError(f"{HEADER_LENGTH_FIELD} is {quote_value(text)}; expected a byte count")
    if int(text) > max_size:
        raise LimitError(f"the JSON header has {int(text):,} bytes; the limit is {max_size:,}")
    return int(text)


def _convert_tensor_info(info: ModelTensorInfo) -> TensorMetadata:
    """The protocol cannot express a variable dtype or rank, so those become FP32 and [-1]."""
    shape = [-1] if info.shape is None else info.shape
    return TensorMetadata(info.name, DATATYPES[info.dtype or "float32"], shape)
