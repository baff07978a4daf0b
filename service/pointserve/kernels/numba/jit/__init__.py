"""How pointserve compiles with Numba: one policy for all kernels.

Kernels are serial and release the GIL; `Run.tiles` distributes them over threads. They allocate
nothing, which avoids Numba's reference counting, and never reorder or fuse float arithmetic
unless they request it with `simd.fma`.
"""

import os
from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from pointserve.kernels.numba.jit.compiler import HelperCompiler, KernelCompiler
from pointserve.kernels.numba.jit.dispatcher import KernelDispatcher

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_HELPER_OPTIONS = _OPTIONS | {
    "forceinline": True,
    "no_cpython_wrapper": True,
    "pipeline_class": HelperCompiler,
}

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would deadlock on the compiler lock.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls, on first use, and keep the code on disk."""
    if numba.config.DISABLE_JIT:
        return function
    return cast(F, KernelDispatcher(function, _OPTIONS | {"nopython": True}, KernelCompiler))


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a helper into each kernel that calls it."""
    return numba.njit(**_HELPER_OPTIONS)(function)


def register_inline(function: Callable[..., Any]) -> None:
    """Like `inline`, for a function that Python also calls uncompiled."""
    register_jitable(**_HELPER_OPTIONS)(function)
