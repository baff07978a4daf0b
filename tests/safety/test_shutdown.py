"""SIGTERM fails readiness, drains the in-flight requests until a timeout, and exits cleanly."""

import signal
import socket

import psutil
import pytest

from tests.safety.raw_http import (
    RADIUS_PATH,
    SCATTER_PATH,
    SMALL_CALL,
    Connection,
    encode_large_reply_call,
    encode_long_call,
    get,
    post,
    start_partial_upload,
    wait_until_computing,
)
from tests.support.waiting import wait_until


def assert_exits_cleanly(server):
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log


def test_in_flight_requests_complete_after_sigterm(start_server):
    server = start_server("--drain-timeout=60")
    with (
        start_partial_upload(server) as uploading,
        Connection(server) as downloading,
        Connection(server),
    ):
        downloading.send_request(SCATTER_PATH, encode_large_reply_call(32)).recv(1, socket.MSG_PEEK)
        server.process.terminate()
        wait_until(lambda: get(server, "/readyz").status == 503)
        assert get(server, "/healthz").status == 200
        assert post(server).status_and_code == (503, "draining")
        uploading.sendall(SMALL_CALL[1:])
        assert uploading.read_response().get_output("edges").shape == (2, 1)
        assert downloading.read_response().get_output("out").sum() == 256
        assert_exits_cleanly(server)


@pytest.mark.parametrize(
    ("timeout", "signals"),
    [(0.5, [signal.SIGTERM]), (600, [signal.SIGINT, signal.SIGINT])],
    ids=["drain timeout", "Ctrl+C twice"],
)
def test_requests_that_outlast_the_drain_get_a_503(start_server, timeout, signals):
    server = start_server(f"--drain-timeout={timeout}")
    with (
        start_partial_upload(server) as stalled,
        Connection(server).send_request(RADIUS_PATH, encode_long_call()) as working,
    ):
        wait_until_computing(server)
        server.process.send_signal(signals[0])
        for next_signal in signals[1:]:
            wait_until(lambda: get(server, "/readyz").status == 503)
            server.process.send_signal(next_signal)
        assert (
            working.read_response().status_and_code
            == stalled.read_response().status_and_code
            == (503, "draining")
        )
        assert_exits_cleanly(server)


def test_a_first_start_serves_while_it_compiles_and_can_be_stopped(start_server, tmp_path):
    server = start_server(env={"POINTSERVE_CACHE_DIR": str(tmp_path)}, wait_for="/healthz")
    assert get(server, "/readyz").status_and_code == (503, "warming_up")
    assert post(server, SCATTER_PATH, encode_large_reply_call(1)[:-1]).status == 400
    assert post(server).get_output("edges").shape == (2, 1)
    process = psutil.Process(server.process.pid)
    wait_until(process.children)
    workers = process.children()
    server.process.terminate()
    assert_exits_cleanly(server)
    assert not any(worker.is_running() for worker in workers)
