"""What the library does to the process that imports it: threads, and the allocator."""

import os
import platform
import subprocess
import sys

import pytest

import pointserve
from pointserve.core.machine import get_cpu_count


def run_program(source, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.endswith("_THREADS")}
    command = [sys.executable, "-c", source]
    return subprocess.check_output(command, env=inherited | variables, text=True).split()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, get_cpu_count()),
        ({"OMP_NUM_THREADS": "3,1"}, 3),
        ({"OMP_NUM_THREADS": "3", "POINTSERVE_THREADS": "5"}, 5),
    ],
)
def test_the_default_thread_count(variables, expected):
    source = "import pointserve; print(pointserve.get_num_threads())"
    assert run_program(source, **variables) == [str(expected)]


def test_set_num_threads_applies_to_later_calls():
    source = """
import threading, pointserve
for count in 1, 4:
    pointserve.set_num_threads(count)
    barrier, run = threading.Barrier(count), pointserve.ops.engine.start_run()
    run.tiles("work", 4, 1, lambda *_: barrier.wait(60))
    print(pointserve.get_num_threads(), run.collect_tiling().cores)
"""
    assert run_program(source) == ["1", "1", "4", "4"]


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_an_invalid_thread_count_is_refused(count):
    with pytest.raises(pointserve.InputError, match="expected an integer >= 1"):
        pointserve.set_num_threads(count)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tests glibc's allocator")
def test_importing_the_operators_leaves_the_allocator_unchanged():
    source = """
import numpy as np, psutil
import pointserve.ops
before = psutil.Process().memory_info().rss
blocks = [np.ones(16 << 20, np.uint8) for _ in range(10)]
del blocks[:-1]
print((psutil.Process().memory_info().rss - before) >> 20)
"""
    [retained_mib] = run_program(source)
    assert int(retained_mib) < 32


def test_a_large_result_is_reused_only_after_all_its_views_are_released():
    def compute_row(value):
        return pointserve.ops.scatter_add([[value]], [0], dim_size=1 << 20, backend="numpy").out[0]

    first, second = compute_row(1.0), compute_row(2.0)
    assert (first.tolist(), second.tolist()) == ([1], [2])
    address = second.ctypes.data
    del second
    third = compute_row(3.0)
    assert (first.tolist(), third.tolist(), third.ctypes.data) == ([1], [3], address)
