"""The benchmark runs without peers or scans. Nothing here asserts a speed."""

import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks import cli
from benchmarks.agreement import check_same_outputs
from benchmarks.interfaces import PrivateEngine
from benchmarks.peers import PEERS
from benchmarks.peers.registry import Variant
from benchmarks.results import Comparison, Failure, Omission, Quantity, Scaling, read_records
from benchmarks.scenes import Scene
from benchmarks.session import Session
from benchmarks.worker import LOCAL_WORKER, RemoteError, Worker
from benchmarks.workloads import IN_PROCESS, TARGETS, WORKLOADS
from benchmarks.workloads.glue import GLUE
from pointserve.operators import OPERATORS


@pytest.fixture(autouse=True)
def run_peers_in_process(monkeypatch):
    """So that a test can replace a peer."""
    monkeypatch.setattr(Session, "peer_worker", LOCAL_WORKER)


@pytest.fixture
def run_benchmark(tmp_path):
    """Return a function that runs a trial, and returns its saved records of one type."""

    def run_trial(record_type, *options, exit_code=0):
        file = tmp_path / "records.jsonl"
        options = ["--trial", "--draws", "1", "--results", str(file), *options]
        result = CliRunner().invoke(cli.app, options, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return [record for record in read_records(file) if isinstance(record, record_type)]

    return run_trial


def test_a_worker_returns_results_and_survives_errors_and_printing():
    worker = Worker(sys.executable)
    try:
        assert worker.call(print, "not part of the protocol") is None
        with pytest.raises(RemoteError, match="ZeroDivisionError"):
            worker.call(divmod, 1, 0)
        with pytest.raises(ImportError, match="absent_peer"):
            worker.call(__import__, "absent_peer")
        assert worker.call(np.cumsum, np.arange(4)).tolist() == [0, 1, 3, 6]
    finally:
        worker.close()


def test_a_baseline_checkout_is_timed_in_a_worker(run_benchmark):
    checkout = str(Path(__file__).parents[2])
    [case] = run_benchmark(Comparison, "^dynamic_voxelize, draw", "--baseline", checkout)
    assert {(t.competitor, t.goal) for t in case.timings} == {("baseline", 1 / 1.1)}


def test_every_operator_has_a_workload_and_all_but_the_glue_a_target():
    assert OPERATORS.keys() <= WORKLOADS.keys()
    assert GLUE.keys() == {name for name, operator in OPERATORS.items() if operator.glue}
    assert WORKLOADS.keys() - GLUE.keys() == {target.workload for target in TARGETS}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_does_some_work_and_the_backends_agree_on_it(name):
    scene = Scene(scale=0.1 if name == "set_abstraction" else 0.01, is_shuffled=True, seed=1)
    job = WORKLOADS[name].create_job(scene)
    outputs = job(IN_PROCESS)
    assert any(array.any() for array in outputs.values())
    check_same_outputs(outputs, job(PrivateEngine("numpy")))


def test_an_absent_peer_is_listed_and_its_goal_is_not_evaluated(monkeypatch, run_benchmark):
    def prepare_absent_peer(**_):
        raise ModuleNotFoundError(name="mmcv.ops")

    monkeypatch.setitem(PEERS, "nms3d", {"mmcv": prepare_absent_peer})
    *omissions, case = run_benchmark(
        Omission | Comparison, "nms3d, draw", "-sin-process", "--stages"
    )
    assert Omission("mmcv: mmcv is not installed") in omissions
    assert {(t.competitor, t.outcome) for t in case.timings} == {("NumPy backend", "not evaluated")}
    assert case.stage_ms


def test_a_peer_with_other_outputs_is_an_error_and_is_not_timed(monkeypatch, run_benchmark):
    def prepare_incorrect_peer(**_):
        yield Variant(lambda: {"keep": [-1]}, check_same_outputs)

    monkeypatch.setitem(PEERS, "nms3d", {"incorrect": prepare_incorrect_peer})
    [failure] = run_benchmark(Comparison | Failure, "nms3d, draw", exit_code=1)
    assert failure.message.startswith("incorrect disagrees: keep")


def test_a_row_that_raises_is_recorded_and_the_run_continues(monkeypatch, run_benchmark):
    monkeypatch.setitem(PEERS, "nms3d", {"broken": lambda **_: 1 / 0})
    patterns = "nms3d, draw", "hard_voxelize_grad, draw"
    failure, case = run_benchmark(Comparison | Failure, *patterns, exit_code=1)
    assert (failure.row, failure.message) == ("nms3d", "division by zero")
    assert case.row == "hard_voxelize_grad"


def test_a_draw_runs_through_each_selected_interface(run_benchmark):
    sections = "in-process", "pipeline", "http"
    cases = run_benchmark(Comparison, "^scatter_mean_grad, draw", *(f"-s{s}" for s in sections))
    assert tuple(case.section for case in cases) == sections
    assert cases[-1].timings[0].competitor == "plain service"


def test_the_torch_peer_is_distinct_from_our_torch_interface(monkeypatch, run_benchmark):
    pytest.importorskip("torch")

    def prepare_incorrect_peer(**_):
        yield Variant(lambda: {"keep": [-1]}, check_same_outputs)

    monkeypatch.setitem(PEERS, "circle_nms", {"torch": prepare_incorrect_peer})
    [failure] = run_benchmark(Comparison | Failure, "circle_nms, draw", "-storch", exit_code=1)
    assert failure.message.startswith("torch disagrees: keep")


def test_the_time_limit_lists_what_it_omits(run_benchmark):
    records = run_benchmark(Omission | Comparison, "nms3d, draw", "--minutes", "0")
    assert records == [Omission("some rows' draw 0: past the time limit")]


def test_serial_shares_and_cliffs_need_no_peer(run_benchmark):
    usual, large, *cliffs = run_benchmark(Quantity, "^scatter_max,", "-sserial share", "-scliffs")
    assert (usual.limit, large.limit) == (None, 10)
    assert 0 < usual.value <= 100
    assert [(cliff.case, cliff.value >= 1) for cliff in cliffs] == [
        ("sizes", True),
        ("channels", True),
    ]


def test_scaling_starts_at_one_thread(run_benchmark):
    [scaling] = run_benchmark(Scaling, "^scatter_max, usual", "--scaling")
    assert next(iter(scaling.ms_by_thread_count)) == 1
