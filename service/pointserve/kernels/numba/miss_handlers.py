"""Intercepting the calls of kernels that are not in the cache. This module imports no Numba."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple


class CacheMiss(NamedTuple):
    """A kernel's module, the types of its arguments, and its file if there is a cache."""

    module_name: str
    signature: tuple[Any, ...]
    entry_path: Path | None


_handlers: list[Callable[[CacheMiss], None]] = []


@contextmanager
def handle_cache_misses(handler: Callable[[CacheMiss], None]) -> Iterator[None]:
    """Call `handler` on any thread that is about to compile a kernel.

    If it writes the entry, the thread loads that. If it raises, the kernel's call raises.
    """
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)


def notify_cache_miss(module_name: str, signature: Any, entry_path: Path | None) -> None:
    for handler in _handlers.copy():
        handler(CacheMiss(module_name, signature, entry_path))
