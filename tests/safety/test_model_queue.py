"""Overload and deadlines on the routes of served models."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.safety.raw_http import MIB, Connection, encode_call, get_metric, post, wait_until_idle
from tests.support.waiting import wait_until

served = pytest.importorskip("tests.models.served", exc_type=ModuleNotFoundError)


@pytest.fixture(scope="module")
def model_server(start_server):
    flags = [f"--model={name}=tests.models.served:{name}" for name in ("stateful", "faulty")]
    return start_server(*flags, "--max-queue=4", "--threads=1")


def create_request(protocol, name, value):
    if protocol == "v1":
        return f"/v1/models/{name}", encode_call({"value": [value]})
    tensor = {"name": "value", "datatype": "INT64", "shape": [1], "data": [value]}
    return f"/v2/models/{name}/infer", json.dumps({"inputs": [tensor]}).encode()


@pytest.mark.parametrize("protocol", ["v1", "v2"])
def test_a_full_queue_gives_a_503_and_disconnects_cancel_the_model(model_server, protocol):
    infinite_request = create_request(protocol, "faulty", served.FAULTS.index("infinite loop"))
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(Connection(model_server)).send_request(*infinite_request)
        wait_until(lambda: get_metric(model_server, "queue_requests") == 4)
        rejected = post(model_server, *create_request(protocol, "stateful", 1))
        assert (rejected.status, rejected.headers["retry-after"]) == (503, "1")
    wait_until_idle(model_server)
    assert post(model_server, *create_request(protocol, "faulty", 0)).status == 200


def test_requests_that_wait_for_a_model_do_not_delay_operator_calls(model_server):
    infinite_request = create_request("v1", "faulty", served.FAULTS.index("infinite loop"))
    path, content = create_request("v2", "faulty", 0)
    large_call = encode_call({"x": [1.0] * 200_000})
    with ExitStack() as stack:
        stack.enter_context(Connection(model_server)).send_request(*infinite_request)
        wait_until(lambda: get_metric(model_server, "queue_requests") == 1)
        for _ in range(2):  # As many as there are execution slots for large bodies.
            stack.enter_context(Connection(model_server)).send_request(path, content + b" " * MIB)
        wait_until(lambda: get_metric(model_server, "queue_requests") == 3)
        assert post(model_server, "/v1/ops/relu", large_call).status == 200
    wait_until_idle(model_server)


def test_each_reply_under_overload_is_correct_or_a_503(model_server):
    def call_model(value):
        protocol = ["v1", "v2"][value % 2]
        response = post(model_server, *create_request(protocol, "stateful", value))
        if response.status == 200 and protocol == "v1":
            assert response.get_output("value").tolist() == [value]
        elif response.status == 200:
            assert json.loads(response.body)["outputs"][0]["data"] == [value]
        return response.status

    with ThreadPoolExecutor(32) as pool:
        assert Counter(pool.map(call_model, range(256))).keys() == {200, 503}
    wait_until_idle(model_server)


def test_the_deadline_stops_a_model_at_its_next_operator_call(start_server):
    server = start_server("--model=faulty=tests.models.served:faulty", "--timeout=1")
    response = post(server, *create_request("v1", "faulty", served.FAULTS.index("infinite loop")))
    assert response.status_and_code == (504, "deadline_exceeded")
    wait_until_idle(server)
    wait_until(lambda: post(server, *create_request("v1", "faulty", 0)).status == 200)
