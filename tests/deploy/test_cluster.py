"""The service on a local Ray cluster. The tests share one, and the last of them stops it."""

import ipaddress
import re
import socket
import subprocess
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import numpy as np
import psutil
import pytest

from pointserve import AuthError, Client, InputError, PointserveError, ops, simulate_scan
from pointserve.cli.cluster import RAY_REQUIREMENT
from pointserve.server.settings import Settings
from tests.deploy.local_cluster import COMMAND, KEY, run_cluster
from tests.models.pipeline import voxels

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the extra ray")

POINTS = simulate_scan(8000)[0][:, :3]
AUTH_HEADERS = {"authorization": f"Bearer {KEY}"}
RADIUS_ATTRS = {"r": 0.8, "max_num_neighbors": 32}


@pytest.fixture(scope="module")
def cluster():
    with run_cluster("--replicas", 2, "--model", "voxels=tests.models.pipeline:voxels") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def edges():
    return ops.radius(POINTS, POINTS, **RADIUS_ATTRS, backend="numpy").edges


def is_loopback(text):
    return ipaddress.ip_address(text.removeprefix("::ffff:")).is_loopback


def iter_listening_addresses(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield from (c.laddr for c in process.net_connections() if not c.raddr)


def test_the_proxy_forwards_results_and_errors(cluster, edges):
    with Client(cluster.url, api_key=KEY, retry_for=0) as client:
        np.testing.assert_array_equal(client.radius(POINTS, POINTS, **RADIUS_ATTRS).edges, edges)
        with pytest.raises(InputError, match="shape"):
            client.radius(POINTS[0], POINTS, **RADIUS_ATTRS)
    with Client(cluster.url) as unauthenticated_client, pytest.raises(AuthError):
        unauthenticated_client.radius(POINTS, POINTS, **RADIUS_ATTRS)
    for path in "/readyz", "/openapi.json":
        assert httpx.get(cluster.url + path).status_code == 200


def test_replicas_serve_a_model_from_the_working_directory(cluster, scan):
    with Client(cluster.url, api_key=KEY, retry_for=0) as client:
        actual = client.infer("voxels", points=scan.points)
    np.testing.assert_equal(actual.outputs, voxels.run(points=scan.points).outputs)


def test_a_replica_opens_no_npu_without_the_flag(cluster):
    backends = httpx.get(f"{cluster.url}/v1/backends", headers=AUTH_HEADERS).json()
    [ascend] = [backend for backend in backends if backend["name"] == "ascend"]
    assert "no NPU found" not in ascend["reason"]


def test_every_port_is_on_loopback(cluster):
    assert len(cluster.find_replicas()) == 2
    addresses = list(iter_listening_addresses([cluster.command_process, *cluster.find_processes()]))
    assert len(addresses) > 5
    assert [address for address in addresses if not is_loopback(address.ip)] == []


def test_killing_a_replica_under_load_loses_no_request(cluster, edges):
    stop, results = threading.Event(), []

    def call_until_stopped():
        with Client(cluster.url, api_key=KEY) as client:
            while not stop.is_set():
                results.append(
                    np.array_equal(client.radius(POINTS, POINTS, **RADIUS_ATTRS).edges, edges)
                )

    def wait_for_results(count):
        target_count = len(results) + count
        cluster.wait_until(lambda: len(results) >= target_count or any(c.done() for c in futures))

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(call_until_stopped) for _ in range(8)]
        try:
            wait_for_results(30)
            killed_replica = cluster.find_replicas()[0]
            killed_replica.kill()
            wait_for_results(60)
        finally:
            stop.set()
    for future in futures:
        future.result()
    assert all(results)
    cluster.wait_until(lambda: len(set(cluster.find_replicas()) - {killed_replica}) == 2)


def test_the_command_deploys_to_an_existing_cluster(cluster):
    (gcs,) = [process for process in cluster.find_processes() if process.name() == "gcs_server"]
    (address,) = iter_listening_addresses([gcs])
    flags = ["--address", f"127.0.0.1:{address.port}", "--replicas", "1", "--max-json-mb", "1"]
    subprocess.run([*COMMAND, *flags], env=cluster.env, check=True, timeout=300)
    reply = httpx.post(f"{cluster.url}/v1/ops/radius", json=[0] * 2**20, headers=AUTH_HEADERS)
    assert reply.status_code == 413
    assert httpx.get(f"{cluster.url}/v1/ops").status_code == 401


