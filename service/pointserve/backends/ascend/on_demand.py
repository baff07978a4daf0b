"""The in-process `ascend` backend, which starts its workers when a call first names it."""

import threading
from collections.abc import Mapping

from pointserve.backends.ascend.adapter import find_adapter
from pointserve.core.arrays import Array
from pointserve.core.backend import Backend
from pointserve.core.errors import InputError
from pointserve.core.operator import Call, Operator
from pointserve.core.run import Run


class AscendOnDemand(Backend):
    name = "ascend"
    priority = 100
    automatic = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._backend: Backend | None = None

    def implements(self, operator: Operator) -> bool:
        return find_adapter(operator) is not None

    def declines(self, call: Call, run: Run) -> str | None:
        backend = self._open_backend(run)
        return backend.unavailable() or backend.declines(call, run)

    def run(self, call: Call, run: Run) -> Mapping[str, Array]:
        return self._open_backend(run).run(call, run)

    def close(self) -> None:
        if self._backend:
            self._backend.close()

    def _open_backend(self, run: Run) -> Backend:
        from pydantic import ValidationError

        from pointserve.backends.ascend.backend import AscendBackend
        from pointserve.backends.settings import BackendSettings

        with self._lock:
            try:
                self._backend = self._backend or AscendBackend(BackendSettings())
            except ValidationError as error:
                first_error = error.errors()[0]
                raise InputError(
                    f"POINTSERVE_{first_error['loc'][0]}: ".upper() + first_error["msg"]
                ) from None
        self._backend.wait_until_open(run)
        return self._backend
