"""One log line per request, and the Prometheus metrics. Neither contains tensor data."""

import logging
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

log = logging.getLogger("pointserve.requests")

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_REQUEST_ID_PATTERN = re.compile(rb"[A-Za-z0-9._:-]{1,128}")
_DURATION_BUCKETS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    100,
    300,
)


@dataclass(slots=True)
class RequestContext:
    """One request's metadata. Only `path` and `headers` contain unvalidated text."""

    method: str
    path: str
    headers: dict[bytes, bytes]
    id: bytes = field(init=False)
    start_time: float = field(default_factory=perf_counter)
    body_end_time: float = 0.0
    operator: str = "none"
    backend: str = "none"
    status: int = 0
    code: str = "ok"
    request_size: int = 0
    response_size: int = 0

    def __post_init__(self) -> None:
        client_id = self.headers.get(b"x-request-id", b"")
        self.id = (
            client_id if _REQUEST_ID_PATTERN.fullmatch(client_id) else secrets.token_hex(8).encode()
        )


class Telemetry:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        requests = Counter(
            "pointserve_requests",
            "Completed requests.",
            ["operator", "backend", "status"],
            registry=self.registry,
        )
        seconds = Histogram(
            "pointserve_request_seconds",
            "Time from a request's headers to the end of its reply.",
            ["operator", "backend"],
            buckets=_DURATION_BUCKETS,
            registry=self.registry,
        )
        self._get_request_counter, self._get_duration_histogram = (
            cache(requests.labels),
            cache(seconds.labels),
        )

    def add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        Gauge(f"pointserve_{name}", description, registry=self.registry).set_function(get_value)

    def record_request(self, context: RequestContext) -> None:
        seconds = perf_counter() - context.start_time
        self._get_request_counter(context.operator, context.backend, context.status).inc()
        self._get_duration_histogram(context.operator, context.backend).observe(seconds)
        log.info(
            "id=%s method=%s path=%a status=%d code=%s operator=%s backend=%s in=%d out=%d ms=%.1f",
            context.id.decode(),
            context.method[:20],
            context.path[:100],
            context.status,
            context.code,
            context.operator,
            context.backend,
            context.request_size,
            context.response_size,
            seconds * 1e3,
        )
