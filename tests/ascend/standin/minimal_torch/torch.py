"""The subset of torch that the worker uses."""

import numpy as np

int32 = np.int32


class Tensor(np.ndarray):
    def as_subclass(self, kind):
        return self.view(kind)

    def numpy(self):
        return np.asarray(self)

    def contiguous(self):
        return self.copy(order="C")

    def clone(self):
        return self.copy()

    def numel(self):
        return self.size

    def element_size(self):
        return self.itemsize

    def new_zeros(self, shape, dtype=None):
        return np.zeros(shape, dtype or self.dtype).view(type(self))


def from_numpy(array):
    return array.view(Tensor)
