"""The clients' retries, proxies and transports, against a stub server with scripted responses."""

import asyncio
import gzip
import os
import random
import shutil
import socket
import ssl
import subprocess
import threading
import time
from collections import namedtuple
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from pointserve import (
    AsyncClient,
    BusyError,
    Client,
    DeadlineError,
    InputError,
    UnreachableError,
    WorkerError,
)
from pointserve.core.results import BackendChoice, Reply, Tiling, Timing
from pointserve.wire.messages import write_reply
from pointserve.wire.msgpack_format import MsgpackFormat
from pointserve.wire.problems import MEDIA_TYPE, write_problem
from tests.support.server import find_free_port


def encode_response(status, body, media_type, extra_headers=""):
    head = f"HTTP/1.0 {status} X\r\ncontent-type: {media_type}\r\ncontent-length: {len(body)}\r\n"
    return f"{head}{extra_headers}\r\n".encode() + body


def encode_error(error, extra_headers=""):
    return encode_response(error.status, write_problem(error), MEDIA_TYPE, extra_headers)


def encode_reply_body(edges):
    reply = Reply({"edges": edges}, BackendChoice("numpy", {}), Tiling(1, []), Timing())
    return b"".join(write_reply(MsgpackFormat(), reply))


EDGES = np.array([[0], [0]], np.int32)
SUCCESS = encode_response(200, encode_reply_body(EDGES), "application/msgpack")
BUSY = encode_error(BusyError("full"))

StubRequest = namedtuple("StubRequest", "path headers body connection")


@contextmanager
def run_stub_server(*responses, ssl_context=None):
    """Yield the URL and the list of requests. The last response repeats; None hangs."""
    requests, stop_event = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            requests.append(StubRequest(self.path, self.headers, body, self.connection))
            if (response := responses[min(len(requests), len(responses)) - 1]) is None:
                stop_event.wait()
            else:
                self.close_connection = not response.startswith(b"HTTP/1.1 200 X")
                with suppress(ConnectionError):
                    self.wfile.write(response)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if ssl_context else 'http'}://127.0.0.1:{server.server_port}", requests
        finally:
            stop_event.set()
            server.shutdown()


def call_sync(url, **options):
    with Client(url, **options) as client:
        return client.radius([[0.0]], [[0.0]], r=1)


def call_async(url, **options):
    async def main():
        async with AsyncClient(url, **options) as client:
            return await client.radius([[0.0]], [[0.0]], r=1)

    return asyncio.run(main())


@pytest.fixture(params=[call_sync, call_async])
def call(request):
    return request.param


@pytest.fixture
def delays(monkeypatch):
    """The delays of the synchronous client, which are recorded instead of slept."""
    recorded = []
    monkeypatch.setattr("pointserve.client.clients.time", SimpleNamespace(sleep=recorded.append))
    return recorded


