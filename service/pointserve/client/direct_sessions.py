"""Sessions for plain HTTP without a proxy: sockets and httptools, in place of httpx.

httpx parses in Python and copies a body several times, which doubles the time of a large call.
These sessions raise its exceptions, so that one mapping serves both kinds.
"""

import asyncio
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from time import monotonic
from typing import Any

import httpx

from pointserve.client.exchange import Exchange, Response
from pointserve.client.response_reader import ResponseReader
from pointserve.core.buffer_pool import BufferPool

MAX_IDLE_CONNECTIONS, MAX_IDLE_SECONDS = 20, 5.0


class _BaseSession:
    """The connections to one service. Threads share them through atomic list operations."""

    def __init__(
        self,
        url: httpx.URL,
        headers: Mapping[str, str],
        timeout: httpx.Timeout,
        buffer_pool: BufferPool,
    ) -> None:
        self._address = url.raw_host.decode(), url.port or 80
        self._path_prefix = url.raw_path.decode().partition("?")[0].rstrip("/")
        self._headers = {"Host": url.netloc.decode(), **headers}
        self._timeout, self._buffer_pool = timeout, buffer_pool
        # Each with the time at which it expires.
        self._idle_sockets: list[tuple[socket.socket, float]] = []

    def _connect_socket(self) -> socket.socket:
        try:
            connection = socket.create_connection(self._address, self._timeout.connect)
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        return connection

    def _take_idle_socket(self) -> socket.socket | None:
        with suppress(IndexError):
            while True:
                connection, expiry_time = self._idle_sockets.pop()
                connection.setblocking(False)
                if monotonic() < expiry_time and not _is_readable(connection):
                    return connection
                connection.close()
        return None

    def _close_idle_sockets(self) -> None:
        while connection := self._take_idle_socket():
            connection.close()

    @contextmanager
    def _use_socket(self, connection: socket.socket) -> Iterator[ResponseReader]:
        """Yield the reader of one response, and then keep `connection` for reuse or close it."""
        reader, is_reusable = ResponseReader(self._buffer_pool), False
        try:
            yield reader
            is_reusable = reader.is_keep_alive
        except OSError as error:
            # The system's ETIMEDOUT has an errno, and means a broken connection.
            is_timeout = isinstance(error, TimeoutError) and error.errno is None
            raise (httpx.ReadTimeout if is_timeout else httpx.NetworkError)(str(error)) from error
        finally:
            reader.close()
            if is_reusable and len(self._idle_sockets) < MAX_IDLE_CONNECTIONS:
                self._idle_sockets.append((connection, monotonic() + MAX_IDLE_SECONDS))
            else:
                connection.close()

    def _serialize_request(self, exchange: Exchange[Any]) -> Iterator[bytes | memoryview]:
        """Return the request's chunks. The headers share one write with the start of the body."""
        lines = [f"{exchange.method} {self._path_prefix}{exchange.path} HTTP/1.1"]
        lines += map(": ".join, (self._headers | exchange.headers).items())
        chunks = exchange.iter_body()
        return chain(["\r\n".join([*lines, "\r\n"]).encode() + next(chunks, b"")], chunks)


class DirectSession(_BaseSession):
    def send(self, exchange: Exchange[Any]) -> Response:
        connection = self._take_idle_socket() or self._connect_socket()
        with self._use_socket(connection) as reader:
            connection.settimeout(self._timeout.read)
            with suppress(ConnectionError):  # The server may have sent an error and closed.
                for chunk in self._serialize_request(exchange):
                    connection.sendall(chunk)
            while not reader.is_complete:
                reader.record_read(connection.recv_into(reader.get_buffer()))
        return reader.build_response()

    def close(self) -> None:
        self._close_idle_sockets()


class AsyncDirectSession(_BaseSession):
    async def send(self, exchange: Exchange[Any]) -> Response:
        loop, timeout = asyncio.get_running_loop(), self._timeout.read
        connection = self._take_idle_socket() or await asyncio.to_thread(self._connect_socket)
        with self._use_socket(connection) as reader:
            with suppress(ConnectionError):
                for chunk in self._serialize_request(exchange):
                    await asyncio.wait_for(loop.sock_sendall(connection, chunk), timeout)
            while not reader.is_complete:
                read = loop.sock_recv_into(connection, reader.get_buffer())
                reader.record_read(await asyncio.wait_for(read, timeout))
        return reader.build_response()

    async def close(self) -> None:
        self._close_idle_sockets()


def _is_readable(connection: socket.socket) -> bool:
    """An idle connection is readable only if the server has closed it or violated the protocol."""
    try:
        connection.recv(1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
