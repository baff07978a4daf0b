"""Comparisons with other libraries. Run them with `pytest tests/peers -m peers`.

POINTSERVE_PEER_PYTHON names the peers' interpreter, by default the one in `.peers`.
POINTSERVE_SCANS may name a directory with kitti.bin, kitti_boxes.npy, nuscenes.pcd.bin and
street.npy. Without it, simulated scans of those sizes replace them.
"""

import os
from pathlib import Path

import numpy as np
import pytest

import pointserve
from benchmarks.scenes import REAL_SCANS


@pytest.fixture(scope="session")
def scan_directory():
    directory = os.environ.get("POINTSERVE_SCANS")
    return Path(directory) if directory else None


@pytest.fixture(scope="session", params=REAL_SCANS)
def points(request, scan_directory):
    """float32 [N,3+]"""
    file_name, point_count = REAL_SCANS[request.param]
    if scan_directory:
        return pointserve.read_points(scan_directory / file_name)
    return pointserve.simulate_scan(point_count, seed=point_count).points


@pytest.fixture(scope="session")
def xyz(points):
    return np.ascontiguousarray(points[:, :3])
