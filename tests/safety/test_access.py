"""The default bind address, API key authentication, and cross-site request protection."""

import os
import subprocess
import sys

import psutil
import pytest
from pydantic import ValidationError

from pointserve import AuthError, Client
from pointserve.server.settings import Settings
from tests.safety.raw_http import PIPELINE_PATH, RADIUS_PATH, Connection, get, post

KEY = "correct horse"
AUTH_HEADERS = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def keyed_server(start_server):
    return start_server("--allow-unauthenticated", env={"POINTSERVE_API_KEY": KEY + "\n"})


@pytest.fixture(scope="module")
def open_server(start_server):
    """A server with authentication explicitly disabled, on loopback."""
    return start_server("--allow-unauthenticated", "--allowed-hosts", "a.example, Lidar.example")


def test_the_default_host_is_loopback(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == "LISTEN"] == ["127.0.0.1"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_a_public_host_requires_a_key_or_an_opt_out(host):
    with pytest.raises(ValidationError, match="--allow-unauthenticated"):
        Settings(host=host)
    assert Settings(host=host, allow_unauthenticated=True).host == host
    assert KEY not in repr(Settings(host=host, api_key=KEY))


def test_an_empty_key_is_rejected():
    rejected = subprocess.run(
        [sys.executable, "-m", "pointserve", "serve", "--port", "0"],
        env=os.environ | {"POINTSERVE_API_KEY": ""},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert rejected.returncode == 2
    assert "--api-key: the key must be" in rejected.stderr


@pytest.mark.parametrize("path", ["/", "/docs", "/openapi.json", "/healthz", "/readyz"])
def test_public_paths_need_no_key(keyed_server, path):
    assert get(keyed_server, path, {"Host": "probe.example"}).status == 200


def test_static_files_need_no_key_and_allow_no_path_traversal(keyed_server):
    assert get(keyed_server, "/static/absent.js").status == 404
    assert post(keyed_server, f"/static/..{RADIUS_PATH}").status in (404, 405)


@pytest.mark.parametrize("path", ["/v1/ops", "/v1/ops/radius", "/v1/backends", "/metrics"])
def test_other_paths_need_the_key(keyed_server, path):
    assert get(keyed_server, path).status == 401
    assert get(keyed_server, path, AUTH_HEADERS).status == 200


@pytest.mark.parametrize(
    "header_value",
    [None, "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", "Bearer \xe9"],
)
@pytest.mark.parametrize("path", [RADIUS_PATH, PIPELINE_PATH, "/v1/ops/absent"])
def test_a_wrong_key_is_rejected_before_the_body_is_read(keyed_server, path, header_value):
    with Connection(keyed_server) as connection:
        response = connection.send_request(
            path, b"", {"Authorization": header_value, "Content-Length": 99}
        ).read_response()
    assert response.status_and_code == (401, "unauthorized")
    assert response.headers["www-authenticate"] == "Bearer"


def test_the_client_sends_the_key_and_it_is_not_logged(keyed_server):
    with Client(keyed_server.url, api_key=KEY) as client:
        assert client.radius([[0.0]], [[0.0]], r=1).edges.shape == (2, 1)
    with Client(keyed_server.url) as client, pytest.raises(AuthError, match="needs a key"):
        client.radius([[0.0]], [[0.0]], r=1)
    assert (
        post(keyed_server, headers={"Authorization": f"bearer {KEY}", "Host": "a.b"}).status == 200
    )
    assert KEY not in keyed_server.log


@pytest.mark.parametrize(
    "origin", ["https://other.example", "null", "http://127.0.0.1:3000", "http://[", ""]
)
def test_a_cross_origin_request_is_rejected(server, open_server, origin):
    for service in server, open_server:
        response = post(service, headers={"Host": "127.0.0.1:8000", "Origin": origin})
        assert response.status_and_code == (403, "foreign_origin")


def test_cors_preflights_and_form_bodies_are_rejected(server):
    preflight_headers = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
    assert (
        "access-control-allow-origin"
        not in post(server, RADIUS_PATH, b"", preflight_headers, "OPTIONS").headers
    )
    for kind in None, "text/plain", "text/plain; application/json", "multipart/form-data":
        assert post(server, headers={"Content-Type": kind}).status == 415


@pytest.mark.parametrize("name", ["other.example", "127.0.0.1.other.example", "localhost.example"])
def test_dns_rebinding_is_rejected(server, open_server, name):
    headers = {"Host": f"{name}:8000", "Origin": f"http://{name}:8000"}
    for service in server, open_server:
        assert post(service, headers=headers).status_and_code == (403, "foreign_host")
    assert get(server, "/metrics", {"Host": name}).status_and_code == (403, "foreign_host")


@pytest.mark.parametrize("host", ["127.0.0.1:9", "localhost:8000", "[::1]:80", "10.1.2.3", "gpu1"])
def test_a_same_origin_request_is_accepted(server, open_server, host):
    for service in server, open_server:
        assert post(service, headers={"Host": host, "Origin": f"http://{host}"}).status == 200


def test_allowed_hosts_apply_only_to_requests_with_an_origin(open_server):
    assert post(open_server, headers={"Host": "pointserve.default.svc:8000"}).status == 200
    for host in "lidar.example", "127.0.0.1:8000":  # A proxy keeps the Host, or writes its own.
        assert (
            post(open_server, headers={"Host": host, "Origin": "https://lidar.example"}).status
            == 200
        )
