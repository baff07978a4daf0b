"""The middleware that gives each request an id, checks its access, and records its metrics."""

import asyncio
import logging
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pointserve.core.errors import BusyError, LimitError, PointserveError
from pointserve.server.responses import build_problem_response
from pointserve.server.service import Service
from pointserve.server.telemetry import RequestContext

# The status that proxies commonly log for a client that disconnected. It is never sent.
_CLIENT_CLOSED_REQUEST = 499

log = logging.getLogger("pointserve")


class RequestMiddleware:
    """ASGI middleware. It stores the request's `RequestContext` in `scope["context"]`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        service: Service = scope["app"].state.service
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        scope["context"] = context = RequestContext(scope["method"], path, dict(scope["headers"]))

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", context.id)]
            else:
                context.response_size += len(message.get("body", b""))
            await send(message)

        try:
            if path.endswith("/") and path != "/":
                await _build_redirect(path, scope["query_string"])(scope, receive, send_and_record)
            else:
                service.access_policy.check_request(path, context.headers)
                await self.app(scope, receive, send_and_record)
        except ClientDisconnect:
            context.status, context.code = _CLIENT_CLOSED_REQUEST, "disconnected"
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and not service.is_draining:
                context.status, context.code = _CLIENT_CLOSED_REQUEST, "disconnected"
                raise
            problem = _convert_exception(error, context)
            context.code = problem.code
            if not context.status:
                await build_problem_response(problem, path=path)(scope, receive, send_and_record)
            del problem  # Otherwise a cycle through its traceback keeps the request's arrays alive.
        finally:
            # Deferred, since the response is flushed only when this task yields.
            asyncio.get_running_loop().call_soon(service.telemetry.record_request, context)


def _build_redirect(path: str, query: bytes) -> RedirectResponse:
    """Redirect to `path` without its trailing slashes.

    The location is relative, so that it stays under the path prefix of a reverse proxy.
    """
    stripped_path = path.rstrip("/")
    location = "../" * (len(path) - len(stripped_path)) + quote(stripped_path.rpartition("/")[2])
    return RedirectResponse(f"{location}?{query.decode('latin-1')}" if query else location)


def _convert_exception(error: BaseException, context: RequestContext) -> PointserveError:
    if isinstance(error, PointserveError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return BusyError("the service stopped before this call could finish", code="draining")
    if isinstance(error, MemoryError):
        return LimitError("the system is out of memory for this call", code="memory_limit")
    log.error("request %s failed", context.id.decode(), exc_info=error)
    return PointserveError(f"an internal error occurred; see {context.id.decode()} in the log")