@pytest.fixture
def set_proxy(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    return monkeypatch.setenv


@pytest.mark.parametrize(
    "failure",
    [
        BUSY,
        encode_response(500, b"the replica died", "text/plain"),
        encode_response(502, b"<h1>Bad Gateway</h1>", "text/html"),
        b"",
        SUCCESS[:-9],
    ],
    ids=["503", "proxy 500", "proxy 502", "no response", "truncated response"],
)
def test_a_transient_failure_is_retried_with_the_same_body(call, failure):
    with run_stub_server(failure, failure, SUCCESS) as (url, requests):
        np.testing.assert_array_equal(call(url).edges, EDGES)
    assert [request.body for request in requests] == [requests[0].body] * 3


def test_a_retry_leaves_the_global_random_state_unchanged(call):
    with run_stub_server(BUSY, SUCCESS) as (url, requests):
        state = random.getstate()
        call(url)
        assert random.getstate() == state
    assert len(requests) == 2


@pytest.mark.parametrize("parameters", ["", "; charset=utf-8"])
@pytest.mark.parametrize("error_type", [WorkerError, DeadlineError, InputError])
def test_an_error_from_the_service_is_not_retried(call, error_type, parameters):
    problem = write_problem(error_type("no"))
    response = encode_response(error_type.status, problem, MEDIA_TYPE + parameters)
    with (
        run_stub_server(response, SUCCESS) as (url, requests),
        pytest.raises(error_type, match="no"),
    ):
        call(url)
    assert len(requests) == 1


def test_a_charset_parameter_on_the_reply_is_ignored(call):
    response = encode_response(200, encode_reply_body(EDGES), "Application/Msgpack; charset=utf-8")
    with run_stub_server(response) as (url, _):
        np.testing.assert_array_equal(call(url).edges, EDGES)


LARGE_EDGES = np.arange(200_000, dtype=np.int32).reshape(2, -1)
LARGE_BODY = encode_reply_body(LARGE_EDGES)
OPEN_HEADERS = b"HTTP/1.1 200 OK\r\nContent-Type: application/msgpack\r\nConnection: close\r\n"
RESPONSES_BY_FRAMING = {
    "content length": encode_response(200, LARGE_BODY, "application/msgpack"),
    "end of stream": OPEN_HEADERS + b"\r\n" + LARGE_BODY,
    "chunked": OPEN_HEADERS
    + b"Transfer-Encoding: chunked\r\n\r\n"
    + b"".join(b"%x\r\n%s\r\n" % (len(c), c) for c in (LARGE_BODY[:9], LARGE_BODY[9:], b"")),
    "informational": b"HTTP/1.1 103 Early Hints\r\nLink: </>\r\n\r\n"
    + encode_response(200, LARGE_BODY, "application/msgpack"),
    "gzip": encode_response(
        200, gzip.compress(LARGE_BODY, 1), "application/msgpack", "content-encoding: gzip\r\n"
    ),
}


@pytest.mark.parametrize("framing", RESPONSES_BY_FRAMING)
def test_each_framing_of_a_response_is_read(call, framing):
    with run_stub_server(RESPONSES_BY_FRAMING[framing]) as (url, _):
        edges = call(url, retry_for=0).edges
    np.testing.assert_array_equal(edges, LARGE_EDGES)
    assert edges.flags.writeable


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (b"SSH-2.0-OpenSSH\r\n", "the response is invalid"),
        (OPEN_HEADERS + b"a: b\r\n" * 50_000, "headers exceed 131,072 bytes"),
        (RESPONSES_BY_FRAMING["chunked"][:-9], "closed before the response ended"),
    ],
    ids=["not HTTP", "oversized headers", "truncated chunk"],
)
def test_an_invalid_response_is_reported(call, response, reason):
    with run_stub_server(response) as (url, _), pytest.raises(UnreachableError, match=reason):
        call(url, retry_for=0)


def test_the_request_has_the_path_prefix_and_the_key(call):
    with run_stub_server(SUCCESS) as (url, requests):
        call(f"{url}/lidar/", api_key="key")
    [request] = requests
    assert request.path == "/lidar/v1/ops/radius"
    assert request.headers["authorization"] == "Bearer key"
    assert request.headers["host"] == url.removeprefix("http://")


def test_a_connection_is_reused_until_the_server_closes_it():
    keep_alive = SUCCESS.replace(b"HTTP/1.0", b"HTTP/1.1")
    with run_stub_server(keep_alive) as (url, requests), Client(url, retry_for=0) as client:
        for index in range(3):
            client.radius([[0.0]], [[0.0]], r=1)
            if index == 1:
                requests[index].connection.shutdown(socket.SHUT_RDWR)
    assert requests[0].connection is requests[1].connection is not requests[2].connection


NOW = 1_800_000_000


@pytest.mark.parametrize(
    ("retry_after", "expected"),
    [
        ("7", 7),
        (formatdate(NOW + 30, usegmt=True), 30),
        (formatdate(NOW - 30, usegmt=True), 0),
        (time.asctime(time.gmtime(NOW + 9)), 9),
        ("soon", 0),
    ],
)
def test_retry_after_sets_the_minimum_delay(monkeypatch, delays, retry_after, expected):
    monkeypatch.setattr("pointserve.client.retries.time", lambda: NOW)
    response = encode_error(BusyError("full"), f"retry-after: {retry_after}\r\n")
    with run_stub_server(response, SUCCESS) as (url, _):
        call_sync(url, retry_for=300)
    assert delays == [pytest.approx(expected, abs=0.051)]


