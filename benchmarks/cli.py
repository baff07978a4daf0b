"""`python -m benchmarks`."""

import math
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, BadParameter, Option

from benchmarks import page, plan, terminal
from benchmarks.competitors import describe_versions
from benchmarks.machine import describe_machine
from benchmarks.results import Failure, RunInfo, read_records
from benchmarks.session import Session
from benchmarks.timing import THREAD_COUNT
from benchmarks.worker import ROOT
from benchmarks.workloads.registry import Interface

_DEFAULT_RESULTS_FILE = ROOT / "build" / "benchmarks.jsonl"
_PEER_PACKAGES = "numpy torch torch_cluster torch_scatter spconv mmcv scipy pykdtree fpsample"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    patterns: Annotated[
        list[str] | None,
        Argument(help='Regular expressions: run only the inputs whose "row, case" matches one.'),
    ] = None,
    seed: Annotated[int, Option(min=0, help="The seed of the drawn shapes.")] = 0,
    draws: Annotated[int, Option(min=0, help="The number of drawn shapes per row.")] = 4,
    section: Annotated[
        list[str] | None,
        Option("--section", "-s", help=f"Run only these: {', '.join(plan.SECTIONS)}."),
    ] = None,
    scans: Annotated[
        Path | None,
        Option(
            exists=True,
            file_okay=False,
            envvar="POINTSERVE_SCANS",
            help="A directory with kitti.bin, nuscenes.pcd.bin and street.npy. Default: simulated.",
        ),
    ] = None,
    minutes: Annotated[
        float, Option(min=0, help="Start no measurement after this time. The last draws run last.")
    ] = math.inf,
    baseline: Annotated[
        Path | None,
        Option(
            exists=True,
            file_okay=False,
            resolve_path=True,
            help="Another checkout of pointserve, to compare with instead of the peers.",
        ),
    ] = None,
    scaling: Annotated[
        bool,
        Option("--scaling", help="Time our kernels on 1, 2, 4 or more threads, with no peers."),
    ] = False,
    stages: Annotated[
        bool, Option("--stages", help="Print every stage profile, not only those of misses.")
    ] = False,
    trial: Annotated[
        bool, Option("--trial", help="Only check the outputs, with small inputs and few calls.")
    ] = False,
    results: Annotated[
        Path | None,
        Option(dir_okay=False, help="The file of records. Default: build/benchmarks.jsonl."),
    ] = None,
    report: Annotated[
        bool, Option("--report", help="Summarize the saved records, and measure nothing.")
    ] = False,
    write: Annotated[
        bool, Option("--write", help="Rewrite docs/performance.md from the saved records.")
    ] = False,
) -> None:
    """Time pointserve beside its peers, and check it against its targets.

    The exit status is 1 if outputs disagree or a measurement fails. A missed target is only
    reported.
    """
    deadline = time.monotonic() + 60 * minutes
    if write and (trial or baseline):
        raise BadParameter("--write cannot be combined with --trial or --baseline")
    results_file = results or (None if trial or baseline else _DEFAULT_RESULTS_FILE)
    if report:
        if not (results_file and results_file.exists()):
            raise BadParameter(f"--report needs saved records, and {results_file} does not exist")
        records = read_records(results_file)
    else:
        if scaling:
            tasks = plan.plan_scaling(patterns or [], _list_thread_counts())
        else:
            tasks = plan.plan_tasks(patterns or [], _check_sections(section, baseline), seed, draws)
        if not tasks:
            raise BadParameter("no row matches")
        with closing(Session(seed, scans, results_file, baseline, trial, stages)) as session:
            if not scaling:
                session.add_record(_describe_run(session))
            plan.run_tasks(tasks, session, deadline)
        records = session.records
    terminal.print_summary(records)
    if write:
        page.write_records(read_records(results_file))
    raise typer.Exit(int(any(isinstance(record, Failure) for record in records)))


def _check_sections(sections: list[str] | None, baseline: Path | None) -> list[str]:
    if unknown := set(sections or []) - set(plan.SECTIONS):
        raise BadParameter(f"unknown section {unknown.pop()!r}; use {', '.join(plan.SECTIONS)}")
    return sections or ([Interface.IN_PROCESS] if baseline else plan.SECTIONS)


def _list_thread_counts() -> list[int]:
    return sorted({*(2**n for n in range(THREAD_COUNT.bit_length())), THREAD_COUNT})


def _describe_run(session: Session) -> RunInfo:
    peer_versions = session.peer_worker.call(describe_versions, _PEER_PACKAGES)
    versions = describe_versions("numpy numba torch")
    return RunInfo(session.seed, describe_machine(), versions, peer_versions)
