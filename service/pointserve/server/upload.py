"""Receiving a request's body, within limits on its size and time."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from pointserve.core.arrays import Array
from pointserve.core.buffer_pool import BufferPool
from pointserve.core.errors import DeadlineError, LimitError, MediaTypeError, quote_value
from pointserve.server.request_queue import QueueSlot
from pointserve.server.settings import Settings
from pointserve.wire.body import BodyBuffer

# An ASGI extension of our protocol class. Ray Serve does not have it.
RECEIVE_INTO_EXTENSION = "pointserve.receive_into"


class UploadTimeoutError(DeadlineError):
    status = 408
    code = "upload_timeout"


def check_body_headers(headers: dict[bytes, bytes], limit: int) -> int:
    """Reject a compressed or oversized body. Return its Content-Length, or 0 if it is chunked."""
    if (encoding := headers.get(b"content-encoding", b"identity")) != b"identity":
        quoted = quote_value(encoding.decode("latin-1"))
        raise MediaTypeError(f"the Content-Encoding is {quoted}; expected an uncompressed body")
    content_length = int(headers.get(b"content-length", 0))
    _check_body_size(content_length, limit)
    return content_length


def _check_body_size(size: int, limit: int) -> None:
    if size > limit:
        detail = f"the body has {size:,} bytes or more; the limit for its type is {limit:,}"
        raise LimitError(detail, code="body_limit")


async def receive_body(
    scope: Scope,
    receive: Receive,
    content_length: int,
    limit: int,
    slot: QueueSlot,
    buffer_pool: BufferPool,
    settings: Settings,
) -> Array:
    """Return the body as a uint8 array. `content_length` is 0 if it is chunked."""
    slot.reserve_bytes(content_length)
    body = BodyBuffer(content_length, buffer_pool)
    clock = asyncio.get_running_loop().time
    deadline = clock() + settings.timeout
    extension = scope.get("extensions", {}).get(RECEIVE_INTO_EXTENSION)

    def restart_timer() -> None:
        if not timer.expired():
            timer.reschedule(min(clock() + settings.stall_timeout, deadline))

    try:
        async with asyncio.timeout(min(settings.stall_timeout, settings.timeout)) as timer:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                chunk = message.get("body", b"")
                if (size := body.size + len(chunk)) > content_length:
                    _check_body_size(size, limit)
                    slot.reserve_bytes(2 * size)  # A buffer that grows is copied.
                body.append(chunk)
                if not message.get("more_body"):
                    return body.array
                restart_timer()
                if extension and body.size < content_length:
                    await extension["receive_into"](body, restart_timer)
    except TimeoutError:
        raise UploadTimeoutError(
            f"the upload timed out after {body.size:,} bytes; the idle timeout is "
            f"{settings.stall_timeout:g} s, and the deadline is {settings.timeout:g} s"
        ) from None


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
