"""Conversion between tensors and the engine's arrays."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointserve.core.arrays import Array
from pointserve.core.dtypes import FLOAT32, Dtype
from pointserve.core.errors import InputError

_ARRAY_DTYPES: dict[torch.dtype, Dtype] = {
    torch.from_numpy(np.empty(0, code)).dtype: np.dtype(code) for code in "?bBhHiIlLefdFD"
}
_TENSOR_DTYPES = {dtype: tensor_dtype for tensor_dtype, dtype in _ARRAY_DTYPES.items()}
# NumPy has no bfloat16. float32 represents each of its values exactly.
_ARRAY_DTYPES[torch.bfloat16] = FLOAT32


def to_array(name: str, tensor: Tensor) -> Array:
    """Return a view of the tensor's memory, or a float32 copy of a bfloat16 CPU tensor."""
    if not ((is_cuda := tensor.is_cuda) or tensor.is_cpu):
        detail = f"{name} is on {tensor.device}; expected a CPU tensor or a CUDA tensor"
        raise InputError(detail, field=name, code="bad_device")
    if tensor.layout is not torch.strided:
        detail = f"{name} has layout {tensor.layout}; expected strided, such as {name}.to_dense()"
        raise InputError(detail, field=name, code="bad_dtype")
    dtype = get_array_dtype(name, tensor)
    if is_cuda:
        return _load_cuda_array_type()(tensor.detach(), dtype)
    return (tensor.detach().float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def to_tensor(array: Array) -> Tensor:
    """Return a view of the array's memory."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array.tensor.detach()


@cache
def _load_cuda_array_type() -> Callable[[Tensor, Dtype], Any]:
    from pointserve.kernels.triton.device import TorchArray

    return TorchArray


def get_array_dtype(name: str, tensor: Tensor) -> Dtype:
    """Return the dtype of `to_array(name, tensor)`."""
    if (dtype := _ARRAY_DTYPES.get(tensor.dtype)) is not None:
        return dtype
    detail = (
        f"{name} has dtype {tensor.dtype}; expected float16, bfloat16, float32, float64 or an "
        f"integer type, such as {name}.float()"
    )
    raise InputError(detail, field=name, code="bad_dtype")


def get_tensor_dtype(dtype: Dtype) -> torch.dtype:
    return _TENSOR_DTYPES[dtype]
