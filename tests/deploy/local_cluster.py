"""A real `pointserve cluster` process with a local Ray cluster under it."""

import os
import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.server import POINTSERVE, find_free_port

COMMAND = [*POINTSERVE, "cluster"]
KEY = "the-cluster-key"
_STRACE = ["strace", "--follow-forks", "--seccomp-bpf", "-s0", "-e", "connect,bind,sendto,sendmsg"]


@dataclass
class Cluster:
    url: str
    env: dict[str, str]
    process: subprocess.Popen
    directory: Path
    is_traced: bool

    @property
    def log(self):
        return (self.directory / "log").read_text()

    @property
    def trace(self):
        return (self.directory / "trace").read_text()

    @property
    def command_process(self):
        process = psutil.Process(self.process.pid)
        return process.children()[0] if self.is_traced else process

    def find_processes(self, title=""):
        """Return the command's descendants whose process title starts with `title`."""
        matches = []
        for child in self.command_process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if (arguments := child.cmdline()) and arguments[0].startswith(title):
                    matches.append(child)
        return matches

    def find_replicas(self):
        return self.find_processes("ray::ServeReplica")

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.1)


def _can_trace():
    probe = [*_STRACE, "true"]
    return (
        bool(shutil.which("strace")) and not subprocess.run(probe, capture_output=True).returncode
    )


@contextmanager
def run_cluster(*flags):
    """Run a cluster, under strace if available, to record every address that it uses."""
    port, is_traced = find_free_port(), _can_trace()
    # Not pytest's tmp_path, whose path is too long for Ray's Unix sockets.
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w") as log:
        env = os.environ | {
            "POINTSERVE_API_KEY": KEY,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "POINTSERVE_DRAIN_TIMEOUT": "300",
            "RAY_TMPDIR": name,
            "RAY_worker_niceness": "0",  # By default, any other load starves Ray's workers.
        }
        tracer = [*_STRACE, "-o", f"{name}/trace"] if is_traced else []
        command = [*tracer, *COMMAND, "--port", str(port), *map(str, flags)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        cluster = Cluster(f"http://127.0.0.1:{port}", env, process, Path(name), is_traced)
        try:
            cluster.wait_until(lambda: "pointserve is ready" in cluster.log, timeout=900)
            yield cluster
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
            process.wait()
