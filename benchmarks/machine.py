"""The description of this machine that accompanies its figures."""

import platform
import re
from contextlib import suppress
from pathlib import Path

from benchmarks.timing import THREAD_COUNT


def describe_machine() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu_info = Path("/proc/cpuinfo").read_text()
        name = re.findall(r"model name\s*: (.*)", cpu_info)[0]
        name += " with AVX-512" if "avx512f" in cpu_info else " with AVX2" * ("avx2" in cpu_info)
    return f"{THREAD_COUNT} core{'s' * (THREAD_COUNT > 1)} ({name})"
