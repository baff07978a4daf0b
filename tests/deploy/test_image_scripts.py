"""The image's scripts, with stubs for `ld.so` and `pointserve`."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "deploy/image"
V3, V4 = "x86-64-v3", "x86-64-v4"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the image is Linux")


@pytest.fixture
def run_entrypoint(tmp_path):
    def run_entrypoint(supported, compiled, **env):
        directory = shutil.copytree(SCRIPTS, tmp_path / "bin")
        report = "".join(
            f"  {level}{' (supported, searched)' * (level in supported)}\n" for level in (V4, V3)
        )
        stubs = {"ld.so": f"echo '{report}'", "pointserve": 'echo "$NUMBA_CPU_NAME:$*"'}
        for name, script in stubs.items():
            (directory / name).write_text(f"#!/bin/sh\n{script}\n")
            (directory / name).chmod(0o755)
        for level in compiled:
            (tmp_path / "kernels" / level).mkdir(parents=True)
        env["PATH"] = f"{directory}:{os.defpath}"
        return subprocess.check_output(["entrypoint", "serve"], env=env, text=True).strip()

    return run_entrypoint


@pytest.mark.parametrize(
    ("supported", "compiled", "expected"),
    [
        ([V4, V3], [V4, V3], V4),
        ([V3], [V4, V3], V3),
        ([V4, V3], [V3], V3),
        ([], [V4, V3], ""),
        ([], ["generic"], "generic"),
    ],
)
def test_the_highest_supported_cpu_level_is_selected(run_entrypoint, supported, compiled, expected):
    assert run_entrypoint(supported, compiled) == f"{expected}:serve"


def test_an_explicit_cache_directory_targets_the_host_cpu(run_entrypoint):
    assert run_entrypoint([V4, V3], [V4, V3], POINTSERVE_CACHE_DIR="/cache") == ":serve"


def test_the_health_check_passes_only_for_a_ready_service(server):
    def run_health_check(port):
        command = [sys.executable, SCRIPTS / "check-ready"]
        env = os.environ | {"POINTSERVE_PORT": str(port)}
        return subprocess.run(command, env=env, capture_output=True).returncode == 0

    assert run_health_check(server.port)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        assert not run_health_check(unlistening_socket.getsockname()[1])
