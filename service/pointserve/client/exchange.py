"""The client's requests, each with the decoder of its response."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from pointserve.core.arrays import Array
from pointserve.core.errors import PointserveError
from pointserve.core.operator import Request
from pointserve.core.pipeline import PipelineReply, check_name
from pointserve.core.results import Reply, Result
from pointserve.interface.pipeline import Pipeline
from pointserve.wire.messages import read_reply, write_model_request, write_pipeline, write_request
from pointserve.wire.msgpack_format import MsgpackFormat
from pointserve.wire.packing import Parts, iter_chunks

_FORMAT = MsgpackFormat()


class Response(NamedTuple):
    """`headers` can be indexed by lowercase name. `body` is a writable uint8 array."""

    status: int
    headers: Mapping[str, str]
    body: Array


class Exchange[T](NamedTuple):
    """A request that can be sent repeatedly. `media_type` applies to its response too."""

    method: str
    path: str
    media_type: str
    body: Parts
    decode_response: Callable[[Array], T]

    @property
    def headers(self) -> dict[str, str]:
        return {"Content-Type": self.media_type, "Content-Length": str(sum(map(len, self.body)))}

    def iter_body(self) -> Iterator[Any]:
        return iter_chunks(self.body)

    async def aiter_body(self) -> AsyncIterator[Any]:
        for chunk in self.iter_body():
            yield chunk


class _OperatorInfo(msgspec.Struct):
    name: str
    backends: list[str]


def create_call_exchange(request: Request) -> Exchange[Result]:
    operator = request.operator
    return Exchange(
        "POST",
        f"/v1/ops/{operator.name}",
        _FORMAT.media_type,
        write_request(_FORMAT, request),
        lambda body: operator.build_result(read_reply(_FORMAT, Reply, body)),
    )


def create_pipeline_exchange(pipeline: Pipeline, inputs: dict[str, Any]) -> Exchange[PipelineReply]:
    return Exchange(
        "POST",
        "/v1/pipeline",
        _FORMAT.media_type,
        write_pipeline(_FORMAT, pipeline.build_request(**inputs)),
        lambda body: pipeline.rename_outputs(read_reply(_FORMAT, PipelineReply, body)),
    )


def create_model_exchange(name: str, inputs: dict[str, Any]) -> Exchange[PipelineReply]:
    check_name("model", name, "name")
    return Exchange(
        "POST",
        f"/v1/models/{name}",
        _FORMAT.media_type,
        write_model_request(_FORMAT, inputs),
        lambda body: read_reply(_FORMAT, PipelineReply, body),
    )


def create_listing_exchange() -> Exchange[dict[str, list[str]]]:
    return Exchange("GET", "/v1/ops", "application/json", [], _decode_listing)


def _decode_listing(body: Array) -> dict[str, list[str]]:
    try:
        operators = msgspec.json.decode(body.data, type=list[_OperatorInfo])
    except msgspec.DecodeError:
        raise PointserveError("the reply to /v1/ops is not pointserve's") from None
    return {operator.name: operator.backends for operator in operators}
