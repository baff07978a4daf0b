"""Registering, allocating for and launching kernels that are written on torch tensors."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.errors import TritonError

from pointserve.core.device import ShapeLike
from pointserve.core.dtypes import FLOAT32
from pointserve.core.primitive import Primitive
from pointserve.core.results import Stage
from pointserve.core.run import Run
from pointserve.kernels.triton.device import DEVICE, IS_INTERPRETED, TorchArray, is_half, to_size

KERNEL_SET = "triton"

_FLAGS_PER_BUFFER = 8
# Triton specializes a kernel on 16-byte alignment, so each flag is 4 int32 elements from the next.
_FLAG_STRIDE = 4
# The interpreter keeps the program's index in a global variable.
_INTERPRETER_LOCK = threading.Lock()


@dataclass
class DeviceState:
    """The CUDA state of one run."""

    allow_tf32: bool = False
    # Whether the caller's tensors are on the GPU, so that it chose the GPU and must not wait.
    is_torch_call: bool = False
    # The dtype of all the current call's features, if it is float16 or bfloat16.
    half_dtype: torch.dtype | None = None
    flag_buffer: Tensor | None = None
    flag_count: int = 0
    # The GPU that the service assigned to the run.
    device_index: int | None = None


def get_device_state(run: Run) -> DeviceState:
    if run.device_state is None:
        run.device_state = DeviceState()
    return run.device_state


def register_kernel[F: Callable[..., Any]](
    primitive: Primitive[..., Any], *, accepts_half: bool = False
) -> Callable[[F], F]:
    """Register a function on tensors as the kernel of `primitive`, and return it unchanged.

    Half-precision inputs are converted to float32. With `accepts_half` they are not, provided that
    every float argument and all features of the call have the same dtype. The function then
    accumulates in float32, and may return that dtype or float32.
    """

    def add_kernel(function: F) -> F:
        def call_kernel(run: Run, /, *args: Any, **kwargs: Any) -> Any:
            keeps_half = accepts_half and _has_half_arguments(run, [*args, *kwargs.values()])
            unwrap = _get_tensor if keeps_half else TorchArray.widen
            try:
                tensors = [_map_leaves(unwrap, TorchArray, value) for value in args]
                if kwargs:
                    kwargs = {k: _map_leaves(unwrap, TorchArray, v) for k, v in kwargs.items()}
                result = function(run, *tensors, **kwargs)
            except (RuntimeError, TritonError) as error:
                DEVICE.raise_converted(error)
            return _map_leaves(_wrap_half if keeps_half else TorchArray, Tensor, result)

        primitive.register(KERNEL_SET)(call_kernel)
        return function

    return add_kernel


def launch(
    run: Run,
    kernel: Any,
    task_count: int,
    block_size: int,
    /,
    *args: Any,
    extra_grid: Sequence[int] = (),
    enable_fp_fusion: bool = False,
    **options: Any,
) -> None:
    """Launch `kernel(*args, **options)` with one program per `block_size` tasks, as a stage.

    `extra_grid` has the grid's second and third sizes, which CUDA limits to 65,535. An empty grid
    launches nothing.
    """
    grid = (-(-task_count // block_size), *extra_grid)
    if not (program_count := math.prod(grid)):
        return
    run.checkpoint()
    if IS_INTERPRETED:
        with _INTERPRETER_LOCK:
            kernel[grid](*args, enable_fp_fusion=enable_fp_fusion, **options)
    else:
        kernel.run(*args, grid=grid, warmup=False, enable_fp_fusion=enable_fp_fusion, **options)
    name = kernel.fn.__name__.strip("_").removesuffix("_kernel")
    run.add_stage(Stage(name, task_count, block_size, program_count, [], KERNEL_SET))


def allocate(run: Run, shape: ShapeLike, dtype: torch.dtype) -> Tensor:
    """Return an uninitialized tensor, charged to the run's memory budget."""
    reserve(run, shape, dtype)
    return torch.empty(to_size(shape), dtype=dtype, device=DEVICE.torch_device)


def allocate_filled(run: Run, shape: ShapeLike, value: float, dtype: torch.dtype) -> Tensor:
    reserve(run, shape, dtype)
    return torch.full(to_size(shape), value, dtype=dtype, device=DEVICE.torch_device)


def reserve(run: Run, shape: ShapeLike, dtype: torch.dtype, copies: int = 1) -> None:
    """Charge the memory budget for tensors that a torch operation is about to allocate."""
    run.reserve(tuple(to_size(shape)), np.uint8, copies * dtype.itemsize)


def allocate_flag(run: Run) -> Tensor:
    """Return an int32 scalar that is zero. Several flags share one allocation and one fill."""
    state = get_device_state(run)
    slot = state.flag_count % _FLAGS_PER_BUFFER
    if state.flag_buffer is None or slot == 0:
        size = _FLAGS_PER_BUFFER * _FLAG_STRIDE
        state.flag_buffer = torch.zeros(size, dtype=torch.int32, device=DEVICE.torch_device)
    state.flag_count += 1
    return state.flag_buffer[slot * _FLAG_STRIDE]


def read_sizes(run: Run, *scalars: Tensor) -> list[int]:
    """Read integer scalars in one synchronization, and raise for any violated constraint."""
    arrays: list[Any] = [TorchArray(scalar) for scalar in scalars]
    return run.read_sizes(*arrays)


def get_input_precision(run: Run) -> str:
    """Return the `input_precision` of a float32 `tl.dot`."""
    return "tf32" if get_device_state(run).allow_tf32 else "ieee"


def _get_tensor(array: TorchArray) -> Tensor:
    return array.tensor


def _wrap_half(tensor: Tensor) -> TorchArray:
    return TorchArray(tensor, FLOAT32 if is_half(tensor) else None)


def _has_half_arguments(run: Run, arguments: list[Any]) -> bool:
    if (half_dtype := get_device_state(run).half_dtype) is None:
        return False
    arrays: list[TorchArray] = []
    _map_leaves(arrays.append, TorchArray, arguments)
    dtypes = {(array.dtype, array.tensor.dtype) for array in arrays if array.dtype.kind == "f"}
    return dtypes == {(FLOAT32, half_dtype)}


def _map_leaves(function: Callable[[Any], Any], leaf_type: type, value: Any) -> Any:
    """Apply `function` to each `leaf_type` in nested lists, tuples and named tuples."""
    if isinstance(value, tuple | list):
        items = [_map_leaves(function, leaf_type, item) for item in value]
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(items)
    return function(value) if leaf_type in type(value).__mro__ else value
