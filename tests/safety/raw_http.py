"""Raw HTTP requests, and helpers that read a server's metrics and resource usage."""

import http.client
import json
import re
import socket
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_until

MIB = 1 << 20
MSGPACK_HEADERS = {"Content-Type": "application/msgpack"}
RADIUS_PATH, SCATTER_PATH, PIPELINE_PATH = "/v1/ops/radius", "/v1/ops/scatter_mean", "/v1/pipeline"


def encode_call(inputs, attrs=None, **options):
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    tensors = {
        name: {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}
        for name, array in arrays.items()
    }
    return msgpack.packb({"inputs": tensors, **({"attrs": attrs} if attrs else {}), **options})


def create_cloud(points, seed=0):
    return np.random.default_rng(seed).random((points, 3), np.float32)


SMALL_CALL = encode_call({"x": create_cloud(1), "y": create_cloud(1)}, {"r": 1})


def encode_long_call(points=100_000):
    """Return a radius call that runs for minutes on the NumPy backend, in little memory."""
    return encode_call(
        {"x": create_cloud(points), "y": create_cloud(points)}, {"r": 1e-6}, backend="numpy"
    )


def encode_large_reply_call(mib):
    """Return a small scatter_mean call whose reply has `mib` MiB."""
    inputs = {"src": np.ones((1, 256), np.float32), "index": [0]}
    return encode_call(inputs, {"dim_size": mib * 1024}, outputs=["out"])


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def problem(self):
        assert self.headers["content-type"] == "application/problem+json"
        return json.loads(self.body)

    @property
    def status_and_code(self):
        return self.status, self.problem["code"]

    def get_output(self, name):
        assert self.status == 200, self.body
        tensor = msgpack.unpackb(self.body)["outputs"][name]
        return np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


class Connection(socket.socket):
    """A client socket that can send partial requests."""

    def __init__(self, server):
        super().__init__()
        self.settimeout(60)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connect(("127.0.0.1", server.port))

    def send_request(self, path, content=b"", headers=None, method="POST"):
        """Send the headers and `content`. A header whose value is None is omitted."""
        fields = {
            "Host": "127.0.0.1",
            **MSGPACK_HEADERS,
            "Content-Length": len(content),
            **(headers or {}),
        }
        lines = [f"{name}: {value}\r\n" for name, value in fields.items() if value is not None]
        self.sendall(
            f"{method} {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode("latin-1") + content
        )
        return self

    def read_response(self):
        with http.client.HTTPResponse(self) as response:
            response.begin()
            return Response(response.status, response.headers, response.read())


def post(server, path=RADIUS_PATH, content=SMALL_CALL, headers=None, method="POST"):
    with Connection(server) as connection:
        return connection.send_request(path, content, headers, method).read_response()


def get(server, path, headers=None):
    return post(server, path, b"", headers, "GET")


def start_partial_upload(server, size=None):
    """Send the first byte of SMALL_CALL, and return the connection once the request is queued."""
    before = get_metric(server, "queue_requests")
    connection = Connection(server).send_request(
        RADIUS_PATH, SMALL_CALL[:1], {"Content-Length": size or len(SMALL_CALL)}
    )
    wait_until(lambda: get_metric(server, "queue_requests") > before)
    return connection


def get_samples(server):
    families = text_string_to_metric_families(get(server, "/metrics").body.decode())
    return [sample for family in families for sample in family.samples]


def get_metric(server, name, **labels):
    return sum(
        sample.value
        for sample in get_samples(server)
        if sample.name == f"pointserve_{name}" and labels.items() <= sample.labels.items()
    )


def wait_until_idle(server, timeout=60):
    """Wait until the queue and the memory budget are empty."""
    gauges = "queue_requests", "queue_bytes", "memory_bytes"
    wait_until(lambda: not any(get_metric(server, name) for name in gauges), timeout)


def get_cpu_seconds(server):
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


def wait_until_computing(server):
    before = get_cpu_seconds(server)
    wait_until(lambda: get_cpu_seconds(server) > before + 0.15)


class PeakMemory:
    """The peak increase of a server's resident memory since construction. Linux only."""

    def __init__(self, server):
        self._directory = Path(f"/proc/{server.process.pid}")
        (self._directory / "clear_refs").write_text("5")
        self._initial_mib = self._read_peak_mib()

    @property
    def mib(self):
        return self._read_peak_mib() - self._initial_mib

    def _read_peak_mib(self):
        return int(re.search(r"VmHWM:\s*(\d+)", (self._directory / "status").read_text())[1]) / 1024
