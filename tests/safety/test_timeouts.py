"""Deadlines, cancellation on disconnect, and idle timeouts."""

import socket
from contextlib import ExitStack, suppress
from http.client import IncompleteRead

import pytest

from tests.safety.raw_http import (
    RADIUS_PATH,
    SCATTER_PATH,
    SMALL_CALL,
    Connection,
    encode_large_reply_call,
    encode_long_call,
    get_metric,
    post,
    start_partial_upload,
    wait_until_computing,
    wait_until_idle,
)
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def short_timeout_server(start_server):
    return start_server("--timeout=2", "--stall-timeout=1", "--threads=1")


def assert_idle(server):
    """A request is removed from the queue only after its thread has returned."""
    wait_until_idle(server)
    wait_until(lambda: post(server).status == 200)
    assert "Traceback" not in server.log


def test_the_deadline_ends_running_and_waiting_calls(short_timeout_server):
    with ExitStack() as stack:
        connections = [stack.enter_context(Connection(short_timeout_server)) for _ in range(4)]
        for connection in connections:
            connection.send_request(RADIUS_PATH, encode_long_call())
        assert {connection.read_response().status_and_code for connection in connections} == {
            (504, "deadline_exceeded")
        }
    assert_idle(short_timeout_server)


def test_a_disconnect_cancels_the_call(server):
    labels = {"operator": "radius", "status": "499"}
    disconnect_count = get_metric(server, "requests_total", **labels)
    with Connection(server).send_request(RADIUS_PATH, encode_long_call(300_000)):
        wait_until_computing(server)
    wait_until_idle(server)
    assert get_metric(server, "requests_total", **labels) == disconnect_count + 1


def test_a_stalled_upload_times_out(short_timeout_server):
    with start_partial_upload(short_timeout_server) as connection:
        assert connection.read_response().status_and_code == (408, "upload_timeout")
        assert connection.recv(1) == b""
    assert_idle(short_timeout_server)


def test_the_rest_of_an_upload_is_discarded_after_its_timeout(short_timeout_server):
    with start_partial_upload(short_timeout_server, 200_001) as connection:
        assert connection.read_response().status_and_code == (408, "upload_timeout")
        connection.sendall(bytes(200_000))
        assert connection.send_request(RADIUS_PATH, SMALL_CALL).read_response().status == 200


def test_a_slow_upload_times_out_at_the_deadline(short_timeout_server):
    with start_partial_upload(short_timeout_server, 999) as connection:
        connection.settimeout(0.2)
        for _ in range(100):
            connection.sendall(b" ")
            with suppress(TimeoutError):
                if connection.recv(1, socket.MSG_PEEK):
                    break
        assert connection.read_response().status_and_code == (408, "upload_timeout")


def test_a_reply_that_is_not_read_is_dropped(short_timeout_server):
    with Connection(short_timeout_server).send_request(
        SCATTER_PATH, encode_large_reply_call(64)
    ) as connection:
        connection.recv(1, socket.MSG_PEEK)
        assert_idle(short_timeout_server)
        with pytest.raises((IncompleteRead, ConnectionResetError)):
            connection.read_response()


def test_a_connection_that_sends_no_request_is_closed(short_timeout_server):
    with Connection(short_timeout_server) as silent, Connection(short_timeout_server) as partial:
        partial.sendall(b"POST /v1/ops/radius HTTP/1.1\r\nHost: 127.")
        assert silent.recv(1) == partial.recv(1) == b""
