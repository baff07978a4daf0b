"""`spconv.core`."""

from enum import Enum

__all__ = ["ConvAlgo"]


class ConvAlgo(Enum):
    """Selects a CUDA kernel in spconv. Here it has no effect."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
