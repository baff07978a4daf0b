"""The on-disk cache of compiled kernels.

Numba's `cache=True` fails when no directory is writable, serves stale code after a helper in
another file changes, and loads corrupt files. Entries are pickles, so the directory must not be
writable by another user.
"""

import hashlib
import inspect
import os
import pickle
import shutil
import stat
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching, serialize
from numba.core.runtime import rtsys

# Several installed versions may share the cache, so a module's other versions are not all evicted.
MAX_VERSIONS_PER_MODULE = 8
MAX_IDLE_SECONDS = 30 * 24 * 3600

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@cache
def get_cache_directory() -> Path | None:
    """Return the directory for compiled kernels, or None if no safe one is available."""
    base = os.environ.get("POINTSERVE_CACHE_DIR") or platformdirs.user_cache_dir("pointserve")
    directory = Path(base) / ("kernels-bounds-checked" if numba.config.BOUNDSCHECK else "kernels")
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError:
        return None
    if not hasattr(os, "getuid"):
        return directory
    is_trusted = status.st_uid in (0, os.getuid())
    return directory if is_trusted and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else None


@cache
def compute_source_hash(module_name: str) -> str:
    """Hash a module and all code that its kernels may inline."""
    modules = sorted(_collect_dependencies(module_name, set()))
    files = [Path(inspect.getfile(sys.modules[name])) for name in modules]
    digest = hashlib.sha256()
    for file in [*files, *sorted(Path(__file__).parent.glob("*.py"))]:
        digest.update(file.read_bytes())
    for name in modules:  # An imported number does not record its module.
        constants = vars(sys.modules[name]).items()
        digest.update(repr([item for item in constants if _is_numeric(item[1])]).encode())
    return digest.hexdigest()[:16]


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if type(value) is tuple else type(value) in (int, float)


def _collect_dependencies(module_name: str, found: set[str]) -> set[str]:
    """Add a module, and transitively the operator and kernel modules that it imports from."""
    if module_name not in found:
        found.add(module_name)
        for value in list(vars(sys.modules[module_name]).values()):
            # A package's attributes depend on which submodules have been imported so far.
            if inspect.ismodule(value):
                source = "" if hasattr(value, "__path__") else value.__name__
            else:
                source = str(getattr(value, "__module__", ""))
            if source.startswith(("pointserve.operators.", "pointserve.kernels.")):
                _collect_dependencies(source, found)
    return found


def evict_old_versions(directory: Path) -> None:
    """Delete idle directories beside `directory`, and its module's least recently used ones."""
    module = directory.name.rpartition("-")[0]
    last_use = {path: path.stat().st_mtime for path in directory.parent.iterdir()}
    versions = sorted(directory.parent.glob(f"{module}-*"), key=lambda path: -last_use.get(path, 0))
    idle = [path for path in last_use if time.time() - last_use[path] > MAX_IDLE_SECONDS]
    for path in {*idle, *versions[MAX_VERSIONS_PER_MODULE:]} - {directory}:
        shutil.rmtree(path, ignore_errors=True)


class _EntryStore:
    """One file per signature, holding a checksum, the key and the code.

    There is no shared index, so processes that save different signatures cannot conflict.
    """

    def __init__(self, directory: Path, prefix: str) -> None:
        self._directory, self._prefix = directory, prefix

    def load(self, key: Any) -> Any:
        try:
            content = self.get_path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() != checksum:
            return None
        with suppress(OSError):
            os.utime(self._directory)
        stored_key, data = pickle.loads(payload)
        return data if stored_key == key else None

    def save(self, key: Any, data: Any) -> None:
        payload = serialize.dumps((key, data))
        with tempfile.TemporaryDirectory(dir=self._directory) as staging_directory:
            staged = Path(staging_directory, "entry")
            staged.write_bytes(hashlib.sha256(payload).digest() + payload)
            staged.replace(self.get_path(key))
        evict_old_versions(self._directory)

    def get_path(self, key: Any) -> Path:
        key_hash = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return self._directory / f"{self._prefix}.{key_hash}.nbc"


class _Locator(caching._CacheLocator):  # type: ignore[misc]
    def __init__(self, function: Any, file: str) -> None:
        self._function = function
        self._py_file = file

    @classmethod
    def from_function(cls, function: Any, file: str) -> "_Locator":
        return cls(function, file)

    def get_cache_path(self) -> str:
        return f"{get_cache_directory()}/{self._function.__module__}-{self.get_source_stamp()}"

    def get_source_stamp(self) -> str:
        return compute_source_hash(self._function.__module__)

    def get_disambiguator(self) -> str:
        return numba.__version__


class _Serializer(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Serializer

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _EntryStore(Path(self.cache_path), self._impl.filename_base)

    def get_entry_path(self, signature: Any, context: Any) -> Path:
        return self._cache_file.get_path(self._index_key(signature, context.codegen()))

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's method first imports all its registries and SciPy, which only compiling needs.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # On a read-only or full disk, the next process compiles again.
        with suppress(OSError):
            super().save_overload(signature, compiled)
