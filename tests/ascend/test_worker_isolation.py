"""The worker needs only the SDK's environment: Python 3.9, NumPy and the device libraries."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pointserve.backends.ascend import worker
from tests.ascend.support import StandIn, get_ascend_backend, start_npu_engine

PYTHON_39 = os.environ.get("POINTSERVE_TEST_PYTHON39")


def test_worker_imports_only_numpy_and_the_sdk():
    packages = set()
    for path in Path(worker.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                packages |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                packages.add("." * node.level + (node.module or "").partition(".")[0])
    assert packages - sys.stdlib_module_names == {"numpy", "torch", "mx_driving"}


@pytest.mark.skipif(not PYTHON_39, reason="set POINTSERVE_TEST_PYTHON39 to a Python 3.9 with NumPy")
def test_worker_passes_every_self_test_on_python_39(tmp_path):
    assert subprocess.check_output([PYTHON_39, "--version"], text=True).startswith("Python 3.9.")
    with start_npu_engine(**StandIn(tmp_path, interpreter=PYTHON_39).settings) as engine:
        assert get_ascend_backend(engine).unavailable() is None
        assert get_ascend_backend(engine).excluded() == {}
