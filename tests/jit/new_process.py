"""A process that has loaded no kernels, at a tenth of the cost of starting Python.

Each is forked from one that has loaded the compiler and nothing else.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

import numba
import numpy as np

import pointserve.operators


def call_in_new_process(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_call_tiny_kernel, *arguments).result()


def _call_tiny_kernel(directory, environment, setup_code, index):
    os.environ.update(environment)
    numba.config.reload_config()
    sys.dont_write_bytecode = True
    pointserve.operators.__path__.append(directory)
    exec(setup_code)
    kernel_function = import_module("pointserve.operators.tiny.kernels").answer
    try:
        value = kernel_function(np.zeros(2, np.int64)[:1], index)  # Index 1 is in the base array.
    except IndexError:
        value = "IndexError"
    return f"{value} {'loaded' if kernel_function.stats.cache_hits else 'compiled'}"


numba.njit(lambda: 0)()
