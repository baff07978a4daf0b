import subprocess
import sys
from pathlib import Path

import pytest


def test_the_cuda_tests_pass_in_their_own_process():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).parent]
    session = subprocess.run(command, capture_output=True, text=True)
    assert session.returncode == 0, session.stdout + session.stderr
