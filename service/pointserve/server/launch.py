"""Starting and stopping the app on uvicorn."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType

import uvicorn

from pointserve.server.allocator import tune_allocator
from pointserve.server.app import create_app
from pointserve.server.connection import HttpProtocol
from pointserve.server.service import Service
from pointserve.server.settings import Settings

# After the drain: the time to flush responses, and then for threads to reach a checkpoint.
_FLUSH_SECONDS, _EXIT_SECONDS = 1, 3

log = logging.getLogger("pointserve")


class _DrainingServer(uvicorn.Server):
    """On shutdown, keeps listening but reports not ready until the in-flight requests complete."""

    def __init__(self, settings: Settings, after_drain: Callable[[], None] = lambda: None) -> None:
        self._after_drain = after_drain
        self._app, self._drain_timeout = create_app(settings), settings.drain_timeout
        config = uvicorn.Config(
            self._app,
            settings.host,
            settings.port,
            http=HttpProtocol,
            ws="none",
            lifespan="on",
            log_config=None,
            log_level=settings.log_level,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.stall_timeout,  # type: ignore[arg-type]
            timeout_graceful_shutdown=_FLUSH_SECONDS,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start the shutdown. Unlike uvicorn's handler, do not re-raise the signal afterwards."""
        if self.should_exit and sig == signal.SIGINT:
            self._drain_timeout = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service: Service = self._app.state.service
        service.is_draining, start_time = True, monotonic()
        if service.queue.request_count:
            log.info("finishing %d requests; Ctrl+C stops them", service.queue.request_count)
        while service.queue.request_count and monotonic() - start_time < self._drain_timeout:
            await asyncio.sleep(0.02)
        self._after_drain()
        await super().shutdown(sockets)


def serve(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM."""
    tune_allocator()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # A thread that is compiling a kernel cannot be stopped, and Python would wait for it.
    exit_timer = threading.Timer(_FLUSH_SECONDS + _EXIT_SECONDS, os._exit, [0])
    exit_timer.daemon = True
    _DrainingServer(settings, after_drain=exit_timer.start).run()


@contextmanager
def run_private_service() -> Iterator[str]:
    """Run a service in this process on a free loopback port, and yield its URL."""
    settings = Settings(
        host="127.0.0.1",
        api_key=None,
        generate_api_key=False,
        log_level="warning",
        lazy_compile=True,
    )
    server = _DrainingServer(settings)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
