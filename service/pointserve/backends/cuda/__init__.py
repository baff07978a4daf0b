"""The `cuda` backend. Importing it does not import torch."""

from pointserve.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