def test_the_cluster_drains_on_sigterm_and_used_only_loopback(cluster):
    def run_slow_call():
        with Client(cluster.url, api_key=KEY, retry_for=0) as client:
            return client.radius(POINTS, np.tile(POINTS, (3, 1)), **RADIUS_ATTRS, backend="numpy")

    def is_request_in_flight():
        metrics = httpx.get(f"{cluster.url}/metrics", headers=AUTH_HEADERS).text
        return "pointserve_queue_requests 1" in metrics

    processes = cluster.find_processes()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(run_slow_call)
        cluster.wait_until(is_request_in_flight)
        cluster.command_process.terminate()
        assert call.result().edges.size
    assert cluster.process.wait(120) == 0
    _, alive = psutil.wait_procs(processes, 30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    if not cluster.is_traced:
        pytest.skip("needs strace to see the addresses")
    used = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', cluster.trace))
    assert "127.0.0.1" in used
    assert [address for address in used if not is_loopback(address)] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--replicas", "3", "--max-replicas", "2"], "--max-replicas is 2"),
        (["--host", "0.0.0.0"], "--api-key"),
        (["--ascend-devices", "0,1"], "use --npu"),
        (["--cuda-devices", "0,1"], "use --gpu"),
        (["--address", "127.0.0.1:{listener}"], "--api-key"),
        (["--port", "{listener}"], "in use"),
    ],
)
def test_invalid_flags_are_rejected_before_ray_starts(flags, message):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = [flag.format(listener=listener.getsockname()[1]) for flag in flags]
        completed = subprocess.run([*COMMAND, *flags], capture_output=True, text=True, timeout=60)
    assert completed.returncode == 2
    assert message in completed.stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
class TestReplicaSettings:
    def test_the_default_memory_limits_are_proportional_to_the_cpus(self):
        from pointserve.cluster.replica import create_replica_settings

        whole, quarter = (create_replica_settings({"threads": n}, 8, []) for n in (8, 2))
        assert quarter.max_memory_mb == whole.max_memory_mb // 4
        assert quarter.max_queue_mb == whole.max_queue_mb // 4
        assert create_replica_settings({"max_memory_mb": 77}, 8, []).max_memory_mb == 77

    @pytest.mark.parametrize(("npu_ids", "expected"), [([], "none"), (["5"], "0")])
    def test_only_the_assigned_npus_are_opened(self, npu_ids, expected):
        from pointserve.cluster.replica import create_replica_settings

        assert create_replica_settings({}, 8, npu_ids).ascend_devices == expected

    @pytest.mark.parametrize(("gpu_ids", "expected"), [([], "none"), (["3"], "0")])
    def test_only_the_assigned_gpus_are_opened(self, gpu_ids, expected):
        from pointserve.cluster.replica import create_replica_settings

        assert create_replica_settings({}, 8, [], gpu_ids).cuda_devices == expected

    def test_the_key_is_not_in_the_arguments(self):
        from pointserve.cluster.deployment import ReplicaConfig, get_replica_arguments

        arguments = get_replica_arguments(Settings(api_key=KEY, port=9), ReplicaConfig(1, 1, 2, 0))
        assert arguments["port"] == 9
        assert KEY not in repr(arguments)


def test_a_failed_deployment_reports_the_replicas_error(monkeypatch):
    from pointserve.cluster import deployment

    reason = "--model a=absent:model failed to load: ModuleNotFoundError: No module named 'absent'"
    status = SimpleNamespace(
        message=f"Traceback:\n...\npointserve.core.errors.InputError: {reason}\n"
    )
    serve = mock.Mock(**{"run.side_effect": RuntimeError("Failed to update the deployments")})
    serve.status().applications = {
        "pointserve": SimpleNamespace(deployments={"pointserve": status})
    }
    monkeypatch.setattr(deployment, "serve", serve)
    monkeypatch.setattr(deployment, "_connect_to_ray", lambda _: nullcontext())
    with pytest.raises(PointserveError) as raised:
        deployment.deploy_to_cluster("auto", Settings(), deployment.ReplicaConfig(1, 1, 1, 0))
    assert str(raised.value) == f"the replicas did not start: {reason}"


def test_the_install_hint_names_the_pinned_ray():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["ray"] == [RAY_REQUIREMENT]
