"""Engines whose workers run on the stand-in, or with POINTSERVE_TEST_NPU=1 on real NPUs."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from pointserve.backends import create_service_backends
from pointserve.backends.settings import BackendSettings
from pointserve.engine import Engine
from pointserve.interface.functions import build_request
from pointserve.operators import OPERATORS

ON_HARDWARE = bool(os.environ.get("POINTSERVE_TEST_NPU"))
STANDIN = Path(__file__).with_name("standin")


class StandIn:
    """The environment that makes a worker load the stand-in, and its injected faults."""

    def __init__(self, directory, real_torch=False, interpreter=None):
        self._faults = directory / "faults.json"
        self.set_faults({})
        paths = [STANDIN / "device", *[STANDIN / "minimal_torch"] * (not real_torch)]
        # Only the worker may see a stand-in for torch, and it must not need pointserve installed.
        self.python = directory / "python"
        self.python.write_text(
            f"#!/bin/sh\nexport PYTHONPATH='{os.pathsep.join(map(str, paths))}'\n"
            f"export STANDIN_FAULTS='{self._faults}' OPENBLAS_NUM_THREADS=1\n"
            f"exec '{interpreter or BackendSettings().ascend_python}' \"$@\"\n"
        )
        self.python.chmod(0o700)
        self.settings = {"ascend_devices": "0", "ascend_python": str(self.python)}
        self.env = {f"POINTSERVE_{name.upper()}": value for name, value in self.settings.items()}

    def set_faults(self, faults):
        self._faults.with_suffix(".reached").unlink(missing_ok=True)
        self._faults.with_suffix(".new").write_text(json.dumps(faults))
        self._faults.with_suffix(".new").replace(self._faults)

    def is_fault_triggered(self):
        return self._faults.with_suffix(".reached").exists()


@contextmanager
def start_npu_engine(**settings):
    engine = Engine(create_service_backends(BackendSettings(**settings)), threads=1)
    try:
        get_ascend_backend(engine).wait_until_open(engine.start_run())
        yield engine
    finally:
        engine.close()


def get_ascend_backend(engine):
    return engine.router.backends["ascend"]


def make_request(name, backend="auto", soc=None, **arguments):
    return build_request(OPERATORS[name], (), {**arguments, "backend": backend, "soc": soc})


def execute_call(engine, name, backend="auto", soc=None, **arguments):
    return engine.execute(make_request(name, backend, soc, **arguments), engine.start_run())


def are_outputs_close(outputs, reference):
    """Compare indices exactly, and floats within the rounding error of float32 sums."""
    if outputs.keys() != reference.keys():
        return False
    for name, value in reference.items():
        actual, expected = np.asarray(outputs[name]), np.asarray(value)
        tolerance = {"float32": 1e-4, "float16": 2e-3}.get(expected.dtype.name, 0)
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return False
        if not np.allclose(actual, expected, tolerance, tolerance, equal_nan=True):
            return False
    return True


def list_workers(parent=None):
    """Return the running workers that the process `parent` started."""
    children = psutil.Process(parent).children()
    return [c for c in children if is_running(c) and any("boot.py" in part for part in c.cmdline())]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
