"""Once a service is ready, no request waits for the compiler."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def signatures():
    """From a new process, since this one has the signatures of whichever tests ran before."""
    command = [sys.executable, "-m", "tests.jit.signatures"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


def test_warm_up_reaches_every_kernel(signatures):
    assert len(signatures["warm-up"]) > 10
    assert [name for name, compiled in signatures["warm-up"].items() if not compiled] == []


def test_no_call_compiles_what_warm_up_has_not(signatures):
    missing = [
        f"{name}{signature}"
        for name, compiled in signatures["workloads"].items()
        for signature in compiled
        if signature not in signatures["warm-up"][name]
    ]
    assert not missing, "\n".join(["no example reaches:", *missing])
