"""A mock accelerator: its arrays raise on any host read, and it counts transfers."""

from collections import Counter

import numpy as np

from pointserve import InputError
from pointserve.backends.kernel_backend import KernelBackend
from pointserve.core.arrays import DeviceArray, to_kernel_array
from pointserve.core.constraints import Constraint
from pointserve.core.device import HOST, Device
from pointserve.core.primitive import NUMPY_KERNELS, KernelTable


class GuardedArray(DeviceArray):
    def __init__(self, device, storage):
        self.device, self._storage = device, np.asarray(storage)
        self.shape, self.dtype = self._storage.shape, self._storage.dtype

    def reshape(self, *shape):
        return GuardedArray(self.device, self._storage.reshape(*shape))

    def transpose(self, axes):
        return GuardedArray(self.device, self._storage.transpose(axes))

    def __getitem__(self, key):
        for part in key if isinstance(key, tuple) else (key,):
            is_view = isinstance(part, int) or part is None or part is ...
            assert is_view or (isinstance(part, slice) and (part.step or 1) > 0), key
        return GuardedArray(self.device, self._storage[key])


class GuardedDevice(Device):
    name = "the guarded device"

    def __init__(self):
        self.transfers = Counter()

    def allocate(self, shape, dtype):
        return GuardedArray(self, np.empty(shape, dtype))

    def allocate_filled(self, shape, value, dtype):
        return GuardedArray(self, np.full(shape, value, dtype))

    def is_contiguous(self, array):
        return array._storage.flags.c_contiguous

    def convert(self, array, dtype):
        return GuardedArray(self, to_kernel_array(array._storage, dtype))

    def upload(self, array):
        self.transfers["upload"] += 1
        return GuardedArray(self, array.copy())

    def download(self, array):
        self.transfers["download"] += 1
        return array._storage.copy()

    def read_scalars(self, scalars):
        self.transfers["read"] += 1
        return [int(scalar._storage) for scalar in scalars]


def map_leaves(function, value):
    """Apply `function` throughout the lists and tuples that a primitive takes and returns."""
    if not isinstance(value, list | tuple):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def unwrap_array(value):
    assert not isinstance(value, np.ndarray), "a plan passed a host array to a primitive"
    return value._storage if isinstance(value, GuardedArray) else value


class GuardedKernels(KernelTable):
    """Runs each NumPy specification on the arrays' storage, as if it were a device kernel."""

    def __missing__(self, primitive):
        def run_kernel(run, *args, **kwargs):
            device = run.device
            args = map_leaves(unwrap_array, args)
            kwargs = {name: map_leaves(unwrap_array, value) for name, value in kwargs.items()}
            run.device, run.kernels = HOST, NUMPY_KERNELS
            try:
                result = primitive.run_reference(run, *args, **kwargs)
            except Exception as error:
                run.device, run.kernels = device, self
                if isinstance(primitive, Constraint) and isinstance(error, InputError):
                    return GuardedArray(device, 1)
                # A real kernel masks an invalid index, where NumPy raises.
                run.check_deferred_constraints()
                raise
            run.device, run.kernels = device, self
            if isinstance(primitive, Constraint):
                return GuardedArray(device, 0)

            def wrap_array(value):
                is_array = isinstance(value, np.ndarray | np.generic)
                return GuardedArray(device, value) if is_array else value

            return map_leaves(wrap_array, result)

        return "guarded", run_kernel


def create_guarded_backend():
    return KernelBackend("guarded", 75, GuardedDevice(), GuardedKernels())
