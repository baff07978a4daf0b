"""The callable that `@kernel` returns."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core.registry import CPUDispatcher

from pointserve.kernels.numba.jit import cache
from pointserve.kernels.numba.miss_handlers import notify_cache_miss

# Every kernel of the modules imported so far.
KERNELS: list["KernelDispatcher"] = []


class KernelDispatcher(CPUDispatcher):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], options: Any, compiler: type) -> None:
        super().__init__(function, targetoptions=options, pipeline_class=compiler)
        if cache.get_cache_directory():
            self._cache = cache.KernelCache(function)
        KERNELS.append(self)

    def get_entry_path(self, signature: Any) -> Path | None:
        """Return the cache's file for a tuple of argument types, or None if there is no cache."""
        if isinstance(self._cache, cache.KernelCache):
            return self._cache.get_entry_path(signature, self.targetctx)
        return None

    def _compile_for_args(self, *args: Any) -> Any:
        """Numba calls this, without its compiler lock, when no loaded signature matches `args`."""
        signature = tuple(map(self.typeof_pyval, args))
        path = self.get_entry_path(signature)
        if not (path and path.exists()):
            notify_cache_miss(self.py_func.__module__, signature, path)
        return super()._compile_for_args(*args)

    def _compilation_chain_init_hook(self) -> None:
        """Skip the search for Numba's extensions. The compiler repeats it if it has to run."""
