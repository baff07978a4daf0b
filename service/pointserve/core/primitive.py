"""Primitives, the only code that reads array values, and the registry of their kernels."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import update_wrapper
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Concatenate

from pointserve.core.errors import MissingKernelError

if TYPE_CHECKING:
    from pointserve.core.run import Run

# The kernel set of the specifications.
REFERENCE_KERNEL_SET = "numpy"

# Families import each other's kernel modules, so two threads that load different ones can deadlock.
import_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=import_lock.acquire,
        after_in_parent=import_lock.release,
        after_in_child=import_lock.release,
    )

type Kernel[**P, T] = Callable[Concatenate[Run, P], T]


class Primitive[**P, T]:
    """Decorates the NumPy specification of a computation, in a family's package.

    A call runs the kernel that the run's `KernelTable` selects.
    """

    def __init__(self, reference: Kernel[P, T]) -> None:
        self.name = reference.__name__
        # The family in `pointserve.operators.<family>`, or the module in `pointserve.core`.
        self.family = reference.__module__.split(".")[2]
        self._kernels = {REFERENCE_KERNEL_SET: reference}
        update_wrapper(self, reference)

    def register(self, kernel_set: str) -> Callable[[Kernel[P, T]], Kernel[P, T]]:
        """Decorate this primitive's kernel in `pointserve.kernels.<kernel_set>.<family>`."""

        def add_kernel(kernel: Kernel[P, T]) -> Kernel[P, T]:
            self._kernels[kernel_set] = kernel
            return kernel

        return add_kernel

    def find_kernel(self, kernel_set: str) -> Kernel[P, T] | None:
        module = f"pointserve.kernels.{kernel_set}.{self.family}"
        if kernel_set != REFERENCE_KERNEL_SET:
            with import_lock:
                if find_spec(module):
                    import_module(module)
        return self._kernels.get(kernel_set)

    def __call__(self, run: Run, /, *args: P.args, **kwargs: P.kwargs) -> T:
        run.checkpoint()
        outer_kernel_set = run.kernel_set
        run.kernel_set, kernel = run.kernels[self]
        try:
            return kernel(run, *args, **kwargs)
        finally:
            run.kernel_set = outer_kernel_set

    def run_reference(self, run: Run, /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run the specification, for a host kernel that does not handle this input."""
        outer_kernel_set, run.kernel_set = run.kernel_set, REFERENCE_KERNEL_SET
        try:
            return self._kernels[REFERENCE_KERNEL_SET](run, *args, **kwargs)
        finally:
            run.kernel_set = outer_kernel_set


class KernelTable(dict[Primitive[..., Any], tuple[str, Callable[..., Any]]]):
    """Maps a primitive to the first of `kernel_sets` that implements it, and to that kernel."""

    def __init__(self, *kernel_sets: str) -> None:
        self.kernel_sets = kernel_sets

    def __missing__(self, primitive: Primitive[..., Any]) -> tuple[str, Callable[..., Any]]:
        for kernel_set in self.kernel_sets:
            if kernel := primitive.find_kernel(kernel_set):
                return self.setdefault(primitive, (kernel_set, kernel))
        raise MissingKernelError(f"{primitive.name} has no {' or '.join(self.kernel_sets)} kernel")


NUMPY_KERNELS = KernelTable(REFERENCE_KERNEL_SET)
NUMBA_KERNELS = KernelTable("numba", REFERENCE_KERNEL_SET)
