"""The FastAPI app: routes and error handling."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache, partial
from http import HTTPStatus

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from pointserve.core.errors import PointserveError, quote_value
from pointserve.operators import OPERATORS, find_operator
from pointserve.server import open_inference, pages
from pointserve.server.calls import create_call_handler
from pointserve.server.job import BodyHandler
from pointserve.server.listing import Health, describe_backend, describe_operator
from pointserve.server.middleware import RequestMiddleware
from pointserve.server.models import find_model, load_models
from pointserve.server.openapi import build_openapi
from pointserve.server.responses import build_json_response, build_problem_response
from pointserve.server.scan_upload import create_scan_upload_handler
from pointserve.server.service import Service
from pointserve.server.settings import Settings
from pointserve.server.telemetry import METRICS_TYPE

router = APIRouter()


def create_app(settings: Settings | None = None) -> FastAPI:
    """Create the app and load its models. Its threads and backends start with its lifespan."""
    settings = settings or Settings()
    models = load_models(settings.model, settings.threads)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.service = service = Service(settings)
        yield
        service.close()

    post_routes = {
        "/v1/ops/{name}": _create_call_handler,
        "/v1/pipeline": _create_call_handler,
        "/v1/read_points": create_scan_upload_handler,
        "/v1/models/{name}": _create_model_handler,
        "/v2/models/{name}/infer": open_inference.create_inference_handler,
    }
    app = FastAPI(
        routes=[
            Route(path, _PostEndpoint(create_handler), methods=["POST"])
            for path, create_handler in post_routes.items()
        ],
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,  # RequestMiddleware redirects.
    )
    app.state.models = models
    app.openapi = cache(partial(build_openapi, models.values()))  # type: ignore[method-assign]
    app.include_router(router)
    app.include_router(open_inference.router)
    app.include_router(pages.router)
    app.add_exception_handler(HTTPException, _handle_routing_error)
    app.add_middleware(RequestMiddleware)
    return app


@dataclass
class _PostEndpoint:
    """A route that has a body. It is plain ASGI, to avoid the cost of FastAPI's parsing."""

    create_handler: Callable[[Request], BodyHandler]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        handler = self.create_handler(request)
        await _get_service(request).handle_request(handler, scope, receive, send)


def _create_call_handler(request: Request) -> BodyHandler:
    name = request.path_params.get("name")
    operator = None if name is None else find_operator(name)
    return create_call_handler(_get_service(request), request.scope["context"], operator)


def _create_model_handler(request: Request) -> BodyHandler:
    model = find_model(request.app.state.models, request.path_params["name"])
    return create_call_handler(_get_service(request), request.scope["context"], model)


def _get_service(request: Request) -> Service:
    return request.app.state.service


@router.get("/v1/ops")
async def list_operators(request: Request) -> Response:
    backends = _get_service(request).engine.router.backends.values()
    return build_json_response(
        [describe_operator(operator, backends) for operator in OPERATORS.values()]
    )


@router.get("/v1/ops/{name}")
async def get_operator(request: Request, name: str) -> Response:
    backends = _get_service(request).engine.router.backends.values()
    return build_json_response(describe_operator(find_operator(name), backends))


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    models, is_ready = request.app.state.models.values(), _get_service(request).is_ready
    return build_json_response([model.describe(is_ready) for model in models])


@router.get("/v1/models/{name}")
async def get_model(request: Request, name: str) -> Response:
    model = find_model(request.app.state.models, name)
    return build_json_response(model.describe(_get_service(request).is_ready))


@router.get("/v1/backends")
async def list_backends(request: Request) -> Response:
    backends = _get_service(request).engine.router.backends.values()
    return build_json_response([describe_backend(backend) for backend in backends])


@router.get("/healthz")
async def get_liveness() -> Response:
    return build_json_response(Health("alive"))


@router.get("/readyz")
async def get_readiness(request: Request) -> Response:
    _get_service(request).check_ready()
    return build_json_response(Health("ready"))


@router.get("/metrics")
async def get_metrics(request: Request) -> Response:
    registry = _get_service(request).telemetry.registry
    return Response(generate_latest(registry), media_type=METRICS_TYPE)


async def _handle_routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    status = HTTPStatus(error.status_code)
    detail = f"{request.method} {quote_value(request.scope['path'])}: {status.phrase.lower()}"
    problem = PointserveError(detail, code=status.name.lower())
    problem.status, request.scope["context"].code = status.value, problem.code
    return build_problem_response(problem, error.headers, request.scope["context"].path)
