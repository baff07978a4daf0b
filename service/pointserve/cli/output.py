"""Write results atomically: the file is either complete or unchanged."""

import os
import secrets
import shutil
import signal
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.errors import InputError

_TERMINATION_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")]


def check_output(path: Path, output_names: Collection[str], input_paths: Iterable[Path]) -> None:
    """Raise InputError, before the computation, if `path` cannot or must not be written."""
    output_directory = path.resolve().parent
    if path.suffix.lower() not in (".npz", ".npy"):
        raise _build_error(path, "expected a name that ends in .npz or .npy")
    if not output_directory.is_dir():
        raise _build_error(path, f"there is no directory {output_directory}")
    if not os.access(output_directory, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise _build_error(path, "permission denied")
    if path.exists() and not path.is_file():
        raise _build_error(path, "it exists and is not a file")
    if path.exists() and any(map(path.samefile, input_paths)):
        raise _build_error(path, "it is one of the inputs")
    _check_output_count(path, output_names)


def write_output(path: Path, outputs: Mapping[str, Array]) -> None:
    _check_output_count(path, outputs)
    target = path.resolve()
    try:
        with _create_temporary_path(target) as temporary_path:
            with temporary_path.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary_path)
                if path.suffix.lower() == ".npy":
                    np.save(file, next(iter(outputs.values())))
                else:
                    np.savez(file, **outputs)  # type: ignore[arg-type]
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target)
    except OSError as error:
        raise _build_error(path, error.strerror or str(error)) from None


@contextmanager
def _create_temporary_path(target: Path) -> Iterator[Path]:
    """Yield an unused path beside `target`, and delete it on exit, SIGTERM and SIGHUP."""
    path = target.with_name(f".pointserve-{secrets.token_hex(8)}")

    def delete_and_terminate(signal_number: int, _: object) -> None:
        path.unlink(missing_ok=True)
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)

    fatal_signals = [s for s in _TERMINATION_SIGNALS if signal.getsignal(s) == signal.SIG_DFL]
    for signal_number in fatal_signals:
        signal.signal(signal_number, delete_and_terminate)
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)
        for signal_number in fatal_signals:
            signal.signal(signal_number, signal.SIG_DFL)


def _check_output_count(path: Path, output_names: Collection[str]) -> None:
    if path.suffix.lower() == ".npy" and len(output_names) > 1:
        choices = ", ".join(output_names)
        raise _build_error(
            path, f"it stores one array; write a .npz, or give --only one of {choices}"
        )


def _build_error(path: Path, reason: str) -> InputError:
    return InputError(f"cannot write {path}: {reason}")
