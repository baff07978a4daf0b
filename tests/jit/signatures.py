"""Prints the kernels' signatures after warm-up, and again after running every workload."""

import json
import pkgutil
from importlib import import_module

import numpy as np

import pointserve.kernels.numba
from pointserve.backends.warm_up.examples import compile_all_kernels
from pointserve.kernels.numba.jit.dispatcher import KERNELS
from pointserve.operators import OPERATORS
from tests.operators.draw import cast, make_read_only
from tests.operators.harness import run_with_settings
from tests.operators.workloads import get_calls
from tests.operators.workloads.scenes import SCENES


def get_compiled_signatures():
    """Return the compiled signatures of each `@kernel`."""
    package = pointserve.kernels.numba
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)
    signatures = {}
    for kernel in KERNELS:  # A factory's kernels share a name.
        name = f"{kernel.__module__}.{kernel.__qualname__}"
        signatures.setdefault(name, []).extend(map(str, kernel.signatures))
    return signatures


def convert_floats(dtype, arguments):
    floats = [key for key, value in arguments.items() if np.asarray(value).dtype.kind == "f"]
    arrays = [key for key in floats if isinstance(arguments[key], np.ndarray)]
    return arguments | {key: make_read_only(cast(arguments[key], dtype)) for key in arrays}


def run_workloads():
    for scene_name in SCENES:
        for name in OPERATORS:
            for arguments in get_calls(scene_name, name):
                for dtype in np.float32, np.float64:
                    run_with_settings(name, convert_floats(dtype, arguments), "numba")


if __name__ == "__main__":
    compile_all_kernels(2, lambda *_: None)
    after_warm_up = get_compiled_signatures()
    run_workloads()
    print(json.dumps({"warm-up": after_warm_up, "workloads": get_compiled_signatures()}))
