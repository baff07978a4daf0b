"""The handler of operator calls, pipelines and served models: decode, compute, encode."""

from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.errors import MediaTypeError, quote_value
from pointserve.core.memory import MIB
from pointserve.core.operator import Operator, Request
from pointserve.core.pipeline import ModelRequest, PipelineReply, PipelineRequest
from pointserve.core.results import Reply, Timing
from pointserve.core.run import Run
from pointserve.engine import Engine, run_pipeline
from pointserve.server.budget import ServiceRun
from pointserve.server.job import BodyHandler
from pointserve.server.models import ServedModel
from pointserve.server.responses import BufferResponse
from pointserve.server.service import Service
from pointserve.server.telemetry import RequestContext
from pointserve.wire.format import Format
from pointserve.wire.headers import parse_media_type
from pointserve.wire.json_format import JsonFormat
from pointserve.wire.messages import read_model_request, read_pipeline, read_request, write_reply
from pointserve.wire.msgpack_format import MsgpackFormat

_MSGPACK_TYPES = ("application/msgpack", "application/x-msgpack", "application/vnd.msgpack")


def create_call_handler(
    service: Service, context: RequestContext, target: Operator | ServedModel | None
) -> BodyHandler:
    """Return the handler for a call of `target`, or for a pipeline if it is None."""
    context.operator = target.name if target else "pipeline"
    media_type = parse_media_type(context.headers.get(b"content-type", b"").decode("latin-1"))
    max_body_size = service.settings.max_body_mb * MIB
    wire_format: Format
    if media_type in _MSGPACK_TYPES:
        wire_format = MsgpackFormat()
    elif media_type == JsonFormat.media_type:
        wire_format = JsonFormat(service.settings.max_json_mb * MIB)
        max_body_size = min(max_body_size, wire_format.max_bytes)
    else:
        raise MediaTypeError(
            f"the Content-Type is {quote_value(media_type)}; "
            "expected application/msgpack or application/json"
        )
    return CallHandler(service.engine, target, wire_format, context).to_body_handler(max_body_size)


@dataclass(slots=True)
class CallHandler:
    """Another protocol overrides the public methods."""

    engine: Engine
    target: Operator | ServedModel | None
    wire_format: Format
    context: RequestContext

    def to_body_handler(self, max_body_size: int) -> BodyHandler:
        executor = self.target.executor if isinstance(self.target, ServedModel) else None
        return BodyHandler(self, max_body_size, executor)

    def __call__(self, body: Array, run: ServiceRun) -> BufferResponse:
        context = self.context
        decode_start_time = perf_counter()
        self._reserve_memory(run, self.estimate_decode_memory(body), "reading the body")
        request = self.decode_request(body)
        compute_start_time = perf_counter()
        reply = self._execute_request(request, run)
        end_time = perf_counter()
        # A GPU's time is measured with events.
        compute_ms = reply.timing.compute_ms
        if not run.timer:
            compute_ms = (end_time - compute_start_time) * 1e3 - reply.timing.ascend_model_ms
        reply.timing = Timing(
            receive_ms=(context.body_end_time - context.start_time) * 1e3,
            queue_ms=(decode_start_time - context.body_end_time) * 1e3,
            decode_ms=(compute_start_time - decode_start_time) * 1e3,
            compute_ms=compute_ms,
            transfer_ms=reply.timing.transfer_ms,
            ascend_model_ms=reply.timing.ascend_model_ms,
            total_ms=(end_time - context.start_time) * 1e3,
        )
        reply.outputs = {name: np.asarray(value) for name, value in reply.outputs.items()}
        outputs = reply.outputs.values()
        run.release_memory(retained_size=sum(array.nbytes for array in outputs))
        self._reserve_memory(run, self.estimate_encode_memory(reply.outputs), "writing the reply")
        return self.encode_reply(reply)

    def estimate_decode_memory(self, body: Array) -> int:
        return self.wire_format.estimate_decode_memory(len(body))

    def decode_request(self, body: Array) -> Request | PipelineRequest | ModelRequest:
        if isinstance(self.target, Operator):
            return read_request(self.wire_format, self.target, body)
        if self.target:
            return read_model_request(self.wire_format, body)
        return read_pipeline(self.wire_format, body)

    def estimate_encode_memory(self, outputs: dict[str, Array]) -> int:
        return self.wire_format.estimate_encode_memory(outputs.values())

    def encode_reply(self, reply: Reply | PipelineReply) -> BufferResponse:
        wire_format = self.wire_format
        return BufferResponse(write_reply(wire_format, reply), wire_format.media_type, reply.timing)

    def _execute_request(
        self, request: Request | PipelineRequest | ModelRequest, run: Run
    ) -> Reply | PipelineReply:
        if isinstance(request, ModelRequest):
            assert isinstance(self.target, ServedModel)
            model_reply = self.target.infer(request, self.engine, run)
            self._set_backend_label(step.backend.name for step in model_reply.steps)
            return model_reply
        self._set_backend_label([request.backend])
        if isinstance(request, Request):
            reply = self.engine.execute(request, run)
            self.context.backend = reply.backend.name
            return reply
        pipeline_reply = run_pipeline(self.engine, request, run)
        self._set_backend_label(step.backend.name for step in pipeline_reply.steps)
        return pipeline_reply

    def _reserve_memory(self, run: Run, size: int, purpose: str) -> None:
        if size:
            run.memory.check_available(size, f"{purpose} as {self.wire_format.media_type}")
            run.memory.set_used(run.memory.used + size)

    def _set_backend_label(self, names: Iterable[str]) -> None:
        """Set the metrics label from those of `names` that are registered backends."""
        if known := self.engine.router.backends.keys() & set(names):
            self.context.backend = known.pop() if len(known) == 1 else "several"
