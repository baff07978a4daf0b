"""Run the commands' calls in this process, or on the service at `--url`."""

from typing import Annotated

import typer

from pointserve.cli.terminal import show_progress
from pointserve.core.operator import Request
from pointserve.core.results import Result

Url = Annotated[str | None, typer.Option(help="A service, such as http://127.0.0.1:8000.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="POINTSERVE_API_KEY", help="The service's key, if it has one.")
]

_LIST_TIMEOUT_SECONDS = 30


def submit_request(request: Request, url: str | None, api_key: str | None) -> Result:
    name = request.operator.name
    if url is None:
        from pointserve.engine.first_call import execute_only_call
        from pointserve.ops import engine

        compiles = " (a first call compiles its kernels)" * (request.backend in ("auto", "numba"))
        with show_progress(f"Running {name}{compiles}"):
            return request.operator.build_result(execute_only_call(engine, request))

    from pointserve.client import Client

    with show_progress(f"Running {name} on the service"), Client(url, api_key=api_key) as client:
        return client.submit(request)


def fetch_served_operators(url: str, api_key: str | None) -> dict[str, list[str]]:
    """Return a service's operators, each with the backends that implement it."""
    from pointserve.client import Client

    with Client(url, api_key=api_key, timeout=_LIST_TIMEOUT_SECONDS, retry_for=0) as client:
        return client.list_operators()
