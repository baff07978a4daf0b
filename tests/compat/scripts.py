"""Runs scripts in a new process, since the drop-in modules change global state."""

import os
import subprocess
import sys
import textwrap


def run_python(*arguments, environment=None):
    """Run Python, and return the completed process."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
        timeout=900,
    )


def run_script(directory, source, *arguments, redirect_cuda=False, environment=None):
    """Write `source` to `directory`, run it under `pointserve run`, and return its stdout."""
    script = directory / "script.py"
    script.write_text(textwrap.dedent(source))
    flags = ["--redirect-cuda"] if redirect_cuda else []
    command = ["-m", "pointserve", "run", *flags, script, *arguments]
    process = run_python(*command, environment=environment)
    assert process.returncode == 0, process.stderr
    return process.stdout
