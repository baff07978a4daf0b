"""Counts the memory accesses of Numba kernels, as a measure of work that does not depend on time.

With NUMBA_BOUNDSCHECK=1 every access has a bounds check, and `instrument_kernels` adds a counter to
each. As a program, this module runs a `pointserve` command that way, or a compiler worker.
"""

import ctypes
import sys
from contextlib import contextmanager

import numba
from llvmlite import binding, ir
from numba.core import cgutils

from pointserve.backends.warm_up import compiler_pool, compiler_worker
from pointserve.kernels.numba.jit import cache

IS_AVAILABLE = bool(numba.config.BOUNDSCHECK)

_SYMBOL = "pointserve_access_count"
# Negative while disabled, so that kernels on several threads do not contend for it.
_counter = ctypes.c_int64(-1)


def instrument_kernels():
    """Call this before any kernel module is imported."""
    emit_bounds_check, int64 = cgutils.do_boundscheck, ir.IntType(64)

    def emit_counted_bounds_check(context, builder, *args, **kwargs):
        counter = builder.module.globals.get(_SYMBOL)
        counter = counter or ir.GlobalVariable(builder.module, int64, _SYMBOL)
        count = builder.load(counter)
        with cgutils.if_unlikely(builder, builder.icmp_signed(">=", count, int64(0))):
            builder.store(builder.add(count, int64(1)), counter)
        emit_bounds_check(context, builder, *args, **kwargs)

    binding.add_symbol(_SYMBOL, ctypes.addressof(_counter))
    cgutils.do_boundscheck = emit_counted_bounds_check
    # Other processes do not define the symbol, so they must not load these kernels.
    if directory := cache.get_cache_directory():
        directory = directory.with_name("kernels-instrumented")
        directory.mkdir(mode=0o700, exist_ok=True)
        cache.get_cache_directory = lambda: directory
    compiler_pool.WORKER_COMMAND = [sys.executable, "-P", __file__]


@contextmanager
def count_accesses():
    """Yield a function that returns the accesses so far. The kernels must run on one thread."""
    _counter.value = 0
    try:
        yield lambda: _counter.value
    finally:
        _counter.value = -1


if __name__ == "__main__":
    from pointserve.cli import main

    instrument_kernels()
    if sys.argv[1:]:
        main()
    else:
        compiler_worker.main()
