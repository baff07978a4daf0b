"""Stages run on torch's OpenMP threads."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numba  # noqa: F401  The team is used only once Numba is loaded.
import pytest
import torch

from pointserve.core import openmp_team
from pointserve.core.memory import MIB, MemoryBudget
from pointserve.core.run import Run
from pointserve.core.thread_pool import ThreadPool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the team is used only on Linux")


@pytest.fixture(autouse=True)
def team(monkeypatch):
    """A team of three threads, which does not back off on a busy machine."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    monkeypatch.setattr(openmp_team, "_BACKOFF_FACTOR", 0)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    openmp_team._load_team.cache_clear()
    yield openmp_team.find_openmp_team(3, is_torch_call=True)
    openmp_team._load_team.cache_clear()
    torch.set_num_threads(thread_count)


def run_on_all_threads(thread_count, action=lambda: None, is_torch_call=False):
    """Run `action` once on each thread of a stage, and return the pool's workers among them."""
    pool, barrier = ThreadPool(thread_count), threading.Barrier(thread_count)
    run = Run(pool, MemoryBudget(MIB))
    run.is_torch_call = is_torch_call

    def process_tile(start, stop):
        barrier.wait(60)
        action()
        return threading.current_thread().name

    try:
        return run.tiles("work", thread_count, 1, process_tile).count("pointserve-tile")
    finally:
        pool.close()


@pytest.mark.parametrize(("thread_count", "expected_workers"), [(2, 0), (3, 0), (4, 3)])
def test_the_team_is_used_if_it_is_large_enough(thread_count, expected_workers):
    assert run_on_all_threads(thread_count) == expected_workers


@pytest.mark.parametrize(("is_torch_call", "expected_workers"), [(True, 0), (False, 1)])
def test_another_thread_starts_a_team_only_for_a_torch_call(is_torch_call, expected_workers):
    with ThreadPoolExecutor(1, initializer=torch.get_num_threads) as executor:
        future = executor.submit(run_on_all_threads, 2, is_torch_call=is_torch_call)
    assert future.result() == expected_workers


def test_a_team_that_does_not_spin_is_not_used(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    openmp_team._load_team.cache_clear()
    assert run_on_all_threads(2) == 1


@pytest.mark.parametrize("is_raised_by_caller", [True, False])
def test_an_interrupt_or_error_ends_the_region(is_raised_by_caller):
    def interrupt():
        if (threading.current_thread() is threading.main_thread()) == is_raised_by_caller:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_on_all_threads(2, interrupt)
    assert run_on_all_threads(3) == 0


def test_a_late_thread_makes_the_next_stage_use_the_pool(team, monkeypatch):
    monkeypatch.setattr(openmp_team, "_BACKOFF_FACTOR", 10)
    monkeypatch.setattr(openmp_team, "perf_counter", count(1).__next__)
    # One more than the threads that can arrive.
    monkeypatch.setattr(team, "get_thread_count", lambda: 4)
    assert [run_on_all_threads(2), run_on_all_threads(2)] == [0, 1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_use_torch_and_the_team():
    def use_threads():
        assert torch.ones(1 << 20).sum() == 1 << 20
        assert run_on_all_threads(3) == 0

    use_threads()
    child = multiprocessing.get_context("fork").Process(target=use_threads, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_child_forked_before_the_first_stage_uses_the_pool():
    source = """
import os, numba, torch
from pointserve.core.openmp_team import find_openmp_team
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
if child := os.fork():
    os.waitpid(child, 0)
print(find_openmp_team(2, True) is not None, flush=True)
"""
    assert subprocess.check_output([sys.executable, "-c", source]).split() == [b"False", b"True"]


def test_stopping_the_team_ends_its_threads():
    source = """
import psutil, torch
from pointserve.core.openmp_team import stop_openmp_threads
from tests.support.waiting import wait_until
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
thread_count = psutil.Process().num_threads()
stop_openmp_threads()
wait_until(lambda: psutil.Process().num_threads() < thread_count)
"""
    subprocess.run([sys.executable, "-c", source], check=True)
