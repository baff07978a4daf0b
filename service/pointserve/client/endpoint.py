"""A service's URL and connection options, and the mapping of its failures to our exceptions."""

import math
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.request import getproxies, proxy_bypass

import httpx

from pointserve.client.direct_sessions import (
    MAX_IDLE_CONNECTIONS,
    MAX_IDLE_SECONDS,
    AsyncDirectSession,
    DirectSession,
)
from pointserve.client.exchange import Response
from pointserve.client.httpx_sessions import AsyncHttpxSession, HttpxSession
from pointserve.client.retries import RetryableError
from pointserve.core.buffer_pool import BufferPool
from pointserve.core.errors import (
    DeadlineError,
    InputError,
    PointserveError,
    UnreachableError,
    quote_value,
)
from pointserve.wire import problems
from pointserve.wire.headers import parse_api_key, parse_media_type

Transport = httpx.BaseTransport | httpx.AsyncBaseTransport
Session = DirectSession | HttpxSession
AsyncSession = AsyncDirectSession | AsyncHttpxSession

_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
_CONNECT_TIMEOUT_SECONDS = 10.0
# The service's queue limits the concurrency.
_LIMITS = httpx.Limits(
    max_connections=None,
    max_keepalive_connections=MAX_IDLE_CONNECTIONS,
    keepalive_expiry=MAX_IDLE_SECONDS,
)


class Endpoint:
    def __init__(
        self,
        url: str,
        api_key: str | None,
        timeout: float | None,
        verify: ssl.SSLContext | bool,
        transport: Transport | None,
    ) -> None:
        self._url = _parse_url(url)
        self._origin = f"{self._url.scheme}://{self._url.netloc.decode()}"
        self._headers = {"Accept-Encoding": "identity", "User-Agent": "pointserve"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {parse_api_key(api_key)}"
        connect_timeout = min(timeout or math.inf, _CONNECT_TIMEOUT_SECONDS)
        self._timeout = httpx.Timeout(timeout, connect=connect_timeout)
        self._verify, self._transport = verify, transport
        self._has_responded = False

    def create_session(self, buffer_pool: BufferPool) -> Session:
        if self._requires_httpx():
            return HttpxSession(self._create_httpx_client(httpx.Client), buffer_pool)
        return DirectSession(self._url, self._headers, self._timeout, buffer_pool)

    def create_async_session(self, buffer_pool: BufferPool) -> AsyncSession:
        if self._requires_httpx():
            return AsyncHttpxSession(self._create_httpx_client(httpx.AsyncClient), buffer_pool)
        return AsyncDirectSession(self._url, self._headers, self._timeout, buffer_pool)

    def _requires_httpx(self) -> bool:
        return self._transport is not None or self._url.scheme == "https" or self._uses_proxy()

    def _uses_proxy(self) -> bool:
        # Through a proxy, a loopback address would refer to the proxy's machine.
        return not (
            self._url.host in _LOOPBACK_HOSTS
            or getproxies().keys().isdisjoint((self._url.scheme, "all"))
            or proxy_bypass(self._url.netloc.decode())
        )

    def _create_httpx_client[T](self, client_type: Callable[..., T]) -> T:
        # Created here, since `trust_env=False` would also disable SSL_CERT_FILE.
        ssl_context = httpx.create_ssl_context(self._verify, trust_env=self._url.scheme == "https")
        try:
            return client_type(
                base_url=self._url,
                verify=ssl_context,
                transport=self._transport,
                limits=_LIMITS,
                trust_env=self._uses_proxy(),
                headers=self._headers,
                timeout=self._timeout,
            )
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            detail = f"cannot use the proxy in ALL_PROXY, HTTP_PROXY or HTTPS_PROXY: {error}"
            raise UnreachableError(detail) from error

    def check_response(self, response: Response, expected_type: str) -> None:
        """Raise the exception for a response, unless it is a 200 of `expected_type`."""
        self._has_responded = True
        status, headers, body = response
        media_type = parse_media_type(headers.get("content-type", ""))
        if status == 200:
            if media_type != expected_type:
                raise PointserveError(
                    f"the reply from {self._origin} is not pointserve's: its Content-Type is "
                    f"{quote_value(media_type)}; expected {expected_type}"
                )
            return
        error = problems.read_problem(status, body.tobytes())
        is_from_proxy = media_type != problems.MEDIA_TYPE
        if status == 503 or (is_from_proxy and status in (500, 502, 504)):
            raise RetryableError(error, headers.get("retry-after", ""))
        raise error

    @contextmanager
    def map_httpx_exceptions(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ReadTimeout, httpx.WriteTimeout, httpx.PoolTimeout) as cause:
            detail = f"{self._origin} did not answer within {self._timeout.read} s"
            raise DeadlineError(detail, code="client_timeout") from cause
        except httpx.DecodingError as cause:
            detail = f"the reply from {self._origin} is not pointserve's: {cause}"
            raise PointserveError(detail) from cause
        except httpx.TransportError as cause:
            error = UnreachableError(f"no answer from {self._origin}: {str(cause) or repr(cause)}")
            is_connect_error = isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
            if is_connect_error and not self._has_responded:  # Probably a wrong URL, not a restart.
                raise error from cause
            raise RetryableError(error) from cause


def _parse_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            # httpx would send the URL's credentials in place of the API key.
            return parsed.copy_with(userinfo=b"")
    except httpx.InvalidURL:
        pass
    raise InputError(
        f"the URL is {quote_value(url)}; expected one like http://host:8000", field="url"
    )
