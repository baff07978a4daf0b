"""The list of the cache's entries that a complete warm-up used.

While all of them exist, a service is ready without loading any: a call loads its own kernels, in
milliseconds. So the time to readiness does not depend on the number of operators.
"""

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import numba
from numba.core.registry import cpu_target

import pointserve
from pointserve.kernels.numba.jit import cache
from pointserve.kernels.numba.jit.dispatcher import KERNELS

# The packages that determine the kernels' code, and the signatures that the examples reach.
_SOURCE_DIRECTORIES = ("core", "operators", "kernels/numba")


def is_cache_complete() -> bool:
    if not (path := _get_manifest_path()):
        return False
    try:
        entries = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    with suppress(OSError):
        os.utime(path.parent)  # Postpones its eviction.
    return all((path.parents[1] / entry).exists() for entry in entries)


def write_manifest() -> None:
    """Record the entries of all loaded kernels. A read-only or full disk is not an error."""
    if not (path := _get_manifest_path()):
        return
    entries = [
        str(entry.relative_to(path.parents[1]))
        for kernel in KERNELS
        for signature in kernel.signatures
        if (entry := kernel.get_entry_path(signature))
    ]
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(entries))
        cache.evict_old_versions(path.parent)


def _get_manifest_path() -> Path | None:
    if not (directory := cache.get_cache_directory()):
        return None
    cpu = cpu_target.target_context.codegen().magic_tuple()
    digest = hashlib.sha256(repr((cpu, numba.__version__, sys.version)).encode())
    for name in _SOURCE_DIRECTORIES:
        for file in sorted((Path(pointserve.__file__).parent / name).rglob("*.py")):
            digest.update(file.read_bytes())
    return directory / f"manifest-{digest.hexdigest()[:16]}" / "entries.json"
