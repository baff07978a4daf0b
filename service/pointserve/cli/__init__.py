"""The `pointserve` command."""

import gc
import inspect
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated

import typer

from pointserve import __version__
from pointserve.cli.terminal import escape_control_characters
from pointserve.core.errors import PointserveError

# Each is `run_command` in the module of its name, whose docstring continues this help text.
_COMMANDS = {
    "serve": "Run the service.",
    "cluster": "Run the service on Ray Serve.",
    "demo": "Send a scan through five operators, on a private service.",
    "ops": "List the operators, or explain one.",
    "call": "Run one operator on files, in this process or on a service.",
    "compare": "Check saved results, or a backend's, against the reference.",
    "compile": "Compile all CPU kernels into the cache, ahead of their first use.",
    "run": "Run a script with the drop-in modules for spconv, mmcv and others.",
}

_EXIT_USAGE_ERROR, _EXIT_INTERNAL_ERROR, _EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 2, 70, 130, 141

DEFAULT_GC_THRESHOLDS = gc.get_threshold()
# Imports and the compiler allocate many objects, but leave little cyclic garbage.
_GC_THRESHOLD = 200_000


def main() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    if isinstance(sys.stdout, TextIOWrapper):  # A file's name need not be valid text.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run_command_line(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # Already reported, but Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # Spares the interpreter's exit a collection of all Numba's objects.
    sys.exit(status)


def run_command_line(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status.

    Typer's main loop is bypassed: it exits with 1 on a broken pipe, which here means a mismatch.
    """
    try:
        status = _dispatch_command(list(arguments) or ["--help"])
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        return _EXIT_BROKEN_PIPE
    except (PointserveError, OSError, MemoryError, typer.TyperException) as error:
        print(f"pointserve: {escape_control_characters(_format_error(error))}", file=sys.stderr)
        return _EXIT_USAGE_ERROR
    except Exception:
        traceback.print_exc()
        return _EXIT_INTERNAL_ERROR
    return status


def _dispatch_command(arguments: list[str]) -> int:
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.callback()(_parse_global_options)
    # Only the command that will run is imported. The others are listed by `--help`.
    requested = next((argument for argument in arguments if not argument.startswith("-")), None)
    for name, summary in _COMMANDS.items():
        function = (
            import_module(f"{__name__}.{name}").run_command if name == requested else _skip_command
        )
        help_text = f"{summary}\n\n{inspect.getdoc(function) or ''}"
        settings = getattr(function, "context_settings", None)
        app.command(name, help=help_text, context_settings=settings)(function)
    command = typer.main.get_command(app)
    try:
        with command.make_context("pointserve", arguments, max_content_width=100) as context:
            command.invoke(context)
    except typer.Exit as exit_request:
        return exit_request.exit_code
    return 0


def _skip_command() -> None:
    pass


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"pointserve {__version__}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Point-cloud operators for LiDAR perception."""


def _format_error(error: Exception) -> str:
    if isinstance(error, typer.TyperException):
        return error.format_message()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)
