"""The part of a request that runs on a worker thread."""

import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from pointserve.core.arrays import Array
from pointserve.server.budget import ServiceRun
from pointserve.server.responses import BufferResponse


class BodyHandler(NamedTuple):
    """A function from a request's body (a writable uint8 array) to its response."""

    function: Callable[[Array, ServiceRun], BufferResponse]
    max_body_size: int
    # The thread that must run the function. By default, the body's size selects an executor.
    executor: ThreadPoolExecutor | None = None


class Job:
    """One call of a handler. It drops its reference to the body when it starts or is cancelled."""

    def __init__(self, handler: BodyHandler, body: Array, run: ServiceRun) -> None:
        self._function, self._run = handler.function, run
        self._body: Array | None = body

    def cancel(self) -> None:
        """Stop the handler at its next checkpoint."""
        self._run.cancel()
        self._body = None

    def __call__(self) -> BufferResponse:
        try:
            return self._call_handler()
        except BaseException as error:
            # The frames refer to arrays, often in a cycle that is collected much later.
            traceback.clear_frames(error.__traceback__)
            raise

    def _call_handler(self) -> BufferResponse:
        body, self._body = self._body, None
        self._run.checkpoint()
        assert body is not None  # Only a cancelled job has no body.
        response = self._function(body, self._run)
        self._run.release_memory(retained_size=response.size)
        return response
