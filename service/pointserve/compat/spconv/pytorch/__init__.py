"""`spconv.pytorch`: the interface of spconv 2.x."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from pointserve.compat.spconv.pytorch import (
    conv,
    core,
    functional,  # noqa: F401
    identity,
    modules,
    ops,  # noqa: F401
    pool,
    tables,
    utils,  # noqa: F401
)
from pointserve.compat.spconv.pytorch.conv import *
from pointserve.compat.spconv.pytorch.core import *
from pointserve.compat.spconv.pytorch.identity import *
from pointserve.compat.spconv.pytorch.modules import *
from pointserve.compat.spconv.pytorch.pool import *
from pointserve.compat.spconv.pytorch.tables import *

# A type checker cannot evaluate this list, and follows the imports instead.
if not TYPE_CHECKING:
    _MODULES = conv, core, identity, modules, pool, tables
    __all__ = [name for module in _MODULES for name in module.__all__]
