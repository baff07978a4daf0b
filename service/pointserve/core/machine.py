"""The cores and the memory of this process, under the limits of its control group."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil


def get_cpu_count(root: Path = Path("/")) -> int:
    """Return the cores that this process may use. `root` contains `proc` and `sys`."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [
        _read_integers(directory / "cpu.max")
        or _read_integers(directory / "cpu.cfs_quota_us", directory / "cpu.cfs_period_us")
        for directory in _list_cgroup_directories(root, "cpu")
    ]
    return min([affinity or 1, *(math.ceil(quota[0] / quota[1]) for quota in quotas if quota)])


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the bytes that this process may use."""
    limits = [
        limit
        for directory in _list_cgroup_directories(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        for limit in _read_integers(directory / name)
    ]
    return min([psutil.virtual_memory().total, *limits])


def _list_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, in v2 and v1: the lowest limit applies."""
    mounts = {"": root / "sys/fs/cgroup", controller: root / "sys/fs/cgroup" / controller}
    yield from mounts.values()
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for name in mounts.keys() & controllers.split(","):
            yield from (mounts[name] / ancestor for ancestor in (group, *group.parents))


def _read_integers(*files: Path) -> list[int]:
    """Return the limits in cgroup files, or none if a file is absent or holds "max" or -1."""
    words = [word for file in files for word in _read_text(file).split() or ["max"]]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _read_text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
