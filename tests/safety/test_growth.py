"""The default limits admit a batch of ten scans, and memory is linear in the input size."""

import sys

import numpy as np
import pytest

from pointserve import Client, simulate_scan
from pointserve.core.machine import get_memory_limit
from tests.safety.raw_http import MIB, PeakMemory
from tests.support.server import run_server

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.skipif(get_memory_limit() < 6000 * MIB, reason="needs 6 GB"),
]


@pytest.fixture(scope="module")
def scan():
    return np.ascontiguousarray(simulate_scan(200_000, seed=0).points[:, :3])


def repeat_as_batch(rows, scan_count):
    """Return `rows` repeated `scan_count` times, and each row's batch index."""
    return np.tile(rows, (scan_count, 1)), np.arange(scan_count, dtype=np.int32).repeat(len(rows))


def compute_voxel_coordinates(points, size):
    return ((points - points.min(axis=0)) // size).astype(np.int32)


def build_scatter_arguments(scan, scan_count):
    coors = np.column_stack(
        repeat_as_batch(compute_voxel_coordinates(scan, 0.32), scan_count)[::-1]
    )
    return {"feats": np.ones((len(coors), 64), np.float32), "coors": coors}, {"reduce_type": "max"}


def build_radius_arguments(scan, scan_count):
    (x, batch_x), (y, batch_y) = (
        repeat_as_batch(scan, scan_count),
        repeat_as_batch(scan[::12], scan_count),
    )
    inputs = {"x": x, "y": y, "batch_x": batch_x, "batch_y": batch_y}
    return inputs, {"r": 0.4, "max_num_neighbors": 32}


def build_convolution_arguments(scan, scan_count):
    sites = np.unique(compute_voxel_coordinates(scan, 0.1), axis=0)
    indices = np.column_stack(repeat_as_batch(sites, scan_count)[::-1])
    features, weight = np.ones((len(indices), 64), np.float32), np.ones((3, 3, 3, 64, 64), "f")
    return {"features": features, "indices": indices, "weight": weight}, {}


@pytest.mark.parametrize(
    ("operator", "build_arguments"),
    [
        ("dynamic_scatter", build_scatter_arguments),
        ("radius", build_radius_arguments),
        ("subm_conv3d", build_convolution_arguments),
    ],
)
def test_memory_is_linear_in_the_batch_size(server, scan, operator, build_arguments):
    peaks, output_sizes = [], []
    with run_server() as fresh_server, Client(fresh_server.url) as client:
        peak = PeakMemory(fresh_server)
        for scan_count in 1, 10:
            inputs, attrs = build_arguments(scan, scan_count)
            outputs = getattr(client, operator)(**inputs, **attrs).outputs
            peaks.append(peak.mib)
            output_sizes.append(next(iter(outputs.values())).size)
    transferred_mib = sum(array.nbytes for array in [*inputs.values(), *outputs.values()]) / MIB
    assert output_sizes[1] == 10 * output_sizes[0]
    assert peaks[1] < 20 * peaks[0]  # Huge pages make the smaller peak imprecise.
    assert peaks[1] < 3 * transferred_mib
