"""Calls that arrive before their kernels are compiled."""

import os
import subprocess

import numpy as np
import pytest

from pointserve.backends import create_cpu_backends
from pointserve.core.errors import DeadlineError, InputError
from pointserve.core.operator import Request
from pointserve.engine import first_call
from pointserve.operators import OPERATORS
from tests.support.server import POINTSERVE


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(first_call, "NUMPY_TIMEOUT_SECONDS", 600)
    engine = first_call.ServiceEngine(create_cpu_backends(lazy_compile=True))
    yield engine
    engine.close()


def call_relu(engine, backend="auto", values=(-1, 2), run=None):
    request = Request(OPERATORS["relu"], {"x": np.array(values, np.float32)}, {}, backend)
    reply = engine.execute(request, run or engine.start_run())
    assert reply.outputs["out"].tolist() == [0, 2]
    return reply.backend


def test_auto_uses_numpy_until_the_service_has_warmed_up(engine):
    choice = call_relu(engine)
    assert (choice.name, choice.skipped) == ("numpy", {"numba": "it is still warming up"})
    assert call_relu(engine, "numba").name == "numba"
    engine.warm_up(engine.start_run())
    assert call_relu(engine).name == "numba"


def test_an_operator_that_numpy_cannot_finish_in_time_stays_on_numba(engine, monkeypatch):
    monkeypatch.setattr(first_call, "NUMPY_TIMEOUT_SECONDS", -1)
    assert call_relu(engine).name == "numba"
    monkeypatch.setattr(first_call, "NUMPY_TIMEOUT_SECONDS", 600)
    assert call_relu(engine).name == "numba"


def test_a_stage_stops_once_its_rate_predicts_a_timeout(engine, monkeypatch):
    tiles = []
    monkeypatch.setattr(first_call, "perf_counter", lambda: float(len(tiles)))
    run = first_call._TimeLimitedRun(engine.start_run())
    run.tiles("fits", 500, 1, lambda start, _: tiles.append(start), serial=True)
    with pytest.raises(first_call._NumpyTimeoutError):
        run.tiles("too long", 500, 1, lambda start, _: tiles.append(start), serial=True)
    assert len(tiles) == 501


def test_errors_and_cancellation_are_not_retried(engine):
    with pytest.raises(InputError, match="needs the input"):
        engine.execute(Request(OPERATORS["relu"], {}, {}, "auto"), engine.start_run())
    run = engine.start_run()
    run.cancel()
    with pytest.raises(DeadlineError, match="cancelled"):
        call_relu(engine, run=run)
    assert call_relu(engine).name == "numpy"


def test_the_call_command_compiles_only_on_request_if_numpy_is_fast(tmp_path):
    def run_call(*options):
        environment = os.environ | {"POINTSERVE_CACHE_DIR": str(tmp_path)}
        command = [*POINTSERVE, "call", "relu", "x=-1.5,2.5", *options]
        output = subprocess.check_output(command, env=environment, text=True)
        assert "[0.  2.5]" in output
        return output

    assert "backend  numpy; not numba: its kernels are not compiled" in run_call()
    assert not list(tmp_path.rglob("*.nbc"))
    assert "backend  numba" in run_call("--backend=numba")
    assert "backend  numba" in run_call()
