"""A soak test of valid, invalid, corrupted and aborted requests."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from tests.safety.raw_http import (
    MIB,
    PIPELINE_PATH,
    RADIUS_PATH,
    SCATTER_PATH,
    SMALL_CALL,
    Connection,
    create_cloud,
    encode_call,
    encode_large_reply_call,
    encode_long_call,
    get_metric,
    wait_until_idle,
)
from tests.support.waiting import wait_until

ROUND_COUNT, CLIENT_COUNT, REQUESTS_PER_CLIENT = 10, 4, 200

STEP = {"name": "near", "op": "radius", "inputs": {"x": "p", "y": "p"}, "attrs": {"r": 0.1}}
JSON_TENSOR = b'{"dtype": "int32", "shape": [1], "data": [0]}'
WIDE_FEATURES = np.ones((4000, 64), np.float32)
# (weight, request, expected status)
WEIGHTED_REQUESTS = [
    (30, (RADIUS_PATH, SMALL_CALL), 200),
    (
        5,
        (RADIUS_PATH, encode_call({"x": create_cloud(2000), "y": create_cloud(200)}, {"r": 0.1})),
        200,
    ),
    (
        5,
        (
            RADIUS_PATH,
            encode_call(
                {"x": create_cloud(50), "y": create_cloud(50)}, {"r": 0.1}, backend="numpy"
            ),
        ),
        200,
    ),
    (
        5,
        (PIPELINE_PATH, encode_call({"p": create_cloud(50)}, steps=[STEP], outputs=["near.edges"])),
        200,
    ),
    (
        5,
        (
            "/v1/ops/relu",
            b'{"inputs": {"x": %s}}' % JSON_TENSOR,
            {"Content-Type": "application/json"},
        ),
        200,
    ),
    (1, (SCATTER_PATH, encode_call({"src": WIDE_FEATURES, "index": np.arange(4000)})), 200),
    (
        1,
        (
            SCATTER_PATH,
            encode_call({"src": WIDE_FEATURES, "index": np.arange(4000)}, {"dim_size": 9}),
        ),
        422,
    ),
    (5, (RADIUS_PATH, SMALL_CALL[:-3]), 400),
    (5, (RADIUS_PATH, SMALL_CALL, {"Origin": "null"}), 403),
    (2, ("/v1/ops/radios", SMALL_CALL), 404),
    (5, (SCATTER_PATH, encode_large_reply_call(1 << 20)), 413),
    (5, (RADIUS_PATH, SMALL_CALL, {"Content-Type": "text/plain"}), 415),
    (5, (SCATTER_PATH, SMALL_CALL), 422),
    (2, ("/healthz", b"", None, "GET"), 200),
]
# Requests whose client disconnects during the upload, the computation or the download.
ABORTED_REQUESTS = [
    (RADIUS_PATH, SMALL_CALL[:9], {"Content-Length": MIB}),
    (RADIUS_PATH, SMALL_CALL),
    (RADIUS_PATH, encode_long_call(600)),
    (SCATTER_PATH, encode_large_reply_call(2)),
]


def run_client(server, seed):
    rng, counts = random.Random(seed), Counter()
    with Connection(server) as connection:
        for _, request, status in rng.choices(
            WEIGHTED_REQUESTS, [entry[0] for entry in WEIGHTED_REQUESTS], k=REQUESTS_PER_CLIENT
        ):
            if (draw := rng.random()) < 0.05:
                Connection(server).send_request(*rng.choice(ABORTED_REQUESTS)).close()
                counts["aborted"] += 1
            elif draw < 0.15:
                corrupted = bytearray(SMALL_CALL)
                corrupted[rng.randrange(len(SMALL_CALL))] = rng.randrange(256)
                assert connection.send_request(RADIUS_PATH, corrupted).read_response().status in (
                    200,
                    400,
                    413,
                    422,
                )
                counts["corrupted"] += 1
            else:
                assert connection.send_request(*request).read_response().status == status
                counts[status] += 1
    return counts


def test_mixed_requests_leak_no_memory_threads_or_descriptors(start_server):
    server = start_server("--threads=2")
    process, counts, readings = psutil.Process(server.process.pid), Counter(), []
    descriptor_count = process.num_fds()
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        for first in range(0, ROUND_COUNT * CLIENT_COUNT, CLIENT_COUNT):
            seeds = range(first, first + CLIENT_COUNT)
            counts += sum(pool.map(lambda seed: run_client(server, seed), seeds), Counter())
            wait_until_idle(server)
            wait_until(lambda: process.num_fds() <= descriptor_count)
            readings.append((process.memory_info().rss // MIB, process.num_threads()))
    memory, threads = zip(*readings, strict=True)
    assert counts.total() == ROUND_COUNT * CLIENT_COUNT * REQUESTS_PER_CLIENT
    assert get_metric(server, "requests_total", status="500") == 0
    assert "Traceback" not in server.log
    assert min(memory[-3:]) <= max(memory[:3]) + 12
    # A loaded machine starts a few more threads; a leak would start hundreds.
    assert threads[-1] <= threads[1] + 16
