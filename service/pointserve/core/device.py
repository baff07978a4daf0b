"""Devices: where arrays are allocated, and how they are copied to and from the host."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import DTypeLike

from pointserve.core.arrays import Array, to_kernel_array
from pointserve.core.dtypes import Dtype
from pointserve.core.results import Timing

ShapeLike = int | Sequence[int]


class Device(ABC):
    """Owns allocation and copies. The arrays of a device other than `HOST` are `DeviceArray`s."""

    name: str

    @abstractmethod
    def allocate(self, shape: ShapeLike, dtype: DTypeLike) -> Array:
        """Return an uninitialized array."""

    @abstractmethod
    def allocate_filled(self, shape: ShapeLike, value: float, dtype: DTypeLike) -> Array: ...

    @abstractmethod
    def is_contiguous(self, array: Array) -> bool: ...

    @abstractmethod
    def convert(self, array: Array, dtype: Dtype) -> Array:
        """Return `array` contiguous and as `dtype`, copying only if necessary."""

    @abstractmethod
    def upload(self, array: Array) -> Array:
        """Copy a host array to this device."""

    @abstractmethod
    def download(self, array: Array) -> Array:
        """Copy an array of this device to the host."""

    @abstractmethod
    def read_scalars(self, scalars: Sequence[Array]) -> list[int]:
        """Read integer arrays of one element each, in one transfer."""


class DeviceTimer(ABC):
    """Measures a run's calls and transfers on a device that works asynchronously."""

    @abstractmethod
    def start_call(self) -> None: ...

    @abstractmethod
    def finish_call(self, timing: Timing) -> None:
        """End the call, whose `compute_ms` and `transfer_ms` are set by `resolve_timings`."""

    @abstractmethod
    def time_transfer(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def resolve_timings(self) -> float:
        """Wait for the device, set each call's timing, and return all transfers' milliseconds."""


class HostDevice(Device):
    name = "cpu"

    def allocate(self, shape: ShapeLike, dtype: DTypeLike) -> Array:
        return np.empty(shape, dtype)

    def allocate_filled(self, shape: ShapeLike, value: float, dtype: DTypeLike) -> Array:
        # `zeros` gets zeroed pages from the kernel, and does not write to them.
        return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)

    def is_contiguous(self, array: Array) -> bool:
        return array.flags.c_contiguous

    def convert(self, array: Array, dtype: Dtype) -> Array:
        return to_kernel_array(array, dtype)

    def upload(self, array: Array) -> Array:
        return array

    def download(self, array: Array) -> Array:
        return array

    def read_scalars(self, scalars: Sequence[Array]) -> list[int]:
        return [int(scalar) for scalar in scalars]


HOST = HostDevice()


def get_device(array: Array) -> Device:
    return HOST if isinstance(array, np.ndarray) else array.device
