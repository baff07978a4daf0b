"""Lets `torch.load` read OpenPCDet's and mmcv's checkpoints, with `weights_only` in effect.

Recent versions of torch apply `weights_only` to the zip format only, and refuse the legacy format.
A legacy file is therefore converted to a zip archive, by parsing its pickle without executing it.
"""

import io
import os
import pickle
import pickletools
import zipfile
from contextlib import nullcontext
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np
import torch

_LEGACY_PREFIX = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_ELEMENT_SIZES = {
    f"torch {name}Storage": size
    for size, names in {
        1: ("Bool", "Byte", "Char"),
        2: ("BFloat16", "Half", "Short"),
        4: ("Float", "Int"),
        8: ("Double", "Long"),
    }.items()
    for name in names
}


def patch_module(module: ModuleType) -> None:
    """`module` is a library's checkpoint loader, which calls `torch.load`."""
    _patch_torch()


@cache
def _patch_torch() -> None:
    # An optimizer's learning rate is often a NumPy scalar.
    create_scalar = np.float64().__reduce__()[0]
    assert callable(create_scalar)
    numpy_1_alias = create_scalar, "numpy.core.multiarray.scalar"
    torch.serialization.add_safe_globals(
        [create_scalar, numpy_1_alias, np.dtype, np.dtypes.Float64DType]
    )
    original_load = torch.load

    @wraps(original_load)
    def load_any_format(f: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original_load(f, *args, **kwargs)
        except pickle.UnpicklingError:
            is_path = isinstance(f, (str, os.PathLike))
            with Path(f).open("rb") if is_path else nullcontext(f) as file:
                file.seek(0)
                if file.read(len(_LEGACY_PREFIX)) != _LEGACY_PREFIX:
                    raise
                archive = _convert_to_zip(file)
        return original_load(archive, *args, **kwargs)

    vars(torch)["load"] = load_any_format


def _convert_to_zip(file: IO[bytes]) -> io.BytesIO:
    """Return the zip form of a legacy checkpoint. `file` is positioned after the magic number."""
    for _ in "protocol version", "system information":
        _read_strings(file)
    pickled, element_sizes = _read_object_pickle(file)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
        archive.writestr("archive/version", "3")
        archive.writestr("archive/byteorder", "little")
        for key in _read_strings(file):
            byte_count = int.from_bytes(file.read(8), "little") * element_sizes[key]
            if len(data := file.read(byte_count)) != byte_count:
                raise EOFError(f"storage {key} has {len(data)} bytes; expected {byte_count}")
            archive.writestr(f"archive/data/{key}", data)
    buffer.seek(0)
    return buffer


def _read_strings(file: IO[bytes]) -> list[str]:
    """Advance `file` past one pickle, and return its string literals."""
    return [value for _, value, _ in pickletools.genops(file) if isinstance(value, str)]


def _read_object_pickle(file: IO[bytes]) -> tuple[bytearray, dict[str, int]]:
    """Return the next pickle with the zip format's storage ids, and each storage's element size.

    A legacy id is ("storage", class, key, location, size, None). The zip format's has no None.
    """
    start = file.tell()
    memo: dict[Any, Any] = {}
    values: list[Any] = []
    offsets: list[int] = []
    removed_offsets, element_sizes = [], {}
    for opcode, value, offset in pickletools.genops(file):
        if opcode.name.endswith("PUT"):
            memo[value] = values[-1]
            continue
        if opcode.name == "BINPERSID":
            # The last value is that of the opcode that builds the tuple.
            storage_class, key, _, _, view = values[-6:-1]
            if storage_class not in _ELEMENT_SIZES or view is not None:
                raise pickle.UnpicklingError(
                    "the legacy checkpoint contains a pickled module or an unsupported storage, "
                    "so it cannot be loaded with weights_only=True"
                )
            element_sizes[key] = _ELEMENT_SIZES[storage_class]
            removed_offsets.append(offsets[-2])
        values.append(memo[value] if opcode.name.endswith("GET") else value)
        offsets.append((offset or 0) - start)
    byte_count = file.tell() - start
    file.seek(start)
    pickled = bytearray(file.read(byte_count))
    for offset in reversed(removed_offsets):
        del pickled[offset]
    return pickled, element_sizes
