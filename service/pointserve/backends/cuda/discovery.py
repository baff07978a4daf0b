"""Detecting GPUs without importing torch."""

import ctypes
import os


def count_visible_gpus() -> int:
    """Return the number of GPUs that the driver exposes to this process."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def is_interpreter_requested() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
