"""The thread count in real DataLoader workers."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, sys
import torch
import pointserve

def report_thread_count(batch):
    from pointserve import ops
    return ops.engine.start_run().thread_count

def configure_worker(worker_id):
    if worker_id == 1:
        pointserve.set_num_threads(2)

if __name__ == "__main__":
    pointserve.set_num_threads(3)
    parent_count = report_thread_count(None)
    loader = torch.utils.data.DataLoader(
        range(2),
        num_workers=2,
        collate_fn=report_thread_count,
        worker_init_fn=configure_worker,
        multiprocessing_context=sys.argv[1],
    )
    print(json.dumps([parent_count, *loader]))
"""


@pytest.mark.parametrize(
    ("start_method", "variables", "default_count"),
    [
        ("fork", {"OMP_NUM_THREADS": "4"}, 1),
        ("forkserver", {}, 1),
        ("fork", {"POINTSERVE_THREADS": "4"}, 4),
    ],
)
def test_a_worker_uses_one_thread_unless_configured(
    tmp_path, start_method, variables, default_count
):
    (script := tmp_path / "load.py").write_text(PROGRAM)
    environment = {k: v for k, v in os.environ.items() if k != "POINTSERVE_THREADS"} | variables
    output = subprocess.check_output([sys.executable, script, start_method], env=environment)
    assert json.loads(output) == [3, default_count, 2]
