"""The argument checks of pybind11 and the device, and fault injection."""

import ctypes
import functools
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch_npu import NpuTensor, state


def inject_fault(name):
    path = Path(os.environ["STANDIN_FAULTS"])
    faults = json.loads(path.read_text())
    fault = faults.get(name, None if name == "import" else faults.get("*"))
    if fault:
        path.with_suffix(".reached").touch()
    if fault == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "hang":
        ctypes.PyDLL(None).sleep(600)  # With the GIL held, as in a driver call.
    elif fault == "slow":
        state.busy_until = time.monotonic() + 0.5  # The call itself returns immediately.
    elif fault == "corrupt_channel":
        os.write(int(sys.argv[1]), b"not a valid message")
    elif fault == "missing_library":
        cause = ImportError("libhccl.so: cannot open shared object file")
        raise RuntimeError("Failed to load the backend extension: torch_npu") from cause
    elif fault in ("raise", "poison"):
        state.poisoned = fault == "poison"
        raise RuntimeError(f"{name} failed")
    return fault


def wrap_binding(function):
    """Accept device tensors by position, and pass `function` NumPy views of them."""

    @functools.wraps(function)
    def call(*arguments):
        fault = inject_fault(function.__name__)
        result = function(*map(_to_array, arguments))
        results = list(result) if isinstance(result, tuple) else [result]
        if fault == "off_by_one":
            results[0] = results[0] + 1
        elif fault == "zeros":
            results[0] = results[0] * 0
        elif fault == "wrong_shape":
            results[0] = results[0][1:]
        tensors = tuple(map(_to_tensor, results))
        return tensors if isinstance(result, tuple) else tensors[0]

    return call


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _to_array(value):
    if not isinstance(value, torch.Tensor):
        return value
    require(isinstance(value, NpuTensor), "expected a tensor on the NPU")
    array = value.as_subclass(torch.Tensor).numpy()
    require(array.dtype in (np.float32, np.int32, np.uint8), f"{array.dtype} is not supported")
    require(array.size, "a tensor is empty")
    return array


def _to_tensor(value):
    if not isinstance(value, np.ndarray):
        return value
    return torch.from_numpy(value).as_subclass(NpuTensor)
