"""`spconv`. The top-level layers are those of spconv 1.x, and `spconv.pytorch` is 2.x."""

from pointserve.compat.spconv import constants, conv, modules, pytorch, utils  # noqa: F401
from pointserve.compat.spconv.conv import (
    SparseConv2d,
    SparseConv3d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SubMConv2d,
    SubMConv3d,
)
from pointserve.compat.spconv.core import ConvAlgo
from pointserve.compat.spconv.modules import SparseConvTensor, SparseModule, SparseSequential
from pointserve.compat.spconv.pytorch import functional, ops, pool  # noqa: F401
from pointserve.compat.spconv.pytorch.identity import Identity
from pointserve.compat.spconv.pytorch.modules import RemoveGrid, ToDense
from pointserve.compat.spconv.pytorch.pool import SparseMaxPool2d, SparseMaxPool3d
from pointserve.compat.spconv.pytorch.tables import AddTable, ConcatTable, JoinTable

# The release whose interface `spconv.pytorch` follows. Models parse it.
__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [int(number) for number in __version__.split(".")]

__all__ = [
    "AddTable",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "RemoveGrid",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
    "ToDense",
]