@pytest.mark.parametrize("limit", [{"retry_for": 0}, {"retry_for": 0.2}])
def test_retries_stop_after_retry_for(call, limit):
    with run_stub_server(BUSY) as (url, _), pytest.raises(BusyError, match="full"):
        call(url, **limit)


def test_a_delay_longer_than_the_timeout_is_not_waited_for(delays):
    response = encode_error(BusyError("full"), "retry-after: 50\r\n")
    with run_stub_server(response, SUCCESS) as (url, _), pytest.raises(BusyError):
        call_sync(url, timeout=40)
    assert delays == []


def test_a_broken_connection_is_retried_eight_times(delays):
    with run_stub_server(b"") as (url, requests), pytest.raises(UnreachableError, match=url):
        call_sync(url)
    assert (len(requests), len(delays)) == (9, 8)


def test_a_timeout_is_not_retried(call):
    with run_stub_server(None) as (url, requests), pytest.raises(DeadlineError, match=r"0\.3 s"):
        call(url, timeout=0.3)
    assert len(requests) <= 1


def test_a_service_that_never_responded_is_not_retried(delays):
    with pytest.raises(ConnectionError, match=r"no answer from http://127\.0\.0\.1"):
        call_sync(f"http://127.0.0.1:{find_free_port()}")
    assert delays == []


def test_loopback_bypasses_the_proxy(call, set_proxy):
    with (
        run_stub_server(SUCCESS) as (url, _),
        run_stub_server(SUCCESS) as (proxy, proxied_requests),
    ):
        set_proxy("http_proxy", proxy)
        set_proxy("all_proxy", "socks4://127.0.0.1:1")
        call(url)
    assert not proxied_requests


def test_other_hosts_use_the_proxy(call, set_proxy):
    with run_stub_server(SUCCESS) as (proxy, proxied_requests):
        set_proxy("http_proxy", proxy)
        call("http://service.invalid")
    assert len(proxied_requests) == 1


@pytest.mark.parametrize("scheme", ["socks5", "socks4"])
def test_an_unusable_socks_proxy_gives_an_unreachable_error(call, set_proxy, scheme):
    set_proxy("ALL_PROXY", f"{scheme}://127.0.0.1:{find_free_port()}")
    with pytest.raises(UnreachableError):
        call("http://service.invalid")


def test_a_custom_transport_receives_the_prefixed_url_and_the_key(call):
    requests = []

    def handle_request(request):
        requests.append((str(request.url), request.headers["authorization"]))
        headers = {"content-type": "application/msgpack"}
        return httpx.Response(200, headers=headers, content=encode_reply_body(EDGES))

    transport = httpx.MockTransport(handle_request)
    result = call("http://service.invalid/lidar/", api_key="key", transport=transport)
    np.testing.assert_array_equal(result.edges, EDGES)
    assert requests == [("http://service.invalid/lidar/v1/ops/radius", "Bearer key")]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_verify_selects_the_trusted_certificates(call, tmp_path):
    certificate = tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-noenc", "-subj", "/CN=test"]
    command += [
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-keyout",
        certificate,
        "-out",
        certificate,
    ]
    subprocess.run(command, check=True, capture_output=True)
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(certificate)
    with run_stub_server(SUCCESS, ssl_context=server_context) as (url, _):
        with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
            call(url)
        result = call(url, verify=ssl.create_default_context(cafile=certificate))
    np.testing.assert_array_equal(result.edges, EDGES)


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://host", "http://", "http://a:b"])
def test_an_invalid_url_is_rejected(url):
    with pytest.raises(InputError, match="expected one like http://host:8000"):
        Client(url)
