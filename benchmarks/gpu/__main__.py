"""`python -m benchmarks.gpu`, which prints a Markdown table."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.gpu.measurement import measure_row
from benchmarks.gpu.rows import generate_rows
from benchmarks.workloads import TARGETS


def main(
    patterns: Annotated[
        list[str] | None, typer.Argument(help="Regular expressions that select rows by title.")
    ] = None,
    scans: Annotated[
        Path | None, typer.Option(exists=True, help="The real scans. Default: simulated.")
    ] = None,
    skip_peer: Annotated[list[str] | None, typer.Option(help="A peer to leave out.")] = None,
) -> None:
    """Print the median milliseconds of a synchronized call, for us and each installed peer."""
    is_selected = re.compile("|".join(patterns or [""])).search
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU; this benchmark needs one")
    targets = [replace(t, scene=replace(t.scene, scan_directory=scans)) for t in TARGETS]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| call | pointserve, ms | peers, ms | speedup |\n|---|--:|---|--:|")
    for row in generate_rows(targets):
        if is_selected(row.title):
            print(measure_row(row, skip_peer or []), flush=True)


typer.run(main)
