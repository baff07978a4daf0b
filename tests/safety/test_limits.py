"""A request past a limit is rejected in bounded memory, and the next request succeeds."""

import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import psutil
import pytest

from pointserve import Client, LimitError
from pointserve.server.settings import Settings
from tests.safety.raw_http import (
    MIB,
    PIPELINE_PATH,
    RADIUS_PATH,
    SCATTER_PATH,
    SMALL_CALL,
    Connection,
    PeakMemory,
    encode_call,
    encode_large_reply_call,
    get,
    get_metric,
    post,
    wait_until_idle,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

JSON_HEADERS = {"Content-Type": "application/json"}
CHUNKED_HEADERS = {"Content-Length": None, "Transfer-Encoding": "chunked"}
BUDGET_MIB = 64


@pytest.fixture(scope="module")
def limited_server(start_server):
    """A server with low limits, under RLIMIT_DATA in case they fail."""
    server = start_server(
        "--max-body-mb=8", "--max-json-mb=4", f"--max-memory-mb={BUDGET_MIB}", "--threads=2"
    )
    process = psutil.Process(server.process.pid)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 512 * MIB,) * 2)
    return server


def encode_chunked(content, size=1 << 16):
    chunks = [content[offset : offset + size] for offset in range(0, len(content), size)] + [b""]
    return b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)


def encode_coincident_radius_call(backend):
    points = np.zeros((300_000, 3), np.float32)
    return encode_call({"x": points, "y": points}, {"r": 1}, backend=backend)


def encode_doubling_pipeline():
    steps = [
        {"name": f"s{i}", "op": "concat", "inputs": dict.fromkeys(["x1", "x2"], source)}
        for i, source in enumerate(["a", *(f"s{i}.out" for i in range(40))])
    ]
    return encode_call({"a": np.ones(8)}, steps=steps, outputs=["s40.out"])


def encode_repeated_array(item, count=4_000_000):
    return b"\xdd" + count.to_bytes(4, "big") + item * count


OVERSIZED_REQUESTS = {
    "a declared terabyte": lambda: (RADIUS_PATH, b"", {"Content-Length": 1 << 40}),
    "a large body": lambda: (RADIUS_PATH, bytes(9 * MIB), {}),
    "a large body in chunks": lambda: (
        RADIUS_PATH,
        encode_chunked(bytes(40 * MIB)),
        CHUNKED_HEADERS,
    ),
    "a large JSON body": lambda: (RADIUS_PATH, b" " * (5 * MIB), JSON_HEADERS),
    "JSON of empty lists": lambda: (RADIUS_PATH, b"[" + b"[]," * MIB + b"[]]", JSON_HEADERS),
    "attributes of empty maps": lambda: (
        RADIUS_PATH,
        SMALL_CALL[:-1] + encode_repeated_array(b"\x80"),
        {},
    ),
    "millions of steps": lambda: (
        PIPELINE_PATH,
        b"\x83\xa6inputs\x80\xa7outputs\x90\xa5steps" + encode_repeated_array(b"\x80"),
        {},
    ),
    "a key of megabytes": lambda: (
        RADIUS_PATH,
        msgpack.packb({"\U0001f600" + "k" * 7 * MIB: 0}),
        {},
    ),
    "90 billion edges, on Numba": lambda: (RADIUS_PATH, encode_coincident_radius_call("numba"), {}),
    "90 billion edges, on NumPy": lambda: (RADIUS_PATH, encode_coincident_radius_call("numpy"), {}),
    "a terabyte of zeros": lambda: (SCATTER_PATH, encode_large_reply_call(1 << 20), {}),
    "a tensor doubled 40 times": lambda: (PIPELINE_PATH, encode_doubling_pipeline(), {}),
}


@pytest.mark.parametrize("case", OVERSIZED_REQUESTS)
def test_an_oversized_request_is_rejected_in_bounded_memory(limited_server, case):
    request = OVERSIZED_REQUESTS[case]()
    peak = PeakMemory(limited_server)
    response = post(limited_server, *request)
    assert response.status == 413
    assert "limit" in response.problem["detail"]
    assert peak.mib < BUDGET_MIB + 16
    assert post(limited_server).status == 200
    wait_until_idle(limited_server)


@pytest.mark.parametrize("total_mib", [512, 1024, 4096, 65_536])
def test_the_default_limits_together_fit_the_machine(limited_server, monkeypatch, total_mib):
    monkeypatch.setattr("pointserve.server.settings.get_memory_limit", lambda: total_mib * MIB)
    settings = Settings()
    process_mib = psutil.Process(limited_server.process.pid).memory_info().rss / MIB
    assert total_mib / 8 < settings.max_memory_mb + settings.max_queue_mb < total_mib - process_mib
    assert settings.max_body_mb == min(1024, settings.max_queue_mb)


def test_a_chunked_body_below_the_limit_is_accepted(limited_server):
    values = np.arange(500_000, dtype=np.float32)
    content = encode_chunked(encode_call({"x": values}), 9973)
    np.testing.assert_array_equal(
        post(limited_server, "/v1/ops/relu", content, CHUNKED_HEADERS).get_output("out"), values
    )


def test_the_client_receives_a_413_during_its_upload(limited_server):
    with Client(limited_server.url) as client:
        with pytest.raises(LimitError, match="the limit for its type is 8,388,608"):
            client.relu(np.zeros(200 * MIB, np.uint8))
        assert client.relu([-1.0, 2.0]).out.tolist() == [0, 2]


def test_oversized_headers_and_malformed_http_get_a_400(limited_server):
    with Connection(limited_server) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: a\r\nX: " + b"x" * 65_536)
        assert "headers exceed" in connection.read_response().problem["detail"]
    assert get(limited_server, "/", {"Content-Length": "-1"}).status_and_code == (400, "bad_http")


def test_calls_that_exceed_the_budget_together_are_serialized(limited_server):
    peak = PeakMemory(limited_server)

    def fill(value):
        ones = np.full((2500, 1), value, np.float32)
        out = client.multiply(ones, np.ones((1, 4096), np.float32)).out
        return out.min(), out.max()

    with Client(limited_server.url) as client, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(fill, range(6))) == [(value, value) for value in range(6)]
    assert peak.mib < BUDGET_MIB + 16
    wait_until_idle(limited_server)


def test_an_unread_reply_counts_as_memory_but_small_calls_pass(limited_server):
    with (
        Connection(limited_server) as slow,
        Connection(limited_server) as second,
        Connection(limited_server) as third,
    ):
        content = encode_large_reply_call(40)
        slow.send_request(SCATTER_PATH, content).recv(1, socket.MSG_PEEK)  # The reply has begun.
        assert get_metric(limited_server, "memory_bytes") > 38 * MIB
        for connection in second, third:
            connection.send_request(SCATTER_PATH, content)
        # The earlier request waits for memory, and the later one is rejected.
        [rejected], _, _ = select.select([second, third], [], [], 60)
        assert rejected.read_response().status_and_code == (503, "memory_busy")
        assert post(limited_server).status == 200
        waiting = second if rejected is third else third
        assert slow.read_response().status == waiting.read_response().status == 200
    wait_until_idle(limited_server)
