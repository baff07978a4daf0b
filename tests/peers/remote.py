"""Running a function in the peers' interpreter, which has torch, mmcv and spconv."""

import atexit
import inspect
import textwrap
from functools import cache, wraps

import pytest

from benchmarks.peers.registry import run_source
from benchmarks.worker import Worker, find_peer_python


@cache
def _get_worker():
    # One thread, since spconv has a data race on a CPU.
    worker = Worker(find_peer_python(), {"OMP_NUM_THREADS": "1"})
    atexit.register(worker.close)
    return worker


def in_peer_process(function):
    """Run a self-contained function there. It imports what it uses, apart from `np`.

    Arrays arrive as tensors, and tensors return as arrays. A missing library skips the test.
    """
    source = textwrap.dedent(inspect.getsource(function)).partition("\n")[2]

    @wraps(function)
    def call(*args, **kwargs):
        try:
            return _get_worker().call(run_source, source, function.__name__, args, kwargs)
        except ImportError as error:
            pytest.skip(f"the peers' interpreter lacks {error.name}")

    return call


@in_peer_process
def call_peer(path, /, *args, **kwargs):
    """Call a peer's function, such as "mmcv.ops.box_iou_rotated"."""
    from pkgutil import resolve_name

    return resolve_name(":".join(path.rsplit(".", 1)))(*args, **kwargs)
