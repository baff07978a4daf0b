"""Runs the CUDA tests on a GPU or, without one, in Triton's interpreter.

TRITON_INTERPRET must be set before Triton is imported, and would affect other tests. So a session
that has other tests collects only test_session.py, which starts a session for this directory.
"""

import os
from pathlib import Path

import pytest

from pointserve import ops
from pointserve.backends.cuda import CudaBackend
from pointserve.backends.cuda.discovery import count_visible_gpus
from pointserve.backends.kernel_backend import NumpyBackend
from pointserve.engine import Engine

DIRECTORY = Path(__file__).parent


def is_cuda_session(config):
    paths = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    return all(path.is_relative_to(DIRECTORY) for path in paths)


def pytest_configure(config):
    if is_cuda_session(config) and not count_visible_gpus():
        os.environ["TRITON_INTERPRET"] = "1"
        from tests.cuda.interpreter import skip_repeated_patching

        skip_repeated_patching()


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_"):
        return (collection_path.name == "test_session.py") == is_cuda_session(config) or None
    return None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path == DIRECTORY / "test_compilation.py")


@pytest.fixture(scope="session", autouse=True)
def record_launches(request):
    """Record the interpreter's launches for test_compilation.py, which runs last."""
    if not is_cuda_session(request.config):
        return
    from triton.runtime.interpreter import InterpretedFunction

    from tests.cuda.launches import record_launch

    run_kernel = InterpretedFunction.run

    def record_and_run(kernel, *args, **options):
        record_launch(kernel, args, options)
        return run_kernel(kernel, *args, **options)

    InterpretedFunction.run = record_and_run


@pytest.fixture(autouse=True)
def prepare_backends(request, monkeypatch):
    """Reset TF32, make `auto` select NumPy, and fill new tensors with garbage."""
    if not is_cuda_session(request.config):
        return
    import torch

    def allocate_garbage(*args, allocate=torch.empty, **kwargs):
        tensor = allocate(*args, **kwargs)
        if tensor.dtype in (torch.int32, torch.int64) or tensor.is_floating_point():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 90)
        return tensor

    torch.set_float32_matmul_precision("highest")
    monkeypatch.setattr(ops, "engine", Engine([CudaBackend(), NumpyBackend()], memory_limit=2**32))
    if request.module.__name__.endswith(("test_contract", "test_edge_cases", "test_sizes")):
        monkeypatch.setattr(torch, "empty", allocate_garbage)
