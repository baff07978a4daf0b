"""Protocol upgrades, redirects, and bodies that arrive in several reads."""

import json
import shutil
import subprocess
from urllib.parse import urljoin

import numpy as np
import pytest

from tests.safety.raw_http import (
    RADIUS_PATH,
    SMALL_CALL,
    Connection,
    encode_call,
    get,
    get_metric,
    post,
    start_partial_upload,
    wait_until_idle,
)

H2C_HEADERS = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"}
CHUNKED_CALL = b"%x\r\n%s\r\n0\r\n\r\n" % (len(SMALL_CALL), SMALL_CALL)


@pytest.mark.parametrize("split", [0, 5, None])
@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (SMALL_CALL, {"Content-Length": len(SMALL_CALL)}),
        (CHUNKED_CALL, {"Content-Length": None, "Transfer-Encoding": "chunked"}),
    ],
    ids=["content length", "chunked"],
)
def test_an_h2c_upgrade_is_ignored_and_the_connection_is_reused(server, content, headers, split):
    first_part = content[:split]
    with Connection(server) as connection:
        for _ in range(2):
            connection.send_request(RADIUS_PATH, first_part, H2C_HEADERS | headers)
            connection.sendall(content[len(first_part) :])
            assert connection.read_response().get_output("edges").shape == (2, 1)


def test_an_upgrade_with_connection_close_or_without_a_body(server):
    assert post(server, headers=H2C_HEADERS | {"Connection": "close, Upgrade"}).status == 200
    assert get(server, "/healthz", {"Connection": "Upgrade", "Upgrade": "websocket"}).status == 200


def test_pipelined_large_bodies_are_separated(server):
    arrays = [np.arange(size, dtype=np.float32) for size in (1_000_003, 2, 300_001)]
    with Connection(server) as connection:
        for array in arrays:
            content = encode_call(
                {"src": array[:, None], "index": np.zeros(len(array), "i4")},
                {"dim": 0},
                outputs=["out"],
            )
            connection.send_request("/v1/ops/scatter_max", content)
        connection.send_request("/healthz", headers={"Connection": "close"}, method="GET")
        with connection.makefile("rb") as stream:
            responses = stream.read().split(b"HTTP/1.1 200 OK")[1:]
    assert len(responses) == 4
    for array, response in zip(arrays, responses, strict=False):
        assert response.endswith(array[-1].tobytes())


def test_a_disconnect_during_an_upload_frees_its_queue_slot(server):
    labels = {"operator": "radius", "status": "499"}
    disconnect_count = get_metric(server, "requests_total", **labels)
    start_partial_upload(server, 1 << 20).close()
    wait_until_idle(server)
    assert get_metric(server, "requests_total", **labels) == disconnect_count + 1


def test_connect_is_rejected(server):
    response = post(server, f"127.0.0.1:{server.port}", b"", method="CONNECT")
    assert response.status_and_code == (400, "bad_http")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_with_http2(server):
    request = {"inputs": {"x": {"dtype": "int8", "shape": [2], "data": [-1, 7]}}}
    command = ["curl", "--http2", f"{server.url}/v1/ops/relu", "--json", json.dumps(request)]
    assert json.loads(subprocess.check_output(command))["outputs"]["out"]["data"] == [0, 7]


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/docs/", "/docs"), ("/v1/ops/radius/", "/v1/ops/radius"), ("/v1/ops/?a=1", "/v1/ops?a=1")],
)
def test_a_trailing_slash_redirects_within_the_proxy_prefix(server, path, expected):
    response, base_url = get(server, path), "https://proxy.invalid/prefix"
    assert response.status == 307
    assert urljoin(base_url + path, response.headers["location"]) == base_url + expected
