"""What users would run in our place. These modules run in the peers' worker process.

A peer takes a workload's arguments, prepares all that a careful user would keep between calls, and
yields each variant of the call that might be its fastest. It yields none for unsupported input.
"""

from importlib import import_module
from pkgutil import iter_modules

from benchmarks.peers.registry import PEERS

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

__all__ = ["PEERS"]
