import os

import numpy as np
import pytest

from pointserve.core.device import HostDevice
from tests.operators.draw import InputGenerator
from tests.support import work_counter

if work_counter.IS_AVAILABLE:
    work_counter.instrument_kernels()

# Raise it for a longer search: OPERATOR_SEEDS=2000 pytest tests/operators -k knn
SEEDS = int(os.environ.get("OPERATOR_SEEDS", "40"))


@pytest.fixture(params=range(SEEDS))
def draw(request):
    return InputGenerator(request.param, request.node.originalname)


@pytest.fixture(autouse=True)
def poison_new_arrays(monkeypatch):
    """Fill new arrays with a sentinel, since zeros or stale results would hide a missed write."""
    allocate = HostDevice.allocate

    def allocate_poisoned(*args, **kwargs):
        array = allocate(*args, **kwargs)
        array.fill(np.nan if array.dtype.kind == "f" else 90)
        return array

    monkeypatch.setattr(HostDevice, "allocate", allocate_poisoned)
