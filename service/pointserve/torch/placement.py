"""Running a call on the device of its tensors."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pointserve.core.errors import BackendError, InputError
from pointserve.core.run import Run


def find_gpu(values: Mapping[str, object]) -> torch.device | None:
    """Return the GPU of the tensors among `values`, or None if none is on a GPU."""
    for name, value in values.items():
        if isinstance(value, Tensor) and value.is_cuda:
            _check_same_device(values, name, device := value.device)
            return device
    return None


def use_gpu(run: Run, gpu: torch.device, backend: str) -> AbstractContextManager[Any]:
    """Make `run` enqueue its work on the current stream of `gpu`, at torch's precision setting."""
    if backend not in ("auto", "cuda"):
        detail = f"the tensors are on {gpu}, where only the cuda backend runs; backend is {backend}"
        raise BackendError(detail, field="backend")
    allow_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    run.device_state = _load_device_state_type()(allow_tf32=allow_tf32, is_torch_call=True)
    return torch.cuda.device(gpu.index)


@cache
def _load_device_state_type() -> Callable[..., Any]:
    from pointserve.kernels.triton.launch import DeviceState

    return DeviceState


def _check_same_device(values: Mapping[str, object], first: str, device: torch.device) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor) and value.device != device:
            detail = f"{name} is on {value.device} and {first} is on {device}; expected one device"
            raise InputError(detail, field=name, code="bad_device")
