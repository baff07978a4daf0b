"""`pointserve compile`: fill the kernel cache ahead of time."""

import os
from time import perf_counter
from typing import Annotated

import typer

from pointserve.cli.terminal import show_progress
from pointserve.core.errors import PointserveError


def run_command(
    jobs: Annotated[
        int | None,
        typer.Option("--jobs", "-j", min=1, help="Compiler processes. Default: the usable cores."),
    ] = None,
) -> None:
    from pointserve.backends.warm_up.examples import compile_all_kernels
    from pointserve.backends.warm_up.manifest import is_cache_complete
    from pointserve.core.machine import get_cpu_count
    from pointserve.kernels.numba.jit.cache import get_cache_directory

    start_time, directory = perf_counter(), get_cache_directory()
    if not (directory and (os.access(directory, os.W_OK) or is_cache_complete())):
        raise PointserveError(
            "there is no usable kernel cache; "
            "set POINTSERVE_CACHE_DIR to a directory that only this user can write"
        )
    with show_progress("Compiling the kernels") as progress:
        compile_all_kernels(jobs or get_cpu_count(), progress.update)
    if not is_cache_complete():
        raise PointserveError(f"some kernels could not be written to {directory}")
    print(f"All kernels are in {directory} ({perf_counter() - start_time:.1f} s)")
