"""uvicorn's HTTP/1.1 protocol, with an idle timeout, a header size limit, and no upgrades."""

import asyncio
from collections.abc import Callable

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from pointserve.core.errors import DecodeError
from pointserve.server.upload import RECEIVE_INTO_EXTENSION
from pointserve.wire import problems
from pointserve.wire.body import BodyBuffer

_MAX_HEADER_BYTES = 1 << 16
_DISCARD_BUFFER = memoryview(bytearray(1 << 16))


class HttpProtocol(HttpToolsProtocol):
    """Closes a connection that sends no request, or reads no response, for `timeout_keep_alive`.

    The timeout also bounds how long the rest of a rejected body is read and discarded, which lets
    a client that is still uploading receive the error.
    """

    _idle_timer: asyncio.TimerHandle | None = None
    _header_byte_count = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._reset_idle_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._idle_timer:
            self._idle_timer.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        if self.transport.is_closing():
            return
        self._unset_keepalive_if_required()
        self._header_byte_count += len(data)  # The parser's callbacks reset it after the headers.
        try:
            while data:
                data = self._parse_until_upgrade(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.send_400_response("the request is not valid HTTP/1.1, or its method is CONNECT")
        else:
            if self._header_byte_count > _MAX_HEADER_BYTES:
                self.send_400_response(f"the headers exceed {_MAX_HEADER_BYTES:,} bytes")

    def _parse_until_upgrade(self, data: bytes | memoryview) -> bytes | memoryview:
        """Parse `data`, and return the part that follows the headers of an upgrade request.

        httptools skips the body of such a request, as Java's HttpClient sends with `Upgrade: h2c`.
        So a new parser is given the same headers without `Upgrade`.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self._reset_parser()
            self.parser.feed_data(b"\r\n".join([*lines, b"\r\n"]))
            return memoryview(data)[upgrade.args[0] :]
        return b""

    def _reset_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.

    async def _receive_into(self, body: BodyBuffer, on_progress: Callable[[], None]) -> None:
        """Fill `body` with the rest of the request's body, unless the client disconnects first."""
        if self.transport.is_closing():
            return
        receiver = _BodyReceiver(self, body, on_progress)
        self._switch_protocol(receiver)
        try:
            await receiver.end_event.wait()
        finally:
            receiver.body = None

    def resume_parsing(self) -> None:
        """End the request whose body a `_BodyReceiver` has read."""
        self.on_message_complete()
        self._reset_parser()
        self._switch_protocol(self)

    def _switch_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        # uvloop selects its callbacks for the protocol's type when reading resumes.
        self.flow.pause_reading()
        self.transport.set_protocol(protocol)
        self.flow.resume_reading()

    def on_headers_complete(self) -> None:
        self._header_byte_count = 0
        self.scope["extensions"] = {RECEIVE_INTO_EXTENSION: {"receive_into": self._receive_into}}
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._reset_idle_timer()

    def on_body(self, body: bytes) -> None:
        self._header_byte_count = 0
        if not self.cycle.body:
            # uvicorn appends each chunk to a bytearray and copies that to bytes. With empty bytes
            # instead, neither step copies.
            self.cycle.body = b""  # type: ignore[assignment]
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._reset_idle_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reset_idle_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._reset_idle_timer()

    def send_400_response(self, msg: str) -> None:
        body = problems.write_problem(DecodeError(msg, code="bad_http"))
        head = f"content-type: {problems.MEDIA_TYPE}\r\ncontent-length: {len(body)}\r\n"
        self.transport.write(STATUS_LINE[400] + f"{head}connection: close\r\n\r\n".encode() + body)
        self.transport.close()

    def _reset_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if not self.cycle or self.cycle.response_complete or self.flow.write_paused:
            self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.abort)


class _BodyReceiver(asyncio.BufferedProtocol):
    """Replaces a connection's protocol until a body ends, so that the socket is read into `body`.

    That saves two of three copies. Once `body` is None, the remaining bytes are discarded.
    """

    def __init__(
        self, protocol: HttpProtocol, body: BodyBuffer, on_progress: Callable[[], None]
    ) -> None:
        self.body: BodyBuffer | None = body
        self.end_event = asyncio.Event()
        self._protocol, self._on_progress = protocol, on_progress
        self._remaining_size = len(body.unfilled)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.body.unfilled if self.body else _DISCARD_BUFFER[: self._remaining_size]

    def buffer_updated(self, nbytes: int) -> None:
        self._remaining_size -= nbytes
        if self.body:
            self.body.size += nbytes
            self._on_progress()
        if not self._remaining_size:
            self._protocol.resume_parsing()
            self.end_event.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)
        self.end_event.set()

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()
