"""The Triton kernels of sparse convolution. Importing a module registers its kernels."""

from pointserve.kernels.triton.sparse_conv import (
    convolution,
    gradients,
    kernel_maps,
    outputs,
    slots,
    sorting,
)

__all__ = ["convolution", "gradients", "kernel_maps", "outputs", "slots", "sorting"]
