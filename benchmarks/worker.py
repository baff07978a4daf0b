"""A worker process with its own interpreter, for libraries that do not install beside pointserve.

Requests and replies are pickles on the worker's standard input and output. This module, and those
that a worker imports, must run on Python 3.11.
"""

import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from benchmarks.agreement import DisagreementError

ROOT = Path(__file__).parents[1]


def find_peer_python() -> str:
    """Return POINTSERVE_PEER_PYTHON, else the interpreter in `.peers`, else this one."""
    default = ROOT / ".peers/bin/python"
    fallback = str(default) if default.exists() else sys.executable
    return os.environ.get("POINTSERVE_PEER_PYTHON", fallback)


class RemoteError(Exception):
    """A function raised in the worker. The message is its traceback."""


class Worker:
    def __init__(self, python: str, environment: Mapping[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            [python, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": "", **(environment or {})},
        )

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call a module-level function in the worker, and serve its calls of `pointserve.ops`."""
        requests, replies = self._process.stdin, self._process.stdout
        _send_message(requests, (function, arguments))
        while True:
            kind, value = pickle.load(replies)
            if kind == "result":
                return value
            if kind == "error":
                raise value
            name, args, kwargs = value
            _send_message(
                requests, getattr(import_module("pointserve.ops"), name)(*args, **kwargs).outputs
            )

    def close(self) -> None:
        """End the worker's input, so that it exits and stops any server that it started."""
        self._process.communicate()


class _LocalWorker:
    """Runs functions in this process."""

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return function(*arguments)


LOCAL_WORKER: Any = _LocalWorker()


def _send_message(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message, protocol=5))
    stream.flush()


class _RemoteOperators:
    """`pointserve.ops` in an interpreter without pointserve. The parent process runs each call."""

    def __init__(self, replies: IO[bytes]) -> None:
        self._replies = replies

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, name: str, /, *args: object, **kwargs: object) -> SimpleNamespace:
        _send_message(self._replies, ("call", (name, args, kwargs)))
        return SimpleNamespace(**pickle.load(sys.stdin.buffer))


def provide_pointserve_names(operators: object) -> None:
    """The peers' checks use `ops`, and the examples that they reproduce import `Pipeline`."""
    if not find_spec("pointserve"):
        sys.modules["pointserve"] = SimpleNamespace(ops=operators, Pipeline=None)


def serve() -> None:
    # Libraries print as they load, so standard output is redirected to standard error.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    provide_pointserve_names(_RemoteOperators(replies))
    while sys.stdin.buffer.peek():
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            _send_message(replies, ("result", function(*arguments)))
        except ImportError as error:
            _send_message(replies, ("error", ImportError(str(error), name=error.name)))
        except DisagreementError as error:
            _send_message(replies, ("error", error))
        except Exception:
            _send_message(replies, ("error", RemoteError(traceback.format_exc())))


if __name__ == "__main__":
    import_module("benchmarks.worker").serve()  # So that pickles name this module, not __main__.
