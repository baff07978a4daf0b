"""The Numba kernels of sparse convolution."""

from pointserve.kernels.numba.sparse_conv import (
    convolution,
    kernel_maps,
    outputs,
    slots,
    sorting,
    weight_gradient,
)

__all__ = ["convolution", "kernel_maps", "outputs", "slots", "sorting", "weight_gradient"]
