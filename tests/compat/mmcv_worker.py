"""A process with the drop-in modules, shared by a test module since mmcv is slow to import."""

import os
import sys
from functools import cache, wraps
from importlib import import_module

import pointserve.compat
from benchmarks.worker import Worker


@cache
def get_worker():
    worker = Worker(sys.executable, {"PYTHONPATH": os.environ.get("PYTHONPATH", "")})
    worker.call(pointserve.compat.install)
    return worker


def stop_worker():
    if get_worker.cache_info().currsize:
        get_worker().close()
        get_worker.cache_clear()


def _run_test(module_name, test_name, arguments):
    import torch

    torch.manual_seed(0)
    getattr(import_module(module_name), test_name).__wrapped__(**arguments)


def run_in_worker(test):
    """Run `test` in the worker. It imports mmcv itself, and its arguments must be picklable."""

    @wraps(test)
    def call_test(**arguments):
        get_worker().call(_run_test, test.__module__, test.__name__, arguments)

    return call_test
