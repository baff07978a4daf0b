"""Pointcept's PTv3, unmodified, under `pointserve run`. POINTSERVE_POINTCEPT names its checkout.

Pointcept's Python dependencies must be installed, but none of its compiled ones.
"""

import json
import os

import numpy as np
import pytest

import pointserve
from benchmarks.scenes import REAL_SCANS
from tests.compat.scripts import run_script

pytestmark = pytest.mark.peers

TRAINING_SCRIPT = """
    import json, sys
    import numpy as np, torch

    checkout, points = sys.argv[1], torch.from_numpy(np.load(sys.argv[2]))
    sys.path.insert(0, checkout)
    from pointcept.models import build_model
    from pointcept.utils.config import Config

    torch.manual_seed(0)
    config = Config.fromfile(f"{checkout}/configs/nuscenes/semseg-pt-v3m1-0-base.py")
    model = build_model(config.model).cuda()

    origin = points[:, :3].amin(0)

    def create_sample(points):
        cells = ((points[:, :3] - origin) / 0.05).floor().long()
        first = np.unique(cells.numpy(), axis=0, return_index=True)[1]
        return torch.cat([points[first], cells[first]], 1)

    # Mix3D merges two scenes into one sample, so that their cells can repeat.
    samples = [create_sample(points[start::3]) for start in range(3)]
    rows = torch.cat(samples)
    batch = {
        "coord": rows[:, :3],
        "feat": rows[:, :4],
        "grid_coord": rows[:, 4:].long(),
        "segment": (rows[:, 2] > -1.4).long(),
        "offset": torch.tensor([len(rows) - len(samples[2]), len(rows)]),
    }
    mixed = batch["grid_coord"][: batch["offset"][0]]

    def evaluate():
        torch.manual_seed(1)
        with torch.no_grad():
            return model.eval()(batch)["seg_logits"]

    def compute_training_loss():
        torch.manual_seed(1)
        return model.train()(batch)["loss"]

    logits = evaluate()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    (loss := compute_training_loss()).backward()
    optimizer.step()
    with torch.no_grad():
        next_loss = compute_training_loss()
    gradients = [p.grad for p in model.parameters() if p.ndim == 5]
    print(json.dumps({
        "repeated_sites": len(mixed) - len(mixed.unique(dim=0)),
        "has_valid_logits": logits.shape == (len(rows), 16) and bool(logits.isfinite().all()),
        "trained_convolutions": sum(bool(g.isfinite().all() and g.any()) for g in gradients),
        "losses": [loss.item(), next_loss.item()],
    }))
"""


def test_ptv3_trains_on_a_mixed_batch(tmp_path, scan_directory):
    if not (checkout := os.environ.get("POINTSERVE_POINTCEPT")):
        pytest.skip("POINTSERVE_POINTCEPT is not set")
    file_name, point_count = REAL_SCANS["KITTI"]
    if scan_directory:
        points = pointserve.read_points(scan_directory / file_name)
    else:
        points = pointserve.simulate_scan(point_count).points
    np.save(scan := tmp_path / "points.npy", points)
    output = run_script(tmp_path, TRAINING_SCRIPT, checkout, scan, redirect_cuda=True)
    report = json.loads(output.splitlines()[-1])
    assert report["repeated_sites"] > 0
    assert report["has_valid_logits"]
    assert report["trained_convolutions"] == 23  # The stem, and one in each block.
    assert report["losses"][1] < report["losses"][0]
