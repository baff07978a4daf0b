"""A file with its selectors, and the dispatch to the reader of its format."""

import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, Self
from zipfile import BadZipFile

import numpy as np

from pointserve.core.errors import InputError
from pointserve.io.arrow import read_feather, read_parquet
from pointserve.io.delimited import read_delimited
from pointserve.io.las import read_las
from pointserve.io.numpy_files import list_npz, read_npy, read_npz
from pointserve.io.pcd import read_pcd
from pointserve.io.ply import read_ply
from pointserve.io.raw import has_layout_selector, is_text, read_raw
from pointserve.io.table import Table

# The formats that take no selector of their own.
_READERS = {
    ".npy": read_npy,
    ".ply": read_ply,
    ".las": read_las,
    ".laz": read_las,
    ".feather": read_feather,
    ".arrow": read_feather,
    ".parquet": read_parquet,
}
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".xyz", ".pts", ".asc")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth")


@dataclass(frozen=True)
class Source:
    """If `content` is given, `path` only names the file and is never opened."""

    path: Path
    selectors: list[str]
    content: bytes | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Split "path:selector:...". The path is the longest prefix that exists."""
        parts = text.split(":")
        for end in range(len(parts), 0, -1):
            path = os.path.expanduser(":".join(parts[:end]))  # noqa: PTH111
            if os.path.isdir(path):  # noqa: PTH112
                raise InputError(f"{path} is a directory; expected a file")
            if os.path.exists(path):  # noqa: PTH110
                return cls(Path(path), parts[end:])
        raise InputError(f"{text}: no such file")

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def can_be_raw(self) -> bool:
        return self.suffix not in (*_READERS, *_TEXT_SUFFIXES, ".npz", ".pcd")

    def list_arrays(self) -> list[str]:
        """Return the names of the arrays in an `.npz` file."""
        with report_read_errors(self.path), self._open_file() as file:
            return list_npz(file)

    def read_table(self, tensor_name: str) -> Table:
        """Read the file. `tensor_name` selects the array of an `.npz` file if no selector does."""
        with report_read_errors(self.path), self._open_file() as file:
            table, column_selectors = self._read_format(file, tensor_name)
            for selector in column_selectors:
                table = table.select(selector.split(","))
            return table

    def _open_file(self) -> BinaryIO:
        if self.content is not None:
            return BytesIO(self.content)
        # A pipe cannot seek.
        return self.path.open("rb") if self.path.is_file() else BytesIO(self.path.read_bytes())

    def _read_format(self, file: BinaryIO, tensor_name: str) -> tuple[Table, list[str]]:
        """Return the content, and the selectors that the format's reader did not consume."""
        name, suffix, selectors = self.path.name, self.suffix, self.selectors
        if suffix in _READERS:
            return _READERS[suffix](file), selectors
        if suffix == ".npz":
            array_name = selectors[0] if selectors else self._choose_array(tensor_name)
            return read_npz(file, array_name), selectors[1:]
        if suffix == ".pcd":
            table = read_pcd(file, name, keep_holes="holes" in selectors)
            return table, [selector for selector in selectors if selector != "holes"]
        if suffix in _PICKLE_SUFFIXES:
            raise ValueError("it is a pickle, and nothing is unpickled; save it with np.save")
        if suffix in _TEXT_SUFFIXES and (not has_layout_selector(selectors) or is_text(file)):
            table = read_delimited(file, name)
            # The column count is not a valid column index, so it can only state the layout.
            column_count = str(math.prod(table.shape[1:]))
            return table, [selector for selector in selectors if selector != column_count]
        return read_raw(file, name, selectors)

    def _choose_array(self, tensor_name: str) -> str:
        names = self.list_arrays()
        if tensor_name in names:
            return tensor_name
        if len(names) == 1:
            return names[0]
        hint = f"; name one, as in {self.path.name}:{names[0]}" if names else ""
        raise ValueError(f"it contains {', '.join(names) or 'no array'}{hint}")


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Convert the readers' exceptions to an InputError that names `path`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except InputError:
        raise
    except (BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"cannot read {path}: it is corrupt ({error})") from error
    except (ValueError, OverflowError, MemoryError, RuntimeError) as error:
        raise InputError(f"cannot read {path}: {str(error) or 'out of memory'}") from error
