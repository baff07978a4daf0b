"""The exception classes of a failed call, each with its HTTP status."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class PointserveError(Exception):
    """A refused or failed call. `field` names the invalid input, and `step` its pipeline step."""

    status = 500
    code = "internal_error"
    step: str | None = None

    def __init__(self, detail: str, *, field: str | None = None, code: str | None = None) -> None:
        super().__init__(detail)
        self.field = field
        self.code = code or self.code


class InputError(PointserveError, ValueError):
    """A name, dtype, shape, value or attribute is wrong."""

    status = 422
    code = "bad_value"


class DecodeError(InputError):
    """The body, or a tensor in it, cannot be decoded."""

    status = 400
    code = "undecodable"


class MediaTypeError(InputError):
    """The content type is neither msgpack nor JSON."""

    status = 415
    code = "unsupported_media_type"


class UnknownOperatorError(InputError):
    """There is no operator of this name."""

    status = 404
    code = "unknown_operator"


class AuthError(PointserveError):
    """The service requires a key, and the request has none or a wrong one."""

    status = 401
    code = "unauthorized"


class BackendError(PointserveError):
    """The requested backend is unavailable, or cannot run this input."""

    status = 409
    code = "backend_declined"


class MissingKernelError(BackendError):
    """The backend has no kernel for a primitive that the call needs."""


class LimitError(PointserveError):
    """The body, a tensor, or the memory that the work would take exceeds its limit."""

    status = 413
    code = "too_large"


class DeviceMemoryError(LimitError):
    """A device is out of memory."""

    code = "memory_limit"


class WorkerError(PointserveError):
    """The backend failed during this request."""

    status = 502
    code = "worker_failed"


class BusyError(PointserveError):
    """The service is busy, warming up or shutting down."""

    status = 503
    code = "busy"


class DeadlineError(PointserveError):
    """The deadline passed, or the caller disconnected."""

    status = 504
    code = "deadline_exceeded"


class UnreachableError(PointserveError, ConnectionError):
    """A client cannot reach the service, or its connection fails repeatedly."""

    code = "unreachable"


def quote_value(value: object) -> str:
    """Format a caller's value for a message, escaped and of bounded length."""
    formatter = reprlib.Repr()
    formatter.maxstring = 80
    return formatter.repr(value)


def describe_unknown(kind: str, name: object, known: Collection[str]) -> str:
    """Return a message that suggests the closest match to `name` in `known`, or lists them all."""
    nearest = difflib.get_close_matches(str(name)[:80], known, n=1, cutoff=0.5)
    listed = ", ".join(sorted(known)[:50]) or "none"
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {listed}"
    return f"unknown {kind} {quote_value(name)}; {hint}"


def check_known(kind: str, name: object, known: Collection[str], field: str | None = None) -> None:
    """Refuse a name that is not among `known`."""
    if name not in known:
        detail = describe_unknown(kind, name, known)
        raise InputError(detail, field=field or str(name)[:80], code="unknown_name")


def add_step_name(error: PointserveError, step_name: str | None) -> None:
    """Add a pipeline step's name to an error that does not have one yet."""
    if step_name is not None and error.step is None:
        error.args = (f"step {quote_value(step_name)}: {error}",)
        error.step = step_name[:64]


@contextmanager
def annotate_step_errors(step_name: str | None) -> Iterator[None]:
    """Apply `add_step_name` to any error from the block."""
    try:
        yield
    except PointserveError as error:
        add_step_name(error, step_name)
        raise
