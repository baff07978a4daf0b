"""Adds two simulated NPUs to torch. Their tensors have their own class, without `numpy()`."""

import time
from types import SimpleNamespace

import torch

state = SimpleNamespace(device=None, poisoned=False, busy_until=0.0)


class NpuTensor(torch.Tensor):
    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()

    def numpy(self):
        raise TypeError("can't convert an npu tensor to numpy; use Tensor.cpu() first")


class _CompilerOptions:
    def __setattr__(self, name, value):
        raise RuntimeError(f"setting {name} starts the graph compiler, which is not installed")


def _to_npu(tensor):
    assert state.device is not None, "no device was set"
    return tensor.clone().as_subclass(NpuTensor)


def _synchronize():
    if state.poisoned:
        raise RuntimeError("the AI core is in an error state")
    time.sleep(max(0.0, state.busy_until - time.monotonic()))


torch.Tensor.npu = _to_npu
torch.npu = SimpleNamespace(
    device_count=lambda: 2,
    set_device=lambda index: setattr(state, "device", index),
    get_device_name=lambda index: "Ascend910B3",
    get_device_properties=lambda index: SimpleNamespace(vector_core_num=40),
    synchronize=_synchronize,
    conv=_CompilerOptions(),
    matmul=_CompilerOptions(),
)
