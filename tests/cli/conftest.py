import shlex
import subprocess
from typing import NamedTuple

import pytest

from pointserve.cli import run_command_line
from tests.support.server import POINTSERVE


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    def assert_refused(self, *causes):
        """Assert exit status 2, and one error line that contains each of `causes`."""
        lines = [line for line in self.err.splitlines() if not line.endswith(" s")]  # Progress.
        lines = [line for line in lines if not line.startswith("note: read ")]
        assert (self.status, len(lines)) == (2, 1), self
        assert lines[0].startswith("pointserve: ")
        for cause in causes:
            assert cause in lines[0]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("POINTSERVE_API_KEY", raising=False)
    return tmp_path


@pytest.fixture
def run_cli(capsys):
    """Run a command line in this process."""
    return lambda line: CommandResult(run_command_line(shlex.split(line)), *capsys.readouterr())


@pytest.fixture
def spawn_cli():
    """Run a command line in a subprocess."""

    def run_subprocess(line, **options):
        process = subprocess.run(
            [*POINTSERVE, *shlex.split(line)],
            capture_output=True,
            text=True,
            timeout=900,
            **options,
        )
        return CommandResult(process.returncode, process.stdout, process.stderr)

    return run_subprocess
