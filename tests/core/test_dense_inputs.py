import numpy as np
import pytest

from pointserve.backends import create_cpu_backends
from pointserve.core.operator import Request
from pointserve.engine import Engine
from pointserve.operators import OPERATORS


def test_radius_prunes_a_dense_cluster_outside_the_radius():
    """Brute force takes 4e12 distance tests. The timeout only ends such a run."""
    points = np.zeros((2_000_000, 3), np.float32)
    engine = Engine(create_cpu_backends(), timeout=600)
    request = Request(OPERATORS["radius"], {"x": points, "y": points + 0.6}, {"r": 1}, "numba")
    assert engine.execute(request, engine.start_run()).outputs["edges"].shape == (2, 0)


@pytest.mark.parametrize("axis", [0, 1])
def test_nms3d_compares_only_nearby_boxes_despite_one_huge_box(axis):
    """A sweep along either axis takes 1e12 overlap tests. The timeout only ends such a run."""
    count = 1_000_000
    boxes = np.tile(np.float32([0, 0, 0, 2, 2, 1, 0]), (count, 1))
    boxes[:, axis] = np.arange(count) // 2 * 4
    boxes[-1, 3:5] = 10 * count
    inputs = {"boxes": boxes, "scores": -np.arange(count)}
    engine = Engine(create_cpu_backends(), timeout=600)
    request = Request(OPERATORS["nms3d"], inputs, {"iou_threshold": 0.5}, "numba")
    keep = engine.execute(request, engine.start_run()).outputs["keep"]
    assert np.array_equal(keep, [*range(0, count, 2), count - 1])
