"""Routing, reporting and failure handling of the `cuda` backend."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from pointserve import BackendError, InputError, LimitError, Pipeline, WorkerError, ops
from pointserve.backends.cuda import CudaBackend
from pointserve.backends.cuda import backend as backend_module
from pointserve.backends.cuda.estimate import explain_cpu_preference
from pointserve.backends.kernel_backend import NumpyBackend
from pointserve.backends.settings import BackendSettings
from pointserve.core.operator import Request
from pointserve.core.primitive import KernelTable
from pointserve.engine import Engine, run_pipeline
from pointserve.kernels.triton import launch
from pointserve.kernels.triton.device import DEVICE, IS_INTERPRETED, TorchDevice
from pointserve.operators import OPERATORS
from tests.cuda.harness import assert_matches_numpy, requires_gpu, requires_interpreter

EXAMPLE = OPERATORS["subm_conv3d"].examples[0]


def create_engine(**settings):
    return Engine([CudaBackend(BackendSettings(**settings)), NumpyBackend()])


def run_example(engine, backend="auto"):
    return engine.execute(EXAMPLE.build_request(backend), engine.start_run())


def inject_allocation_error(monkeypatch, error):
    def raise_error(*args):
        raise error

    monkeypatch.setattr(launch, "reserve", raise_error)


@pytest.fixture
def engine(monkeypatch):
    """An engine whose `auto` prefers the GPU. In the interpreter, a stub stands for one GPU."""
    monkeypatch.setattr(backend_module, "explain_cpu_preference", lambda *_: None)
    monkeypatch.setattr(DEVICE, "fatal_error", None)
    if IS_INTERPRETED:
        monkeypatch.setattr(backend_module, "is_interpreter_requested", lambda: False)
        monkeypatch.setattr(backend_module, "count_visible_gpus", lambda: 2)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    return create_engine()


def test_without_a_gpu_the_service_backends_import_no_torch():
    script = """
import sys
from pointserve.backends.cuda import CudaBackend
from pointserve.backends.settings import BackendSettings
from pointserve.engine import Engine

engine = Engine([backend := CudaBackend(BackendSettings())])
engine.warm_up(engine.start_run())
print(backend.unavailable(), "torch" in sys.modules)
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == "no CUDA GPU is visible False\n"


@requires_interpreter
def test_auto_never_selects_the_interpreter():
    engine = create_engine()
    assert "interpreter" in run_example(engine).backend.skipped["cuda"]
    assert "interpreter" in engine.router.backends["cuda"].describe_devices()
    assert run_example(engine, "cuda").backend.name == "cuda"


def test_an_empty_device_list_disables_the_backend():
    with pytest.raises(BackendError, match="--cuda-devices selects no GPU"):
        run_example(create_engine(cuda_devices="none"), "cuda")


def test_an_index_past_the_last_gpu_is_reported(engine):
    with pytest.raises(BackendError, match="--cuda-devices is 0,99; expected indices below"):
        run_example(create_engine(cuda_devices="0,99"), "cuda")


@requires_interpreter
def test_requests_rotate_over_the_gpus_and_a_pipeline_stays_on_one(engine, monkeypatch):
    indices = []
    monkeypatch.setattr(torch.cuda, "set_device", indices.append)
    pipeline = Pipeline()
    first = pipeline.relu(np.ones(2), backend="cuda").out
    pipeline.output(out=pipeline.relu(first, backend="cuda").out)
    for _ in range(3):
        run_pipeline(engine, pipeline.build_request(), engine.start_run())
    assert indices == [0, 0, 1, 1, 0, 0]


def test_the_estimate_prefers_the_gpu_only_for_much_work_per_byte():
    def explain(name, **shapes):
        inputs = {key: np.broadcast_to(np.float32(0), shape) for key, shape in shapes.items()}
        return explain_cpu_preference(Request(OPERATORS[name], inputs, {}), thread_count=8)

    assert explain("knn", x=(100_000, 3), y=(100_000, 3)) is None
    assert "estimated time" in explain("knn", x=(100, 3), y=(100, 3))
    assert "estimated time" in explain("relu", x=(10**7,))


def test_auto_skips_a_gpu_that_fails_the_examples(engine, monkeypatch):
    download = TorchDevice.download
    monkeypatch.setattr(TorchDevice, "download", lambda *args: download(*args) + 1)
    assert "failed example 1" in run_example(engine).backend.skipped["cuda"]
    assert list(engine.router.backends["cuda"].excluded()) == ["subm_conv3d"]


