"""NumPy's `.npy` and `.npz` files."""

from tokenize import TokenError
from typing import IO
from zipfile import ZipFile, is_zipfile

from numpy.lib.format import MAGIC_PREFIX, read_array

from pointserve.core.errors import describe_unknown
from pointserve.io.table import Table


def read_npy(file: IO[bytes]) -> Table:
    prefix = file.read(len(MAGIC_PREFIX))
    if prefix != MAGIC_PREFIX:
        raise ValueError(f"it {'was not saved by' if prefix else 'is empty; save it with'} np.save")
    file.seek(0)
    try:
        array = read_array(file, allow_pickle=False)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        if "allow_pickle" in str(error):
            raise ValueError("it contains Python objects, and nothing is unpickled") from None
        raise ValueError(f"it is truncated or corrupt ({error})") from None
    return Table.from_records(array) if array.dtype.names else Table(array)


def list_npz(file: IO[bytes]) -> list[str]:
    if not is_zipfile(file):
        raise ValueError("it is truncated, or was not saved by np.savez")
    with ZipFile(file) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_npz(file: IO[bytes], array_name: str) -> Table:
    if array_name not in (names := list_npz(file)):
        raise ValueError(describe_unknown("array", array_name, names))
    with ZipFile(file) as archive, archive.open(f"{array_name}.npy") as member:
        return read_npy(member)
