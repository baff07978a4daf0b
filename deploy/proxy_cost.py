"""Time the same calls on several running services, interleaved: `proxy_cost.py URL URL`."""

import statistics
import sys
from contextlib import ExitStack
from time import perf_counter

from pointserve import Client, simulate_scan

# (point count, call count)
CASES = [(100, 200), (30_000, 30), (120_000, 10)]


def main(urls: list[str]) -> None:
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(url, retry_for=0)) for url in urls]
        for point_count, call_count in CASES:
            points = simulate_scan(point_count)[0][:, :3].copy()
            durations_by_client: list[list[float]] = [[] for _ in clients]
            for _ in range(call_count):
                for client, durations in zip(clients, durations_by_client, strict=True):
                    start_time = perf_counter()
                    edges = client.radius(points, points, r=0.8, max_num_neighbors=32).edges
                    durations.append(perf_counter() - start_time)
            medians = "".join(
                f"{statistics.median(durations) * 1e3:9.2f} ms" for durations in durations_by_client
            )
            transferred_mb = (2 * points.nbytes + edges.nbytes) / 1e6
            print(f"{len(points):7,} points {transferred_mb:7.3f} MB {medians}")


if __name__ == "__main__":
    main(sys.argv[1:])
