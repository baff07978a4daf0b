"""Metrics and one log line per request, with client-supplied text escaped."""

import re

import pytest

from tests.safety.raw_http import (
    PIPELINE_PATH,
    RADIUS_PATH,
    SCATTER_PATH,
    create_cloud,
    encode_call,
    get,
    get_metric,
    get_samples,
    post,
)
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def fresh_server(start_server):
    return start_server()


def find_log_line(server, response):
    id_field = f"id={response.headers['x-request-id']} "
    wait_until(lambda: id_field in server.log)
    [line] = [line for line in server.log.splitlines() if id_field in line]
    return line


def test_requests_are_counted_by_operator_backend_and_status(fresh_server):
    points = {"x": create_cloud(1), "y": create_cloud(1)}
    step = {"op": "radius", "inputs": {"x": "x", "y": "y"}, "attrs": {"r": 1}}
    steps = [{"name": name, "backend": name, **step} for name in ("numpy", "numba")]
    for backend in "auto", "numpy", "numpy":
        post(fresh_server, RADIUS_PATH, encode_call(points, {"r": 1}, backend=backend))
    post(fresh_server, RADIUS_PATH, encode_call(points, {"r": -1}, backend="numba"))
    post(fresh_server, PIPELINE_PATH, encode_call(points, steps=steps, outputs=["numba.edges"]))
    for operator, backend, status, count in [
        ("radius", "numba", "200", 1),
        ("radius", "numpy", "200", 2),
        ("radius", "numba", "422", 1),
        ("pipeline", "several", "200", 1),
    ]:
        labels = {"operator": operator, "backend": backend, "status": status}
        assert get_metric(fresh_server, "requests_total", **labels) == count
    assert get_metric(fresh_server, "request_seconds_count", operator="radius") == 4
    assert get_metric(fresh_server, "ready") == 1


def test_each_request_logs_one_line_with_its_id(fresh_server):
    response = post(fresh_server, headers={"X-Request-ID": "trace-7"})
    assert response.headers["x-request-id"] == "trace-7"
    expected = "path='/v1/ops/radius' status=200 code=ok operator=radius backend=numba"
    assert expected in find_log_line(fresh_server, response)
    assert f"out={len(response.body)} " in find_log_line(fresh_server, response)
    assert "status=404 code=not_found" in find_log_line(fresh_server, get(fresh_server, "/absent"))


def test_the_log_contains_no_tensor_data(fresh_server):
    response = post(
        fresh_server,
        SCATTER_PATH,
        encode_call({"src": [1.0], "index": [987654321]}, {"dim_size": 1}),
    )
    assert "987654321" in response.problem["detail"]
    assert "status=422" in find_log_line(fresh_server, response)
    assert "987654321" not in fresh_server.log


@pytest.mark.parametrize("header_value", ["a b", "id=1 status=200", "\xe9", "x" * 999, '"'])
def test_an_invalid_request_id_is_replaced(fresh_server, header_value):
    response = post(fresh_server, headers={"X-Request-ID": header_value})
    assert re.fullmatch("[0-9a-f]{16}", response.headers["x-request-id"])


def test_client_text_is_escaped_in_logs_and_absent_from_labels(fresh_server):
    response = post(fresh_server, "/v1/ops/forged%0Aid=1%1B[2J%E2%80%A8%25s'")
    assert r"/v1/ops/forged\nid=1\x1b[2J\u2028%s'" in find_log_line(fresh_server, response)
    post(
        fresh_server,
        RADIUS_PATH,
        encode_call({"x": create_cloud(1), "y": create_cloud(1)}, {"r": 1}, backend='forged"}\n'),
    )
    assert "forged" not in str(get_samples(fresh_server))
