"""The example of docs/plugins.md, installed with pip and called."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from pointserve import BackendError, Client
from tests.support.plugins import declare_plugin
from tests.support.server import run_server

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "plugin"


@pytest.fixture(scope="module")
def plugin_environment(tmp_path_factory):
    """The environment of a process that has the example, and a plug-in that cannot be imported."""
    pytest.importorskip("hatchling")
    pytest.importorskip("pip")
    target = tmp_path_factory.mktemp("site")
    offline = "--no-index", "--no-deps", "--no-build-isolation"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", target, EXAMPLE]
    subprocess.run(pip, check=True)
    return declare_plugin(target, "broken", "not_there:Backend")


def test_service_lists_plugin_and_auto_selects_it(plugin_environment):
    with run_server(env=plugin_environment) as server, Client(server.url) as client:
        backends = {entry["name"]: entry for entry in httpx.get(f"{server.url}/v1/backends").json()}
        assert backends["bincount"] == {"name": "bincount", "priority": 60, "available": True}
        assert not backends["broken"]["available"]
        assert "No module named 'not_there'" in backends["broken"]["reason"]
        offered = httpx.get(f"{server.url}/v1/ops/scatter_add").json()["backends"]
        assert offered == ["cuda", "bincount", "numba", "numpy"]

        result = client.scatter_add(np.float16([1, 2, 4, 8]), [2, 0, 2, -1], dim_size=4)
        assert (result.backend.name, result.out.dtype) == ("bincount", np.float16)
        assert result.out.tolist() == [2, 0, 5, 0]
        assert [stage.name for stage in result.tiling.stages] == ["bincount"]

        choice = client.scatter_add([[1.0], [2.0]], [0, 0]).backend
        assert choice.name == "numba"
        assert choice.skipped["bincount"] == "it takes only a 1-D src, and no out"
        with pytest.raises(BackendError, match="not_there"):
            client.scatter_add([1.0], [0], backend="broken")


def test_library_loads_plugin_at_first_call(plugin_environment):
    code = """
import sys
from pointserve import ops
print("pointserve_bincount" in sys.modules)
result = ops.scatter_add([1.0, 2.0], [1, 1])
print(result.backend.name, result.out.tolist())
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | plugin_environment
    )
    assert printed.decode().splitlines() == ["False", "bincount [0.0, 3.0]"]


def test_docs_contain_example_source():
    page = (ROOT / "docs" / "plugins.md").read_text()
    assert (EXAMPLE / "pointserve_bincount.py").read_text() in page
