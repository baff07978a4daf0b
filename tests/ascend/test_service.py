"""The backend in a running `pointserve serve`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from pointserve import Client, WorkerError
from tests.ascend.boundaries import make_radius_call
from tests.ascend.support import is_running, list_workers
from tests.support.server import run_server
from tests.support.waiting import wait_until

POINT = {"dtype": "float32", "shape": [1, 1], "data": [0]}
ON_ASCEND = {"inputs": {"x": POINT, "y": POINT}, "attrs": {"r": 1}, "backend": "ascend"}


def get_backends(server):
    return {entry["name"]: entry for entry in httpx.get(f"{server.url}/v1/backends").json()}


def test_service_routes_to_npu_and_replaces_dead_worker(standin):
    standin.set_faults({"npu_scatter_mean_grad": "off_by_one"})
    flags = "--ascend-min-mb", "0"
    with run_server(*flags, env=standin.env) as server, Client(server.url) as client:
        entry = get_backends(server)["ascend"]
        assert entry["available"]
        assert list(entry["excluded"]) == ["scatter_mean_grad"]
        assert "self-test" in entry["excluded"]["scatter_mean_grad"]
        assert "first call" in client.radius(**make_radius_call()).backend.skipped["ascend"]
        result = client.radius(**make_radius_call(), soc="910B3")
        assert (result.backend.name, result.tiling.ascend.limits) == ("ascend", [])

        standin.set_faults({"radius": "die", "import": "raise"})
        with pytest.raises(WorkerError, match="died from signal 9") as caught:
            client.radius(**make_radius_call(), backend="ascend")
        assert caught.value.status == 502
        assert not get_backends(server)["ascend"]["available"]
        assert client.radius(**make_radius_call()).backend.name == "numba"

        standin.set_faults({})
        wait_until(lambda: get_backends(server)["ascend"]["available"])
        assert client.radius(**make_radius_call()).backend.name == "ascend"
        (worker,) = list_workers(server.process.pid)
    assert not is_running(worker)


@pytest.mark.skipif(sys.platform != "linux", reason="Ascend's driver is for Linux")
def test_hung_worker_exits_when_service_is_killed(standin):
    with run_server(env=standin.env, wait_for="/healthz") as server:
        wait_until(lambda: get_backends(server)["ascend"]["available"])
        (worker,) = list_workers(server.process.pid)
        standin.set_faults({"radius": "hang"})
        with ThreadPoolExecutor(1) as thread:
            thread.submit(httpx.post, f"{server.url}/v1/ops/radius", json=ON_ASCEND, timeout=60)
            wait_until(standin.is_fault_triggered)
            server.process.kill()
        wait_until(lambda: not is_running(worker))


def test_service_without_npu_reports_tiling_and_declines(server, client):
    if get_backends(server)["ascend"].get("reason") != "no NPU found":
        pytest.skip("this machine has an NPU")
    result = client.radius(**make_radius_call(x=600), soc="910B1")
    assert result.backend.skipped["ascend"] == "no NPU found"
    assert result.tiling.ascend.data["numPointsX"] == 600
    assert [limit.code for limit in result.tiling.ascend.limits] == ["unsupported"]
    reply = httpx.post(f"{server.url}/v1/ops/radius", json=ON_ASCEND)
    assert (reply.status_code, reply.json()["field"]) == (409, "backend")
