"""`pointserve run`: runs an unmodified script with the drop-in modules."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from pointserve import compat


def run_command(
    script: Annotated[Path, typer.Argument(exists=True, help="The Python script.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's arguments.")] = None,
    redirect_cuda: Annotated[
        bool, typer.Option("--redirect-cuda", help='Map .cuda() and device="cuda" to the CPU.')
    ] = False,
) -> None:
    # Every child Python inherits the path, and imports the `sitecustomize` on it at startup.
    paths = [str(Path(compat.__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "POINTSERVE_REDIRECT_CUDA": str(int(redirect_cuda)),
    }
    # The script replaces this process, so it receives the signals and sets the exit status.
    os.execve(sys.executable, [sys.executable, "--", str(script), *(arguments or [])], environment)


# Options after SCRIPT belong to the script.
run_command.context_settings = {"allow_interspersed_args": False}  # type: ignore[attr-defined]
