"""A process that compiles kernels into the cache.

It reads one pickled `CacheMiss` at a time from standard input, and writes one byte when it is done.
"""

import gc
import os
import pickle
import signal
import sys
from importlib import import_module

# The compiler allocates millions of objects, and few of them become garbage in cycles.
_GC_THRESHOLD = 200_000


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides when to stop.
    gc.set_threshold(_GC_THRESHOLD)
    # Numba's debug options print to standard output.
    replies, sys.stdout = sys.stdout.fileno(), sys.stderr
    # If SciPy is installed, Numba imports it for linear algebra, which no kernel uses.
    sys.modules["scipy"] = None  # type: ignore[assignment]
    from pointserve.kernels.numba.jit.dispatcher import KERNELS

    while True:
        try:
            miss = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        import_module(miss.module_name)
        for kernel in KERNELS:
            if kernel.get_entry_path(miss.signature) == miss.entry_path:
                kernel.compile(miss.signature)
        os.write(replies, b".")


if __name__ == "__main__":
    main()
