"""The synchronous and the asynchronous client."""

import asyncio
import math
import os
import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import Self

from numpy.typing import ArrayLike

from pointserve.client.endpoint import AsyncSession, Endpoint, Session, Transport
from pointserve.client.exchange import (
    Exchange,
    create_call_exchange,
    create_listing_exchange,
    create_model_exchange,
    create_pipeline_exchange,
)
from pointserve.client.retries import Backoff, RetryableError
from pointserve.core.buffer_pool import BufferPool
from pointserve.core.operator import Request
from pointserve.core.pipeline import PipelineReply
from pointserve.core.results import Result
from pointserve.interface.methods import AsyncMethods, Methods
from pointserve.interface.pipeline import Pipeline

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_TIMEOUT = 330.0
DEFAULT_RETRY_FOR = 60.0

_BUFFER_POOL_BYTES = 128 << 20


class _BaseClient[AnySession]:
    """The state of either client. A pickled or forked copy opens its own connections."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        retry_for: float = DEFAULT_RETRY_FOR,
        verify: ssl.SSLContext | bool = True,
        transport: Transport | None = None,
    ) -> None:
        self._endpoint = Endpoint(url, api_key, timeout, verify, transport)
        self._retry_timeout = min(retry_for, math.inf if timeout is None else timeout)
        self._create_copy = partial(
            type(self),
            url,
            api_key=api_key,
            timeout=timeout,
            retry_for=retry_for,
            verify=verify,
            transport=transport,
        )
        self._buffer_pool = BufferPool(_BUFFER_POOL_BYTES)
        # At most one entry, by process id and event loop: neither can share another's sockets.
        self._sessions: dict[tuple[int, object], AnySession] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return self._create_copy, ()

    def _get_session(
        self, create_session: Callable[[BufferPool], AnySession], loop: object = None
    ) -> AnySession:
        owner = os.getpid(), loop
        if not (session := self._sessions.get(owner)):
            session = create_session(self._buffer_pool)
            self._sessions = {owner: session}
        return session

    def _release_resources(self, loop: object = None) -> AnySession | None:
        """Free the pooled buffers, and return the session that the caller must close."""
        self._buffer_pool.close()
        return self._sessions.pop((os.getpid(), loop), None)


class Client(_BaseClient[Session], Methods):
    """Has a method per operator, with the signature and result of `pointserve.ops`.

    `timeout` bounds each read and write, in seconds. After a 503 or a broken connection, a call is
    retried for up to `retry_for` seconds. `verify` and `transport` are passed to `httpx.Client`.
    Threads may share a client.
    """

    def submit(self, request: Request) -> Result:
        """Run a `Request`."""
        return self._send_with_retries(create_call_exchange(request))

    def run(self, pipeline: Pipeline, /, **inputs: ArrayLike) -> PipelineReply:
        """Run a pipeline as one request, with a value for each declared input."""
        return self._send_with_retries(create_pipeline_exchange(pipeline, inputs))

    def infer(self, name: str, /, **inputs: ArrayLike) -> PipelineReply:
        """Run the served model `name`, with a value for each of its inputs."""
        return self._send_with_retries(create_model_exchange(name, inputs))

    def list_operators(self) -> dict[str, list[str]]:
        """Return the service's operators, each with the backends that implement it."""
        return self._send_with_retries(create_listing_exchange())

    def close(self) -> None:
        if session := self._release_resources():
            session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send_with_retries[T](self, exchange: Exchange[T]) -> T:
        backoff = Backoff(self._retry_timeout)
        while True:
            try:
                return self._send_once(exchange)
            except RetryableError as failure:
                time.sleep(backoff.compute_delay(failure))

    def _send_once[T](self, exchange: Exchange[T]) -> T:
        session = self._get_session(self._endpoint.create_session)
        with self._endpoint.map_httpx_exceptions():
            response = session.send(exchange)
        self._endpoint.check_response(response, exchange.media_type)
        return exchange.decode_response(response.body)


class AsyncClient(_BaseClient[AsyncSession], AsyncMethods):
    """The same interface as `Client`, with awaitable methods."""

    async def submit(self, request: Request) -> Result:
        return await self._send_with_retries(create_call_exchange(request))

    async def run(self, pipeline: Pipeline, /, **inputs: ArrayLike) -> PipelineReply:
        return await self._send_with_retries(create_pipeline_exchange(pipeline, inputs))

    async def infer(self, name: str, /, **inputs: ArrayLike) -> PipelineReply:
        return await self._send_with_retries(create_model_exchange(name, inputs))

    async def list_operators(self) -> dict[str, list[str]]:
        return await self._send_with_retries(create_listing_exchange())

    async def aclose(self) -> None:
        if session := self._release_resources(asyncio.get_running_loop()):
            await session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _send_with_retries[T](self, exchange: Exchange[T]) -> T:
        backoff = Backoff(self._retry_timeout)
        while True:
            try:
                return await self._send_once(exchange)
            except RetryableError as failure:
                await asyncio.sleep(backoff.compute_delay(failure))

    async def _send_once[T](self, exchange: Exchange[T]) -> T:
        session = self._get_session(self._endpoint.create_async_session, asyncio.get_running_loop())
        with self._endpoint.map_httpx_exceptions():
            response = await session.send(exchange)
        self._endpoint.check_response(response, exchange.media_type)
        return exchange.decode_response(response.body)
