"""Read a scan for a command-line program, with progress and notes on standard error."""

from pathlib import Path

from pointserve.cli.arguments import read_table
from pointserve.cli.terminal import print_note
from pointserve.core.arrays import Array
from pointserve.io import Source
from pointserve.io.points import extract_points


def read_scan(path: str | Path, *, xyz_only: bool = False) -> Array:
    """Return [N, 3 or more] points with x, y and z first, and print the file's shape."""
    source = Source.parse(str(path))
    table = read_table(source, "points")
    points = extract_points(source, table, xyz_only=xyz_only)
    print_note(f"read {source.path} with shape {list(table.shape)}")
    return points
