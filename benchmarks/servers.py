"""Server processes on free loopback ports."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import httpx

from pointserve import Client

POINTSERVE = ("pointserve", "serve")
PLAIN_SERVICE = ("uvicorn", "benchmarks.plain_service:app", "--no-access-log")


class Server:
    def __init__(self, command: tuple[str, ...], env: dict[str, str], log: IO[bytes]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self._log = f"http://127.0.0.1:{port}", log
        # Settings left in the caller's environment are not the defaults that are to be timed.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("POINTSERVE_") or name == "POINTSERVE_CACHE_DIR"
        }
        self._start_time = time.perf_counter()
        self.process = subprocess.Popen(
            [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", str(port)],
            cwd=Path(__file__).parents[1],
            env=inherited | env,
            stdout=log,
            stderr=log,
        )

    @property
    def uptime(self) -> float:
        """Seconds since the process was started."""
        return time.perf_counter() - self._start_time

    def wait_for(self, path: str) -> None:
        with httpx.Client(base_url=self.url) as http:
            while self.process.poll() is None and self.uptime < 900:
                with suppress(httpx.TransportError):
                    if http.get(path).is_success:
                        return
                time.sleep(0.03)
        self._log.seek(0)
        raise RuntimeError(f"{path} never responded. The log:\n{self._log.read().decode()}")


@contextmanager
def run_server(command: tuple[str, ...], ready_path: str, **env: str) -> Iterator[Server]:
    """Run a server during the `with` block, which starts once `ready_path` responds."""
    with tempfile.TemporaryFile() as log:
        server = Server(command, env, log)
        try:
            server.wait_for(ready_path)
            yield server
        finally:
            server.process.kill()
            server.process.wait()


@cache
def connect_until_exit() -> Client:
    """Start a service that runs until this process exits, and return its client."""
    stack = ExitStack()
    atexit.register(stack.close)
    return Client(stack.enter_context(run_server(POINTSERVE, ready_path="/readyz")).url)
