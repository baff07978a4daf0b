"""OpenPCDet's unmodified SECOND, served. Run it with `pytest tests/models -m peers`.

POINTSERVE_OPENPCDET names a checkout, which need not be built, whose requirements are installed.
"""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from pointserve import Client, simulate_scan
from tests.support.server import run_server

pytestmark = pytest.mark.peers

MODULE = "tests.models.served_second"


def test_boxes_over_http_equal_those_in_process(tmp_path, monkeypatch):
    checkout = os.environ.get("POINTSERVE_OPENPCDET") or pytest.skip("needs POINTSERVE_OPENPCDET")
    monkeypatch.setenv("PYTHONPATH", checkout, prepend=os.pathsep)
    points, other_points = (simulate_scan(seed=seed).points for seed in range(2))
    points_path, expected_path = tmp_path / "points.npy", tmp_path / "expected.npz"
    np.save(points_path, points)
    subprocess.run([sys.executable, "-m", MODULE, points_path, expected_path], check=True)

    with run_server(f"--model=second={MODULE}:model") as server, Client(server.url) as client:
        other_reply = client.infer("second", points=other_points)
        reply = client.infer("second", points=points)

    with np.load(expected_path) as expected:
        np.testing.assert_equal(reply.outputs, dict(expected))
    assert len(reply.outputs["boxes"]) > 10
    assert not np.allclose(reply.outputs["boxes"][:10], other_reply.outputs["boxes"][:10])
    call_counts = Counter(step.name.rpartition("_")[0] for step in reply.steps)
    assert call_counts >= Counter(hard_voxelize=1, subm_conv3d=8, sparse_conv3d=4, nms3d=1)
