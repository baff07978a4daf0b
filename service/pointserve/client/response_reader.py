"""Parsing an HTTP response, whose body is read directly into its final buffer. No I/O."""

import httptools
import httpx
import numpy as np

from pointserve.client.exchange import Response
from pointserve.core.buffer_pool import BufferPool
from pointserve.wire.body import BodyBuffer

_PARSER_READ_BYTES = 1 << 14
_MAX_HEADER_BYTES = 1 << 17


class ResponseReader:
    """Reads one response. The methods `on_*` are the parser's callbacks."""

    def __init__(self, buffer_pool: BufferPool) -> None:
        self.is_complete = self.is_keep_alive = False
        self._buffer_pool = buffer_pool
        self._parser = httptools.HttpResponseParser(self)
        self._parser_buffer = memoryview(bytearray(_PARSER_READ_BYTES))
        self._headers: dict[str, str] = {}
        self._header_byte_count = self._status = self._content_length = 0
        self._ends_at_eof = False
        self._body = BodyBuffer(0, buffer_pool)

    def close(self) -> None:
        del self._parser  # It refers to this object, and the cycle would keep the body alive.

    def get_buffer(self) -> memoryview:
        """Return the destination of the next read."""
        return self._body.unfilled if self._content_length else self._parser_buffer

    def record_read(self, size: int) -> None:
        """Process a read of `size` bytes into `get_buffer()`, or the end of the stream if 0."""
        if not size:
            if not self._ends_at_eof:
                raise httpx.RemoteProtocolError("the connection closed before the response ended")
            self.is_complete = True
        elif self._content_length:
            self._body.size += size
            self.is_complete = self._body.size == self._content_length
        else:
            self._parse(self._parser_buffer[:size])

    def build_response(self) -> Response:
        body = self._body.array
        if encoding := self._headers.get("content-encoding"):  # A proxy ignored Accept-Encoding.
            encoded = httpx.Response(
                200, headers={"content-encoding": encoding}, content=bytes(body)
            )
            body = np.frombuffer(bytearray(encoded.content), np.uint8)
        return Response(self._status, self._headers, body)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:  # The final response follows.
            self._headers.clear()
            return
        self._status, self.is_keep_alive = status, self._parser.should_keep_alive()
        self._content_length = int(self._headers.get("content-length", 0))
        self._ends_at_eof = self._headers.keys().isdisjoint(("content-length", "transfer-encoding"))
        self._body = BodyBuffer(self._content_length, self._buffer_pool)

    def on_body(self, chunk: bytes) -> None:
        self._body.append(chunk)

    def on_message_complete(self) -> None:
        self.is_complete = self._status != 0

    def _parse(self, data: memoryview) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            reason = error.__context__ or error  # The context is a callback's exception.
            raise httpx.RemoteProtocolError(f"the response is invalid: {reason}") from error
        if not self._status:
            self._header_byte_count += len(data)
            if self._header_byte_count > _MAX_HEADER_BYTES:
                detail = f"the response's headers exceed {_MAX_HEADER_BYTES:,} bytes"
                raise httpx.RemoteProtocolError(detail)
