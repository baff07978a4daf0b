"""Fast, exact point-cloud operators for LiDAR perception, in process or over HTTP."""

from importlib import import_module
from typing import TYPE_CHECKING

from pointserve.core.errors import (
    AuthError,
    BackendError,
    BusyError,
    DeadlineError,
    InputError,
    LimitError,
    PointserveError,
    UnreachableError,
    WorkerError,
)

if TYPE_CHECKING:
    from pointserve import ops, testing
    from pointserve.client import AsyncClient, Client
    from pointserve.core.thread_count import get_num_threads, set_num_threads
    from pointserve.interface.model import Model
    from pointserve.interface.pipeline import Pipeline
    from pointserve.io import read_points
    from pointserve.simulation import simulate_scan

__version__ = "0.1.0"
__all__ = [
    "AsyncClient",
    "AuthError",
    "BackendError",
    "BusyError",
    "Client",
    "DeadlineError",
    "InputError",
    "LimitError",
    "Model",
    "Pipeline",
    "PointserveError",
    "UnreachableError",
    "WorkerError",
    "get_num_threads",
    "ops",
    "read_points",
    "set_num_threads",
    "simulate_scan",
    "testing",
]

# Loaded on first use, so that a program imports only the libraries that it needs.
_LAZY_MODULES = {
    "AsyncClient": "client",
    "Client": "client",
    "Model": "interface.model",
    "Pipeline": "interface.pipeline",
    "get_num_threads": "core.thread_count",
    "read_points": "io",
    "set_num_threads": "core.thread_count",
    "simulate_scan": "simulation",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("ops", "testing"):
            return import_module(f"pointserve.{name}")
        if name in _LAZY_MODULES:
            return getattr(import_module(f"pointserve.{_LAZY_MODULES[name]}"), name)
        raise AttributeError(f"module 'pointserve' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