def test_a_missing_kernel_declines_the_call(engine, monkeypatch):
    monkeypatch.setattr(CudaBackend, "kernels", KernelTable())
    with pytest.raises(BackendError, match=r"cuda cannot run this call: \w+ has no"):
        run_example(engine, "cuda")


def test_out_of_memory_is_a_413_or_under_auto_a_rerun(engine, monkeypatch):
    expected = [run_example(engine) for _ in range(2)][-1]
    assert expected.backend.name == "cuda"
    inject_allocation_error(monkeypatch, torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(LimitError, match="the GPU is out of memory") as refusal:
        run_example(engine, "cuda")
    assert (refusal.value.status, refusal.value.code) == (413, "memory_limit")
    reply = run_example(engine)
    assert "the GPU is out of memory" in reply.backend.skipped["cuda"]
    np.testing.assert_array_equal(reply.outputs["features"], expected.outputs["features"])


@requires_gpu
def test_an_allocation_larger_than_the_gpu_is_a_413():
    engine = Engine([CudaBackend()], memory_limit=2**50)
    inputs = {"src": np.ones((1, 1000), np.float32), "index": [0]}
    request = Request(OPERATORS["scatter_add"], inputs, {"dim_size": 10**8}, "cuda")
    with pytest.raises(LimitError, match="the GPU is out of memory"):
        engine.execute(request, engine.start_run())
    assert run_example(engine, "cuda").backend.name == "cuda"


def test_after_a_fatal_error_the_cpu_serves(engine, monkeypatch):
    inject_allocation_error(monkeypatch, torch.AcceleratorError("CUDA error: illegal access"))
    monkeypatch.setattr(TorchDevice, "_is_context_usable", lambda _: False)
    with pytest.raises(WorkerError, match="cuda failed: CUDA error: illegal access"):
        run_example(engine, "cuda")
    assert "illegal access" in engine.router.backends["cuda"].unavailable()
    assert run_example(engine).backend.name == "numpy"


@requires_gpu
def test_after_a_device_side_assertion_the_cpu_serves():
    script = """
import pytest, torch
from tests.cuda.test_backend import WorkerError, create_engine, run_example

run_example(engine := create_engine(), "cuda")
torch._assert_async(torch.zeros((), device="cuda"))
with pytest.raises(WorkerError):
    run_example(engine, "cuda")
print(run_example(engine).backend.skipped["cuda"])
"""
    assert "a fatal error" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_stages_report_the_launches():
    indices = np.zeros(5000, np.int32)
    stages = ops.gather(np.ones((1, 1)), indices, backend="cuda").tiling.stages
    [check] = [stage for stage in stages if stage.name == "check_range"]
    assert (check.tasks, check.tile_size, check.tiles, check.kernels) == (5000, 2048, 3, "triton")


def test_a_pipeline_transfers_only_its_inputs_and_outputs(monkeypatch):
    shapes, download = [], TorchDevice.download
    monkeypatch.setattr(
        TorchDevice, "download", lambda *args: shapes.append(args[1].shape) or download(*args)
    )
    pipeline = Pipeline(backend="cuda")
    rows = pipeline.gather(np.float16([[-1, 2], [3, 4]]), [0, 0, 1]).out
    pipeline.output(out=pipeline.reduce(pipeline.relu(rows).out, op="sum", axis=0).out)
    result = pipeline.run()
    np.testing.assert_array_equal(result.outputs["out"], np.float16([3, 8]), strict=True)
    assert shapes == [(2,)]


@requires_gpu
def test_events_time_the_call_and_its_transfers():
    x = np.ones(10**7, np.float32)
    timing = [ops.relu(x, backend="cuda").timing for _ in range(2)][-1]
    assert 0 < timing.compute_ms < timing.transfer_ms


@pytest.mark.parametrize("value", [2**31, 2**63 + 1])
def test_an_unsigned_index_that_exceeds_int32_is_refused(value):
    with pytest.raises(InputError, match=f"is {value}"):
        ops.gather(np.ones(2), np.uint64([0, value]), backend="cuda")


@pytest.mark.parametrize("value", [2**53, 2**53 + 1, 2**63 - 1])
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integers_that_float64_rounds_get_the_outcome_of_numpy(dtype, value):
    outcome = assert_matches_numpy("scatter_mean", {"src": dtype([value]), "index": [0]})
    assert isinstance(outcome, dict) == (value == 2**53)
