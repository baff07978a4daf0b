"""The CUDA device and its arrays, which are torch tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate, NoReturn

import numpy as np
import torch
import triton
from numpy.typing import DTypeLike
from torch import Tensor
from triton.errors import TritonError

from pointserve.core.arrays import Array, DeviceArray, copy_into
from pointserve.core.device import Device, ShapeLike
from pointserve.core.dtypes import FLOAT32, Dtype
from pointserve.core.errors import DeviceMemoryError, PointserveError, WorkerError

# Whether kernels run in Triton's interpreter. Triton reads this setting when a kernel is defined.
IS_INTERPRETED = bool(triton.knobs.runtime.interpret)

TORCH_DTYPES: dict[Dtype, torch.dtype] = {
    np.dtype(code): torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhHiIlLefd"
}
NUMPY_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
NUMPY_DTYPES[torch.bfloat16] = FLOAT32


class TorchArray(DeviceArray):
    """A tensor as plans see it.

    Plans compute half-precision inputs in float32. To avoid that conversion, `dtype` may be float32
    while `tensor` is still float16 or bfloat16. `widen` returns a tensor of `dtype`.
    """

    def __init__(self, tensor: Tensor, dtype: Dtype | None = None) -> None:
        self.device, self.tensor, self.shape = DEVICE, tensor, tuple(tensor.shape)
        self.dtype = NUMPY_DTYPES[tensor.dtype] if dtype is None else dtype

    def widen(self) -> Tensor:
        tensor = self.tensor
        return tensor if tensor.itemsize == self.dtype.itemsize else tensor.float()

    def reshape(self, *shape: Any) -> TorchArray:
        try:
            return TorchArray(self.tensor.reshape(*shape), self.dtype)
        except torch.OutOfMemoryError as error:
            DEVICE.raise_converted(error)
        except RuntimeError as error:
            raise ValueError(str(error)) from None

    def transpose(self, axes: Sequence[int]) -> TorchArray:
        return TorchArray(self.tensor.permute(tuple(axes)), self.dtype)

    def __getitem__(self, key: Any) -> TorchArray:
        return TorchArray(self.tensor[key], self.dtype)


def _convert_errors[**P](
    method: Callable[Concatenate[TorchDevice, P], Any],
) -> Callable[Concatenate[TorchDevice, P], Any]:
    @wraps(method)
    def call_method(self: TorchDevice, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return method(self, *args, **kwargs)
        except RuntimeError as error:
            self.raise_converted(error)

    return call_method


class TorchDevice(Device):
    """The calling thread's current GPU and stream, or host memory if there is no GPU."""

    name = "cuda"

    def __init__(self) -> None:
        self.has_gpu = torch.cuda.is_available()
        self.torch_device = torch.device("cuda" if self.has_gpu else "cpu")
        # The first fatal error. CUDA cannot recover from one without a new process.
        self.fatal_error: str | None = None

    @_convert_errors
    def allocate(self, shape: ShapeLike, dtype: DTypeLike) -> Any:
        torch_dtype = TORCH_DTYPES[np.dtype(dtype)]
        return TorchArray(torch.empty(to_size(shape), dtype=torch_dtype, device=self.torch_device))

    @_convert_errors
    def allocate_filled(self, shape: ShapeLike, value: float, dtype: DTypeLike) -> Any:
        return TorchArray(self.allocate(shape, dtype).tensor.fill_(value))

    def is_contiguous(self, array: Any) -> bool:
        return array.tensor.is_contiguous()

    @_convert_errors
    def convert(self, array: Any, dtype: Dtype) -> Any:
        tensor = array.tensor
        if dtype == array.dtype and tensor.is_contiguous():
            return array
        if not (dtype == FLOAT32 and is_half(tensor)):
            tensor = tensor.to(TORCH_DTYPES[dtype], memory_format=torch.contiguous_format)
        return TorchArray(tensor.contiguous(), dtype)

    @_convert_errors
    def upload(self, array: Array) -> Any:
        dtype = TORCH_DTYPES[array.dtype.newbyteorder("=")]
        staging = self._allocate_staging(array.shape, dtype)
        copy_into(staging.numpy(), array)
        return TorchArray(staging.to(self.torch_device, non_blocking=True))

    @_convert_errors
    def download(self, array: Any) -> Array:
        tensor = array.widen()
        return self._allocate_staging(tensor.shape, tensor.dtype).copy_(tensor).numpy()

    def _allocate_staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.has_gpu)

    @_convert_errors
    def read_scalars(self, scalars: Sequence[Any]) -> list[int]:
        if len(scalars) <= 1:
            return [int(scalar.tensor) for scalar in scalars]
        return list(map(int, torch.cat([scalar.tensor.view(1) for scalar in scalars]).tolist()))

    def raise_converted(self, error: Exception) -> NoReturn:
        """Raise a CUDA or Triton failure as DeviceMemoryError or WorkerError."""
        if isinstance(error, PointserveError):
            raise error
        message = str(error).partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in message:
            raise DeviceMemoryError(f"the GPU is out of memory: {message[:200]}") from None
        if isinstance(error, torch.AcceleratorError) or "Triton Error [CUDA]" in message:
            if not self._is_context_usable():
                self.fatal_error = self.fatal_error or message
            raise WorkerError(message) from error
        if isinstance(error, TritonError):
            raise WorkerError(f"{type(error).__name__}: {str(error)[-500:]}") from error
        raise error

    def _is_context_usable(self) -> bool:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True


DEVICE = TorchDevice()


def is_half(tensor: Tensor) -> bool:
    """Return whether `tensor` is float16 or bfloat16."""
    return tensor.dtype is torch.float16 or tensor.dtype is torch.bfloat16


def to_size(shape: ShapeLike) -> Sequence[int]:
    return shape if isinstance(shape, tuple | list) else (shape,)
