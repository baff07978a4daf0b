"""How many threads an in-process call uses."""

import os
import sys
from functools import cache
from numbers import Integral

from pointserve.core.errors import InputError, quote_value
from pointserve.core.machine import get_cpu_count

# The argument of the last `set_num_threads`, and the id of the process that called it.
_explicit_setting: tuple[int, int] | None = None


def set_num_threads(count: int) -> None:
    """Set the number of threads that each later in-process call may use."""
    global _explicit_setting
    if not isinstance(count, Integral) or count < 1:
        detail = f"count is {quote_value(count)}; expected an integer >= 1"
        raise InputError(detail, field="count")
    _explicit_setting = int(count), os.getpid()


def get_num_threads() -> int:
    """Return the number of threads that an in-process call may use.

    The default is `POINTSERVE_THREADS`, else `OMP_NUM_THREADS`, else the usable cores. A torch
    DataLoader worker uses one, unless `POINTSERVE_THREADS` is set or it calls `set_num_threads`.
    """
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    is_worker = get_worker_info is not None and get_worker_info() is not None
    if _explicit_setting and (not is_worker or _explicit_setting[1] == os.getpid()):
        return _explicit_setting[0]
    return _get_default_thread_count(is_worker)


@cache
def _get_default_thread_count(is_worker: bool) -> int:
    if text := os.environ.get("POINTSERVE_THREADS"):
        if count := _parse_count(text):
            return count
        detail = f"POINTSERVE_THREADS is {quote_value(text)}; expected an integer >= 1"
        raise InputError(detail, field="POINTSERVE_THREADS")
    # OpenMP takes one count per nesting level, and ignores an invalid value.
    openmp_count = _parse_count(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])
    return 1 if is_worker else openmp_count or get_cpu_count()


def _parse_count(text: str) -> int:
    return int(text) if text.strip().isdecimal() else 0
