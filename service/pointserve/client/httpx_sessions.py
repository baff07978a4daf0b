"""Sessions on an httpx client, for TLS, proxies and custom transports."""

from dataclasses import dataclass
from typing import Any

import httpx

from pointserve.client.exchange import Exchange, Response
from pointserve.core.buffer_pool import BufferPool
from pointserve.wire.body import BodyBuffer


@dataclass
class HttpxSession:
    client: httpx.Client
    buffer_pool: BufferPool

    def send(self, exchange: Exchange[Any]) -> Response:
        with self.client.stream(
            exchange.method, exchange.path, headers=exchange.headers, content=exchange.iter_body()
        ) as response:
            body = _allocate_body(response, self.buffer_pool)
            for chunk in response.iter_bytes():
                body.append(chunk)
        return Response(response.status_code, response.headers, body.array)

    def close(self) -> None:
        self.client.close()


@dataclass
class AsyncHttpxSession:
    client: httpx.AsyncClient
    buffer_pool: BufferPool

    async def send(self, exchange: Exchange[Any]) -> Response:
        async with self.client.stream(
            exchange.method, exchange.path, headers=exchange.headers, content=exchange.aiter_body()
        ) as response:
            body = _allocate_body(response, self.buffer_pool)
            async for chunk in response.aiter_bytes():
                body.append(chunk)
        return Response(response.status_code, response.headers, body.array)

    async def close(self) -> None:
        await self.client.aclose()


def _allocate_body(response: httpx.Response, buffer_pool: BufferPool) -> BodyBuffer:
    is_chunked = "transfer-encoding" in response.headers
    size = 0 if is_chunked else int(response.headers.get("content-length", 0))
    return BodyBuffer(size, buffer_pool)
