"""A real `pointserve serve` process on a loopback port."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

POINTSERVE = [sys.executable, "-m", "pointserve"]


@dataclass
class Server:
    url: str
    port: int
    process: subprocess.Popen
    log_file: Path

    @property
    def log(self):
        return self.log_file.read_text()

    def wait_for(self, path, timeout=600):
        deadline = time.monotonic() + timeout
        with httpx.Client(base_url=self.url) as http:
            while self.process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if http.get(path).is_success:
                        return
                time.sleep(0.02)
        raise AssertionError(f"{path} did not return 200. The server's log:\n{self.log}")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_server(*flags, env=None, wait_for="/readyz", program=POINTSERVE):
    port = find_free_port()
    command = [*program, "serve", "--port", str(port), *map(str, flags)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        try:
            server = Server(f"http://127.0.0.1:{port}", port, process, Path(log.name))
            server.wait_for(wait_for)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
