"""The programs in models.md, and the example detector."""

import re
from pathlib import Path

import numpy as np
import pytest

from examples.detector import training
from tests.support.server import run_server

PAGE = Path(__file__).parents[2] / "docs/models.md"


def test_the_documented_programs_run(tmp_path, monkeypatch, capsys):
    pytest.importorskip("tritonclient.http")
    module, *programs = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (tmp_path / "my_models.py").write_text(module)
    monkeypatch.chdir(tmp_path)
    with run_server("--model", "sampler=my_models:sampler") as server:
        for program in programs:
            exec(program.replace(":8000", f":{server.port}"), {})
    assert capsys.readouterr().out.endswith(
        "['dynamic_voxelize_0', 'dynamic_scatter_1']\n[[2 1 0]]\n"
    )


def test_training_the_example_reduces_its_loss():
    scans = training.simulate_scans([1])
    untrained_loss = training.compute_loss(training.Detector(), *scans[0]).item()
    detector = training.train_detector(scans, step_count=30)
    assert training.compute_loss(detector, *scans[0]).item() < 0.75 * untrained_loss
    assert np.isfinite(training.evaluate_detector(detector, scans)).all()
