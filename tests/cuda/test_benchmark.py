"""The GPU benchmark's rows, on small inputs. Without a GPU, their tensors are on the CPU."""

from dataclasses import replace

import pytest

from benchmarks.gpu.measurement import are_outputs_close
from benchmarks.gpu.rows import OURS, generate_rows
from benchmarks.workloads import TARGETS

POINT_COUNT = 400


def list_rows():
    """Return the rows of each workload's first target."""
    targets = {target.workload: target for target in reversed(TARGETS) if not target.over_http}
    return list(
        generate_rows(
            replace(each, scene=replace(each.scene, scale=POINT_COUNT / each.scene.scan_size))
            for each in targets.values()
        )
    )


@pytest.mark.parametrize("row", list_rows(), ids=lambda row: row.title)
def test_the_peers_agree_with_our_outputs(row):
    calls = dict(row.create_calls())
    expected = calls.pop(OURS)()
    assert expected
    assert [name for name, call in calls.items() if not are_outputs_close(call(), expected)] == []
