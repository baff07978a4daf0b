"""The backends, and the classes that a plug-in imports."""

from typing import TYPE_CHECKING

from pointserve.backends.kernel_backend import NumbaBackend, NumpyBackend
from pointserve.core.backend import Backend
from pointserve.core.operator import Call, Operator
from pointserve.core.run import Run

if TYPE_CHECKING:
    from pointserve.backends.settings import BackendSettings

__all__ = [
    "Backend",
    "Call",
    "Operator",
    "Run",
    "create_cpu_backends",
    "create_library_backends",
    "create_service_backends",
]


def create_cpu_backends(*, lazy_compile: bool = False) -> list[Backend]:
    return [NumbaBackend(lazy_compile=lazy_compile), NumpyBackend()]


def create_library_backends() -> list[Backend]:
    """Create the in-process backends. An NPU or GPU is opened only when a call names it."""
    from pointserve.backends.ascend.on_demand import AscendOnDemand

    return _create_backends(AscendOnDemand(), None)


def create_service_backends(settings: "BackendSettings") -> list[Backend]:
    """Create the service's backends. The NPU workers start immediately, and `auto` uses them."""
    from pointserve.backends.ascend.backend import AscendBackend

    return _create_backends(AscendBackend(settings), settings)


def _create_backends(ascend: Backend, settings: "BackendSettings | None") -> list[Backend]:
    from pointserve.backends.cuda import CudaBackend
    from pointserve.backends.plugins import load_plugins

    cpu_backends = create_cpu_backends(lazy_compile=bool(settings and settings.lazy_compile))
    built_in = [ascend, CudaBackend(settings), *cpu_backends]
    return built_in + load_plugins([backend.name for backend in built_in])
