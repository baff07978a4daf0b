import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pointserve import DeadlineError, LimitError
from pointserve.core.memory import MIB, MemoryBudget
from pointserve.core.native_sync import Counter, NativeSync
from pointserve.core.run import Run
from pointserve.core.thread_pool import ThreadPool


def test_the_tiling_reports_the_tiles_that_ran():
    run, barrier = Run(ThreadPool(2), MemoryBudget(MIB)), threading.Barrier(2)

    def process_tile(start, stop):
        if start < 8:
            barrier.wait(30)
        return start, stop

    assert run.tiles("work", 10, 4, process_tile) == [(0, 4), (4, 8), (8, 10)]
    tiling = run.collect_tiling()
    [stage] = tiling.stages
    assert (tiling.cores, stage.name, stage.tasks, stage.tile_size, stage.tiles) == (
        2,
        "work",
        10,
        4,
        3,
    )
    assert sorted(core.tasks for core in stage.per_core) == [4, 6]


def test_an_error_on_a_worker_thread_reaches_the_caller():
    barrier = threading.Barrier(2)

    def process_tile(start, stop):
        barrier.wait(30)
        if threading.current_thread() is not threading.main_thread():
            raise KeyError("from the worker")

    with pytest.raises(KeyError, match="from the worker"):
        Run(ThreadPool(2), MemoryBudget(MIB)).tiles("work", 2, 1, process_tile)


def test_cancelling_stops_the_work_between_tiles():
    run, completed = Run(ThreadPool(1), MemoryBudget(MIB)), []

    def process_tile(start, stop):
        completed.append(start)
        if start == 2:
            run.cancel()

    with pytest.raises(DeadlineError):
        run.tiles("work", 100, 1, process_tile)
    assert completed == [0, 1, 2]


def test_the_deadline_stops_the_work_between_tiles():
    with pytest.raises(DeadlineError, match=r"within 0\.01 s"):
        Run(ThreadPool(2), MemoryBudget(MIB), timeout=0.01).tiles(
            "work", 1000, 1, lambda *_: time.sleep(0.005)
        )


def test_the_budget_accumulates_and_does_not_overflow():
    run = Run(ThreadPool(1), MemoryBudget(MIB))
    run.empty(MIB // 8, np.float32)
    run.zeros(MIB // 8, np.float32)
    with pytest.raises(LimitError, match="the limit is 1 MiB"):
        run.empty(1, np.uint8)
    with pytest.raises(LimitError):
        Run(ThreadPool(1), MemoryBudget(MIB)).empty((2**32, 2**32), np.uint8)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_starts_its_own_workers():
    pool = ThreadPool(2)

    def use_both_threads():
        barrier = threading.Barrier(2)
        Run(pool, MemoryBudget(MIB)).tiles("work", 2, 1, lambda *_: barrier.wait(10))

    use_both_threads()
    child = multiprocessing.get_context("fork").Process(target=use_both_threads)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_concurrent_callers_each_run_all_their_tiles_once():
    pool = ThreadPool(3)

    def run_stages(_):
        run = Run(pool, MemoryBudget(MIB))
        for _ in range(200):
            visits = []
            run.tiles("work", 7, 1, lambda start, _, visits: visits.append(start), visits)
            assert sorted(visits) == list(range(7))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_stages, range(4)))
    # No worker has missed a wake-up.
    barrier = threading.Barrier(3)
    pool.run_parallel(lambda _: barrier.wait(30), 3)


@pytest.mark.skipif(sys.platform != "linux", reason="threads spin only on Linux")
def test_spinning_ends_at_its_timeout():
    own_counter = Counter(4)
    NativeSync().spin_while_equal(Counter(7), 7, own_counter)
    assert own_counter.value == 5
