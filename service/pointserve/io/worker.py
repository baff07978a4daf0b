"""The process in which the service reads an uploaded file.

Run as `python -m pointserve.io.worker JSON`, with the file on standard input. Standard output
gets the msgpack reply, or an error message if the exit status is `EXIT_INVALID_FILE`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import psutil

from pointserve.core.errors import InputError
from pointserve.core.memory import MIB
from pointserve.io.points import extract_points
from pointserve.io.source import Source
from pointserve.wire.packing import Parts, pack

EXIT_INVALID_FILE, EXIT_OUT_OF_MEMORY = 2, 3

# The address space that the format libraries reserve when they are imported.
_LIBRARY_BYTES = 128 * MIB
_MAX_COLUMN_COUNT = 256


def build_reply(source: Source, memory_limit: int) -> Parts:
    table = source.read_table("points")
    if len(table.shape) == 2 and table.shape[1] > max(_MAX_COLUMN_COUNT, table.shape[0]):
        raise InputError(f"{source.path} has shape {list(table.shape)}; expected one row per point")
    xyz = extract_points(source, table, xyz_only=True)
    points = xyz.astype(np.promote_types(xyz.dtype, np.float32), copy=False)
    if 3 * points.nbytes > memory_limit:  # The service holds two more copies as it receives them.
        raise MemoryError
    reply = {"shape": table.shape, "dtype": xyz.dtype.name, "warnings": table.warnings}
    return pack({**reply, "outputs": {"points": points}}, "outputs")


def limit_memory(size: int) -> None:
    """Make allocations fail after another `size` bytes, where the system can enforce that."""
    if hasattr(psutil, "RLIMIT_DATA"):
        process = psutil.Process()
        limit = process.memory_info().data + _LIBRARY_BYTES + size
        _, hard_limit = process.rlimit(psutil.RLIMIT_DATA)
        if hard_limit == psutil.RLIM_INFINITY or limit < hard_limit:
            process.rlimit(psutil.RLIMIT_DATA, (limit, hard_limit))
        process.rlimit(psutil.RLIMIT_CORE, (0, 0))


def main() -> int:
    name, selectors, memory_limit = json.loads(sys.argv[1])
    limit_memory(memory_limit)
    try:
        if not (content := sys.stdin.buffer.read()):
            raise InputError(f"cannot read {name}: it is empty")
        sys.stdout.buffer.writelines(
            build_reply(Source(Path(name), selectors, content), memory_limit)
        )
    except MemoryError:
        return EXIT_OUT_OF_MEMORY
    except InputError as error:
        if isinstance(error.__cause__, MemoryError):
            return EXIT_OUT_OF_MEMORY
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        return EXIT_INVALID_FILE
    return 0


if __name__ == "__main__":
    sys.exit(main())
