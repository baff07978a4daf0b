"""The operators on tensors, with autograd: the functions of `pointserve.ops`, and layers."""

# ruff: noqa: F403

from importlib.util import find_spec
from typing import TYPE_CHECKING

if find_spec("torch") is None:
    raise ModuleNotFoundError("pointserve.torch needs PyTorch: pip install torch", name="torch")

from pointserve.torch import checkpoints, functional, layers, sites, sparse_layers, sparse_tensor
from pointserve.torch.checkpoints import *
from pointserve.torch.functional import *
from pointserve.torch.layers import *
from pointserve.torch.sites import *
from pointserve.torch.sparse_layers import *
from pointserve.torch.sparse_tensor import *

# A type checker cannot evaluate this list, and follows the imports instead.
if not TYPE_CHECKING:
    _MODULES = checkpoints, functional, layers, sites, sparse_layers, sparse_tensor
    __all__ = [name for module in _MODULES for name in module.__all__]
