"""The part of the `cuda` backend that needs torch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from pointserve.backends.cuda.timer import EventTimer
from pointserve.backends.verification import ExampleVerifier
from pointserve.core.arrays import Array
from pointserve.core.backend import Backend
from pointserve.core.errors import WorkerError
from pointserve.core.operator import Call, Request
from pointserve.core.run import Run
from pointserve.core.tensors import Role
from pointserve.kernels.triton.device import DEVICE, IS_INTERPRETED
from pointserve.kernels.triton.launch import get_device_state
from pointserve.operators import OPERATORS

if TYPE_CHECKING:
    from pointserve.backends.settings import BackendSettings

# The interpreter's bfloat16 arithmetic is wrong, so there it is converted to float32.
_HALF_DTYPES = {torch.float16} if IS_INTERPRETED else {torch.float16, torch.bfloat16}


class Runtime:
    device = DEVICE

    def __init__(self, backend: Backend, settings: BackendSettings | None) -> None:
        if not (DEVICE.has_gpu or IS_INTERPRETED):
            raise WorkerError(f"torch {torch.__version__} finds no GPU; install its CUDA build")
        self._backend = backend
        self._allow_tf32 = settings is not None and settings.allow_tf32
        indices = _select_gpus(settings.cuda_devices) if settings else []
        self._verifiers = {index: ExampleVerifier(backend) for index in indices}
        self._gpu_cycle = itertools.cycle(indices)

    def describe_fatal_error(self) -> str | None:
        if DEVICE.fatal_error is None:
            return None
        return f"a fatal error disabled it until the process restarts: {DEVICE.fatal_error}"

    def describe_gpus(self) -> str:
        return ", ".join(f"GPU {i}: {torch.cuda.get_device_name(i)}" for i in self._verifiers)

    def get_verification_failures(self) -> dict[str, str]:
        return {
            name: f"on GPU {index}, {failure}"
            for index, verifier in self._verifiers.items()
            for name, failure in verifier.get_failures().items()
        }

    def verify_all_operators(self, run: Run) -> None:
        for index, verifier in self._verifiers.items():
            torch.cuda.set_device(index)
            for operator in OPERATORS.values():
                run.checkpoint()
                verifier.verify_operator(operator)

    def select_device(self, request: Request, run: Run) -> str | None:
        """Assign a GPU to the run, unless the caller chose one. Return why `auto` must skip it."""
        state = get_device_state(run)
        if not state.is_torch_call:
            state.allow_tf32 = self._allow_tf32
            if self._verifiers:
                if state.device_index is None:
                    state.device_index = next(self._gpu_cycle)
                torch.cuda.set_device(state.device_index)
                verifier = self._verifiers[state.device_index]
                if request.backend == "auto" and (
                    failure := verifier.verify_operator(request.operator)
                ):
                    return failure
            if DEVICE.has_gpu:
                run.timer = run.timer or EventTimer()
                run.timer.start_call()
        run.select_device(DEVICE, self._backend.kernels)
        return None

    def run_plan(self, call: Call, run: Run) -> Mapping[str, Array]:
        state = get_device_state(run)
        state.half_dtype = _find_half_dtype(call)
        try:
            return call.plan().outputs
        finally:
            state.half_dtype = None


def _select_gpus(setting: str) -> list[int]:
    count = torch.cuda.device_count()
    if setting == "auto":
        return list(range(count))
    indices = sorted(set(map(int, setting.split(","))))
    if indices[-1] >= count:
        raise WorkerError(f"--cuda-devices is {setting}; expected indices below {count}")
    return indices


def _find_half_dtype(call: Call) -> torch.dtype | None:
    """Return the dtype of the call's features, if all have the same half-precision dtype."""
    dtypes = {
        call.inputs[spec.name].tensor.dtype
        for spec in call.operator.inputs
        if spec.role is Role.FEATURES and spec.name in call.inputs
    }
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= _HALF_DTYPES else None
