"""Patches torch so that code that hard-codes CUDA runs on the CPU.

Functions are wrapped one by one: a `TorchFunctionMode` applies to one thread only, and slows
every tensor operation.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

_TENSOR_TYPES = (
    "BFloat16",
    "Bool",
    "Byte",
    "Char",
    "Double",
    "Float",
    "Half",
    "Int",
    "Long",
    "Short",
)


def patch_module(module: ModuleType) -> None:
    """Redirect CUDA to the CPU. `module` is `torch`."""
    constructors = _device_constructors()
    for name, function in list(vars(module).items()):
        is_constructor = name.endswith("_like") or name == "normal"
        if is_constructor or any(function is constructor for constructor in constructors):
            setattr(module, name, _redirect_device_keyword(function))
    for name in dir(Tensor):
        if name == "new" or name.startswith("new_"):
            setattr(Tensor, name, _redirect_device_keyword(getattr(Tensor, name)))
    _patch_conversions()
    _patch_cuda_module(module.cuda)
    _patch_distributed(module)
    # Priority 19 precedes torch's own CUDA deserializer.
    torch.serialization.register_package(
        19,
        lambda storage: None,
        lambda storage, location: storage if location.startswith("cuda") else None,
    )


def _redirect_device(device: Any) -> Any:
    """Return "cpu" for a CUDA device or a device index, and any other value unchanged."""
    is_cuda = isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
    return "cpu" if is_cuda or type(device) is int else device


def _redirect_device_keyword(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call_on_cpu(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _redirect_device(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)

    return call_on_cpu


def _patch_conversions() -> None:
    original_to, original_type = _redirect_device_keyword(Tensor.to), Tensor.type

    def convert_to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return original_to(self, *map(_redirect_device, args[:1]), *args[1:], **kwargs)

    def convert_type(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        cpu_dtype: Any = dtype.replace(".cuda", "") if isinstance(dtype, str) else dtype
        return original_type(self, cpu_dtype, *args, **kwargs)

    def return_self(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self

    methods = dict(to=convert_to, type=convert_type, cuda=return_self, pin_memory=return_self)
    for name, method in methods.items():
        setattr(Tensor, name, method)


def _patch_cuda_module(cuda: Any) -> None:
    for name in _TENSOR_TYPES:
        setattr(cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    cuda.set_device = lambda device: None
    cuda.synchronize = lambda device=None: None
    cuda.current_device = lambda: 0
    cuda.device = _DeviceContext


class _DeviceContext(nullcontext[None]):
    """Replaces `torch.cuda.device`, which torch also passes to `isinstance`."""

    def __init__(self, device: Any) -> None:
        super().__init__()


def _patch_distributed(module: ModuleType) -> None:
    if not module.distributed.is_available():
        return
    init_process_group = module.distributed.init_process_group
    wrapper_class = module.nn.parallel.DistributedDataParallel
    init_wrapper = wrapper_class.__init__

    @wraps(init_process_group)
    def init_gloo_group(backend: str | None = None, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("device_id", None)
        init_process_group("gloo" if backend in (None, "nccl") else backend, *args, **kwargs)

    def init_without_devices(
        self: Any,
        module: torch.nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        init_wrapper(self, module, None, None, *args, **kwargs)

    module.distributed.init_process_group = init_gloo_group
    wrapper_class.__init__ = init_without_devices
