"""Conversion between exceptions and problem documents (RFC 9457)."""

from http import HTTPStatus

import msgspec

from pointserve.core.errors import AuthError, DeadlineError, InputError, PointserveError

MEDIA_TYPE = "application/problem+json"

_ERROR_TYPES_BY_STATUS = {
    error_type.status: error_type
    for error_type in (*PointserveError.__subclasses__(), *InputError.__subclasses__())
} | {403: AuthError, 408: DeadlineError, 500: PointserveError}


class Problem(msgspec.Struct, omit_defaults=True):
    """An error. `code` is stable, `field` names the invalid input, and `step` its pipeline step."""

    status: int
    title: str
    detail: str
    code: str
    field: str | None = None
    step: str | None = None


def write_problem(error: PointserveError) -> bytes:
    title = HTTPStatus(error.status).phrase
    problem = Problem(error.status, title, str(error), error.code, error.field, error.step)
    return msgspec.json.encode(problem)


def read_problem(status: int, body: bytes) -> PointserveError:
    """Return the exception for an error response, from the service or from a proxy."""
    error_type = _ERROR_TYPES_BY_STATUS.get(status, PointserveError)
    try:
        problem = msgspec.json.decode(body, type=Problem)
    except (msgspec.DecodeError, ValueError):
        error = error_type(f"the server answered {status}: {body[:200]!r}")
    else:
        error = error_type(problem.detail, field=problem.field, code=problem.code)
        error.step = problem.step
    error.status = status
    return error
