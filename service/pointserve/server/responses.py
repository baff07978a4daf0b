"""Responses for tensors and for errors."""

from collections.abc import Mapping

import msgspec
from starlette.responses import Response
from starlette.types import Send

from pointserve.core.errors import PointserveError
from pointserve.core.results import Timing
from pointserve.wire import problems
from pointserve.wire.packing import Parts, iter_chunks

_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class BufferResponse:
    """Sends buffers without copying them. Its Content-Length lets a client allocate once."""

    def __init__(self, parts: Parts, media_type: str, timing: Timing | None = None) -> None:
        self._parts = parts
        self.size = sum(map(len, parts))
        self._headers = [
            (b"content-type", media_type.encode()),
            (b"content-length", b"%d" % self.size),
        ]
        if timing:
            phases = (
                f"{name[:-3]};dur={getattr(timing, name):.3f}" for name in timing.__struct_fields__
            )
            self._headers.append((b"server-timing", ", ".join(phases).encode()))

    def add_header(self, name: str, value: str) -> None:
        self._headers.append((name.encode(), value.encode()))

    async def send(self, send: Send) -> None:
        parts, self._parts = self._parts, ()
        await send({"type": "http.response.start", "status": 200, "headers": self._headers})
        for chunk in iter_chunks(parts):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        # This waits until the last chunk is flushed, so the arrays stay in the budget until then.
        await send({"type": "http.response.body", "body": b""})


def build_json_response(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


def build_problem_response(
    error: PointserveError, headers: Mapping[str, str] | None = None, path: str = ""
) -> Response:
    """Return a problem document or, for a `path` under /v2, an Open Inference Protocol error."""
    headers = {**_HEADERS_BY_STATUS.get(error.status, {}), **(headers or {})}
    if f"{path}/".startswith("/v2/"):
        body = msgspec.json.encode({"error": str(error)})
        return Response(body, error.status, headers, "application/json")
    return Response(problems.write_problem(error), error.status, headers, problems.MEDIA_TYPE)
