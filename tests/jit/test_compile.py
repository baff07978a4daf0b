"""`pointserve compile`, its worker processes and its manifest, with `relu` as the only operator."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, sys
from pointserve.backends.kernel_backend import NumbaBackend
from pointserve.backends.warm_up import compiler_pool, examples
from pointserve.cli import run_command_line
from pointserve.kernels.numba.jit.dispatcher import KERNELS
from pointserve.ops import engine

examples.OPERATORS = {"relu": examples.OPERATORS["relu"]}
%s
stats = [kernel.stats for kernel in KERNELS]
loaded = sum(item.cache_hits.total() for item in stats)
print(json.dumps([loaded, sum(item.cache_misses.total() for item in stats)]))
"""
COMPILE = "assert run_command_line(['compile', '--jobs=2']) == 0"
WARM_UP = "NumbaBackend().warm_up(engine.start_run())"


@pytest.fixture
def count_kernels(tmp_path):
    def count_loaded_and_compiled(statement):
        environment = os.environ | {"POINTSERVE_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", PROGRAM % statement]
        output = subprocess.check_output(command, env=environment, text=True)
        return tuple(json.loads(output.splitlines()[-1]))

    return count_loaded_and_compiled


def test_workers_fill_the_cache_and_then_warm_up_loads_nothing(count_kernels, tmp_path):
    loaded_count, compiled_count = count_kernels(COMPILE)
    entries = list(tmp_path.rglob("*.nbc"))
    assert (loaded_count, compiled_count) == (len(entries), 0)
    assert loaded_count >= 2
    assert count_kernels(WARM_UP) == (0, 0)
    entries[0].unlink()
    assert count_kernels(WARM_UP) == (loaded_count, 0)
    assert entries[0].exists()


def test_the_caller_compiles_if_a_worker_fails(count_kernels, tmp_path):
    failing_worker = "compiler_pool.WORKER_COMMAND = [sys.executable, '-c', 'exit(1)']\n"
    assert count_kernels(failing_worker + COMPILE) == (0, len(list(tmp_path.rglob("*.nbc"))))


def test_compile_refuses_an_unusable_cache_directory(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {"POINTSERVE_CACHE_DIR": str(tmp_path / "file")}
    command = [sys.executable, "-m", "pointserve", "compile"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 2
    assert "set POINTSERVE_CACHE_DIR" in process.stderr
