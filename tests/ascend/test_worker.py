"""Routing, the self-test and restarts, with a real worker and injected faults."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pointserve import BackendError, DeadlineError, WorkerError
from pointserve.backends.ascend.backend import find_devices
from pointserve.core.memory import MemoryBudget
from pointserve.core.run import Run
from tests.ascend.boundaries import make_mean_call, make_mean_grad_call, make_radius_call
from tests.ascend.support import (
    StandIn,
    are_outputs_close,
    execute_call,
    get_ascend_backend,
    list_workers,
    make_request,
    start_npu_engine,
)
from tests.support.waiting import wait_until


def wait_for_worker(engine):
    wait_until(lambda: not get_ascend_backend(engine).unavailable())


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory):
    standin = StandIn(tmp_path_factory.mktemp("npu"))
    with start_npu_engine(**standin.settings, ascend_min_mb=0.01) as engine:
        yield engine, standin


@pytest.fixture
def healthy_engine(shared_engine):
    """The shared engine, for faults that must not restart its worker."""
    before = list_workers()
    yield shared_engine
    shared_engine[1].set_faults({})
    assert (
        execute_call(shared_engine[0], "radius", "ascend", **make_radius_call()).backend.name
        == "ascend"
    )
    assert list_workers() == before


def test_auto_declines_small_inputs_and_violated_limits(healthy_engine):
    engine, _ = healthy_engine
    assert (
        execute_call(engine, "radius", **make_radius_call(batch_count=50)).backend.name == "numba"
    )
    assert (
        execute_call(engine, "radius", **make_radius_call(batch_count=50)).backend.name == "ascend"
    )
    for arguments, reason in [
        (make_radius_call(), "the inputs are smaller than ascend_min_mb, which is 0.01 MiB"),
        (make_radius_call(x=1000), "x has 1000 points in one batch; the device's limit is 512"),
    ]:
        choice = execute_call(engine, "radius", **arguments).backend
        assert (choice.name, choice.skipped["ascend"]) == ("numba", reason)


def test_routing_checks_both_buffer_sizes(healthy_engine):
    engine, arguments = healthy_engine[0], make_mean_grad_call(row_count=29550)
    assert (
        execute_call(
            engine, "scatter_mean_grad", "numpy", "910B3", **arguments
        ).tiling.ascend.limits
        == []
    )
    with pytest.raises(BackendError, match="gradient rows at zero"):
        execute_call(engine, "scatter_mean_grad", "ascend", **arguments)


def test_device_time_includes_synchronization(healthy_engine):
    engine, standin = healthy_engine
    standin.set_faults({"npu_scatter_mean_grad": "slow"})
    stages = execute_call(
        engine, "scatter_mean_grad", "ascend", **make_mean_grad_call()
    ).tiling.stages
    assert {stage.name: stage.per_core[0].busy_ms for stage in stages}["device"] >= 490


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("raise", "RuntimeError: npu_scatter_mean failed"), ("wrong_shape", "cannot reshape")],
)
def test_failed_call_is_retried_on_cpu_only_under_auto(healthy_engine, fault, reason):
    (engine, standin), arguments = healthy_engine, make_mean_call(row_count=4000)
    standin.set_faults({"npu_scatter_mean": fault})
    reply = execute_call(engine, "scatter_mean", **arguments)
    assert reply.backend.name == "numba"
    assert reason in reply.backend.skipped["ascend"]
    assert "device" not in [stage.name for stage in reply.tiling.stages]
    assert are_outputs_close(
        reply.outputs, execute_call(engine, "scatter_mean", "numpy", **arguments).outputs
    )
    with pytest.raises(WorkerError, match=reason):
        execute_call(engine, "scatter_mean", "ascend", **arguments)


def test_expired_call_does_not_desynchronize_channel(healthy_engine):
    engine, standin = healthy_engine
    standin.set_faults({"radius": "slow"})
    with pytest.raises(DeadlineError):
        engine.execute(
            make_request("radius", "ascend", **make_radius_call(x=7)),
            Run(engine.pool, MemoryBudget(1 << 30), 0.1),
        )
    standin.set_faults({})
    edges = execute_call(engine, "radius", "ascend", **make_radius_call(x=9)).outputs["edges"]
    assert edges.shape == (2, 27)


def test_concurrent_calls_get_their_own_results(healthy_engine):
    def count_edges(point_count):
        return (
            execute_call(healthy_engine[0], "radius", "ascend", **make_radius_call(x=point_count))
            .outputs["edges"]
            .shape[1]
        )

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(count_edges, range(1, 60))) == [3 * n for n in range(1, 60)]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("die", "the worker died from signal 9"),
        ("hang", "the worker did not respond within 2 s"),
        ("corrupt_channel", "the worker's response is malformed"),
        ("poison", "RuntimeError: radius failed"),
    ],
)
def test_failed_worker_is_killed_and_replaced(standin, fault, reason):
    arguments, existing_workers = make_radius_call(), set(list_workers())
    with start_npu_engine(**standin.settings, ascend_min_mb=0, ascend_timeout=2) as engine:
        (first_worker,) = set(list_workers()) - existing_workers
        execute_call(engine, "radius", **arguments)  # Verifies the class of this call.
        standin.set_faults({"radius": fault})
        threading.Thread(
            target=lambda: (wait_until(standin.is_fault_triggered), standin.set_faults({}))
        ).start()
        reply = execute_call(engine, "radius", **arguments)
        assert reply.backend.name == "numba"
        assert reason in reply.backend.skipped["ascend"]
        assert are_outputs_close(
            reply.outputs, execute_call(engine, "radius", "numpy", **arguments).outputs
        )
        wait_for_worker(engine)
        assert not first_worker.is_running()
        assert execute_call(engine, "radius", **arguments).backend.name == "ascend"
    assert set(list_workers()) == existing_workers


def test_calls_queued_behind_hung_call_fall_back_to_cpu(standin):
    with start_npu_engine(**standin.settings, ascend_min_mb=0, ascend_timeout=1) as engine:
        standin.set_faults({"radius": "hang", "import": "raise"})
        with ThreadPoolExecutor(3) as threads:
            replies = list(
                threads.map(
                    lambda _: execute_call(engine, "radius", **make_radius_call()), range(3)
                )
            )
    assert [reply.backend.name for reply in replies] == ["numba"] * 3


def test_operator_that_fails_self_test_is_excluded(standin):
    faults = {
        "npu_scatter_mean_grad": "off_by_one",
        "voxel_to_point": "off_by_one",
        "npu_scatter_mean": "raise",
        "radius": "die",
    }
    standin.set_faults(faults)
    with start_npu_engine(**standin.settings, ascend_min_mb=0) as engine:
        standin.set_faults({})
        prefix = "it failed the self-test on NPU 0: "
        assert {
            name: reason.removeprefix(prefix)
            for name, reason in get_ascend_backend(engine).excluded().items()
        } == {
            "radius": "the worker died from signal 9",
            "dynamic_scatter": "voxel_coors[0, 0] is 1; expected 0",
            "scatter_mean": "the worker raised RuntimeError: npu_scatter_mean failed",
            "scatter_mean_grad": "grad_in[0] is 2; expected 1",
        }
        assert (
            execute_call(engine, "radius", **make_radius_call())
            .backend.skipped["ascend"]
            .startswith(prefix)
        )
        with pytest.raises(BackendError, match="self-test"):
            execute_call(engine, "radius", "ascend", **make_radius_call())
        grad = {
            "grad_voxel_feats": make_mean_call()["src"],
            "point_to_voxel": [0],
            "reduce_type": "sum",
        }
        assert (
            execute_call(engine, "dynamic_scatter_grad", "ascend", **grad).backend.name == "ascend"
        )


def test_device_that_fails_every_self_test_is_retested(standin):
    standin.set_faults({"*": "raise"})
    with start_npu_engine(**standin.settings) as engine:
        assert "every operator failed the self-test" in get_ascend_backend(engine).unavailable()
        standin.set_faults({})
        wait_for_worker(engine)
        assert get_ascend_backend(engine).excluded() == {}


def test_hanging_self_test_does_not_block_startup(standin):
    standin.set_faults({"*": "hang"})
    with start_npu_engine(**standin.settings, ascend_start_timeout=1) as engine:
        assert len(get_ascend_backend(engine).excluded()) < 3
        assert execute_call(engine, "radius", **make_radius_call()).backend.name == "numba"


def test_restarts_back_off_until_sdk_loads(standin, caplog):
    standin.set_faults({"import": "raise"})
    with start_npu_engine(**standin.settings) as engine:
        assert (
            "NPU 0: the worker raised RuntimeError: import failed"
            in get_ascend_backend(engine).unavailable()
        )
        wait_until(lambda: "after 1 s" in caplog.text)
        standin.set_faults({})
        wait_for_worker(engine)
    assert re.findall(r"starts after (\S+) s", caplog.text)[:2] == ["0.5", "1"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"ascend_python": "/no/such/python"}, "could not start"),
        ({"ascend_devices": "5"}, "NPU 5: the worker raised RuntimeError: the device index is 5"),
        ({"ascend_devices": "none"}, "disabled"),
        ({"ascend_devices": ""}, "disabled"),
    ],
)
def test_startup_failure_is_reported(standin, settings, reason):
    with start_npu_engine(**standin.settings | settings) as engine:
        assert (
            reason in execute_call(engine, "radius", **make_radius_call()).backend.skipped["ascend"]
        )


def test_hanging_sdk_import_does_not_block_startup(standin):
    standin.set_faults({"import": "hang"})
    with start_npu_engine(**standin.settings, ascend_start_timeout=0.5) as engine:
        assert "did not respond within 0.5 s" in get_ascend_backend(engine).unavailable()


def test_second_device_serves_calls_after_first_is_killed(standin):
    existing_workers = set(list_workers())
    with start_npu_engine(**standin.settings | {"ascend_devices": "0,1"}) as engine:
        first_worker, _ = set(list_workers()) - existing_workers
        standin.set_faults({"import": "raise"})
        first_worker.kill()
        wait_until(standin.is_fault_triggered)
        for _ in range(5):
            assert (
                execute_call(engine, "radius", "ascend", **make_radius_call()).backend.name
                == "ascend"
            )


def test_devices_are_counted_from_device_files(tmp_path, monkeypatch):
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    assert find_devices("auto", tmp_path) == []
    for name in "davinci3", "davinci4", "davinci_manager":
        (tmp_path / name).touch()
    assert find_devices("auto", tmp_path) == [0, 1]
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1")
    assert find_devices("auto", tmp_path) == [0]


def test_empty_visible_device_list_selects_no_device(tmp_path, monkeypatch):
    (tmp_path / "davinci0").touch()
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
    assert find_devices("auto", tmp_path) == []
    with start_npu_engine(ascend_devices="auto") as engine:
        assert get_ascend_backend(engine).unavailable() == "ASCEND_RT_VISIBLE_DEVICES is empty"


def test_startup_failure_names_missing_library(standin):
    standin.set_faults({"import": "missing_library"})
    with start_npu_engine(**standin.settings) as engine:
        assert "caused by ImportError: libhccl.so" in get_ascend_backend(engine).unavailable()


def run_python(code, env):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=True)


def test_library_uses_npu_only_when_named(standin):
    code = """
import sys, numpy as np, psutil
from pointserve import ops
x = np.zeros((9, 3), np.float32)
print(ops.radius(x, x, r=1).backend, len(psutil.Process().children()), "pydantic" in sys.modules)
print(ops.radius(x, x, r=1, backend="ascend").backend.name, "torch" in sys.modules)
print(ops.radius(x, x, r=1).backend.name)
"""
    printed = run_python(code, standin.env | {"POINTSERVE_ASCEND_MIN_MB": "0"}).stdout
    assert printed.splitlines() == [
        "BackendChoice(name='numba', skipped={}) 0 False",
        "ascend False",
        "numba",
    ]


@pytest.mark.skipif(bool(find_devices("auto")), reason="this machine has an NPU")
def test_nothing_is_started_or_imported_without_npu():
    code = """
import sys, threading
from pointserve.backends import create_service_backends
from pointserve.backends.settings import BackendSettings
print(create_service_backends(BackendSettings())[0].unavailable(), threading.active_count())
print("torch" in sys.modules)
"""
    assert run_python(code, {}).stdout.splitlines() == ["no NPU found 1", "False"]
