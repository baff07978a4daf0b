"""The examples' shared command line: read scans, run a pipeline, and print its results."""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from pointserve import Client, PointserveError, read_points, simulate_scan


def main(description, build_pipeline, scan_count=1):
    """Run the pipeline that `build_pipeline` creates from `scan_count` scans."""
    parser = argparse.ArgumentParser(description=description)
    for n in range(1, scan_count + 1):
        parser.add_argument(
            f"scan{n}", nargs="?", type=Path, help="a scan file; simulated if omitted"
        )
    parser.add_argument("--url", help="run on this service, not in this process")
    *paths, url = vars(parser.parse_args()).values()
    try:
        pipeline = build_pipeline(*(load_scan(path, seed) for seed, path in enumerate(paths)))
        if url:
            with Client(url) as client:
                print_report(client.run(pipeline))
        else:
            pipeline.run()  # The first run loads or compiles the kernels.
            print_report(pipeline.run())
    except (PointserveError, OSError) as error:
        parser.exit(1, f"{error}\n")


def load_scan(path, seed):
    """Return [N,4] float32 points. A file without reflectance gets zeros."""
    points = read_points(path)[:, :4] if path else simulate_scan(seed=seed).points
    return np.pad(points.astype(np.float32), [(0, 0), (0, 4 - points.shape[1])])


def print_report(reply):
    for name, array in reply.outputs.items():
        print(f"{name:<24} {array.dtype} {list(array.shape)}")
    print(f"\n{len(reply.steps)} steps in {reply.timing.total_ms:.1f} ms")
    ms_by_operator = Counter()
    for step in reply.steps:
        ms_by_operator[step.name.rpartition("_")[0]] += step.timing.compute_ms
    for operator, ms in ms_by_operator.most_common():
        print(f"{operator:<24} {ms:7.1f} ms")
