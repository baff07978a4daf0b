"""Compiling the Numba kernels ahead of their first use, on all cores.

compiler_pool.py    runs calls on threads, and compiles their kernels in worker processes
compiler_worker.py  such a process
examples.py         the calls that together reach every kernel
manifest.py         the record that the cache is complete, which makes a later warm-up immediate
"""
