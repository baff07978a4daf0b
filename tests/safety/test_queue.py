"""A bounded queue: every reply is correct or a 503, and small requests are not starved."""

import asyncio
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

from pointserve import Client, ops
from pointserve.server.executors import SlotExecutor
from tests.safety.raw_http import (
    MIB,
    RADIUS_PATH,
    SMALL_CALL,
    Connection,
    create_cloud,
    encode_call,
    encode_long_call,
    get,
    get_metric,
    post,
    start_partial_upload,
    wait_until_idle,
)
from tests.support.server import run_server
from tests.support.waiting import wait_until

CLIENT_COUNT, CALLS_PER_CLIENT = 64, 4


@pytest.fixture(scope="module")
def small_queue_server(start_server):
    return start_server("--max-queue=8", "--max-queue-mb=10", "--threads=2")


def test_max_queue_gives_a_503_before_the_body_is_read(small_queue_server):
    with ExitStack() as stack:
        uploads = [stack.enter_context(start_partial_upload(small_queue_server)) for _ in range(8)]
        rejected = post(small_queue_server, RADIUS_PATH, b"", {"Content-Length": 999})
        assert rejected.status_and_code == (503, "queue_full")
        assert rejected.headers["retry-after"] == "1"
        assert (
            get(small_queue_server, "/healthz").status
            == get(small_queue_server, "/readyz").status
            == 200
        )
        uploads[0].sendall(SMALL_CALL[1:])
        assert uploads[0].read_response().status == 200
        wait_until(lambda: post(small_queue_server).status == 200)
    wait_until_idle(small_queue_server)


def test_max_queue_mb_gives_a_503_except_for_small_bodies(small_queue_server):
    with start_partial_upload(small_queue_server, 20 * MIB):  # The only large body always fits.
        assert post(small_queue_server, RADIUS_PATH, bytes(MIB)).status_and_code == (
            503,
            "queue_full",
        )
        assert post(small_queue_server).status == 200
    wait_until_idle(small_queue_server)


def test_the_client_retries_until_the_queue_has_capacity(small_queue_server):
    with Client(small_queue_server.url) as client, ThreadPoolExecutor(1) as pool:
        rejection_count = get_metric(small_queue_server, "requests_total", status="503")
        with start_partial_upload(small_queue_server, 9 * MIB):
            call = pool.submit(client.relu, np.ones(2 * MIB, np.float32))
            wait_until(
                lambda: (
                    get_metric(small_queue_server, "requests_total", status="503") > rejection_count
                )
            )
        assert call.result().out.all()
    wait_until_idle(small_queue_server)


@pytest.mark.parametrize(
    ("points", "calls"), [(80_000, 5), (40_000, 7)], ids=["large bodies", "small bodies"]
)
def test_long_calls_do_not_block_small_requests(small_queue_server, points, calls):
    with ExitStack() as stack:
        for _ in range(calls):
            stack.enter_context(Connection(small_queue_server)).send_request(
                RADIUS_PATH, encode_long_call(points)
            )
        wait_until(lambda: get_metric(small_queue_server, "queue_requests") == calls)
        assert [post(small_queue_server).status for _ in range(5)] == [200] * 5
        wait_until(lambda: get_metric(small_queue_server, "queue_requests") == calls)
    wait_until_idle(small_queue_server)


def test_a_long_call_keeps_its_thread_and_releases_its_slot():
    started, finish_event = [], threading.Event()

    def wait_for_finish(index):
        started.append(index)
        assert finish_event.wait(60)
        return index

    async def run_calls():
        executor = SlotExecutor(slot_count=1, max_thread_count=8, max_slot_seconds=0.01)
        futures = [executor.submit(partial(wait_for_finish, index)) for index in range(4)]
        # No timer has fired yet, so only the first call has a slot.
        assert [future.running() for future in futures] == [True, False, False, False]
        assert futures.pop(2).cancel()
        assert await asyncio.wrap_future(executor.submit(lambda: "short")) == "short"
        assert all(future.running() for future in futures)
        finish_event.set()
        results = await asyncio.gather(*map(asyncio.wrap_future, futures))
        executor.close()
        return results

    assert asyncio.run(run_calls()) == sorted(started) == [0, 1, 3]


def test_64_clients_at_four_times_capacity(server):
    clouds = [create_cloud(20_000, seed) for seed in range(CLIENT_COUNT)]
    bodies = [encode_call({"x": x, "y": x[::4]}, {"r": 0.03}) for x in clouds]
    expected = [ops.radius(x, x[::4], r=0.03).edges for x in clouds]

    def run_client(n):
        statuses = Counter()
        with Connection(overloaded_server) as connection:
            while statuses[200] < CALLS_PER_CLIENT:
                response = connection.send_request(RADIUS_PATH, bodies[n]).read_response()
                statuses[response.status] += 1
                if response.status == 503:
                    assert response.headers["retry-after"]
                    time.sleep(0.05)
                else:
                    assert np.array_equal(response.get_output("edges"), expected[n])
        return statuses

    # On this threading layer, a kernel with parallel=True would abort the process.
    flags, env = [f"--max-queue={CLIENT_COUNT // 4}"], {"NUMBA_THREADING_LAYER": "workqueue"}
    with (
        run_server(*flags, env=env) as overloaded_server,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        clients = [pool.submit(run_client, n) for n in range(CLIENT_COUNT)]
        while wait(clients, timeout=0.02).not_done:
            assert get(overloaded_server, "/healthz").status == 200
        statuses = sum((client.result() for client in clients), Counter())
        wait_until_idle(overloaded_server)
    assert statuses.keys() == {200, 503}
    assert statuses[200] == CLIENT_COUNT * CALLS_PER_CLIENT
