"""What is measured. Each module registers a family's workloads, and lists its rows in `TARGETS`.

These modules use only pointserve's public names, so that they also run on a baseline checkout.
"""

from importlib import import_module
from pkgutil import iter_modules

from benchmarks.workloads.registry import IN_PROCESS, WORKLOADS, Job, Target

_MODULES = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
TARGETS: list[Target] = sorted(
    (target for module in _MODULES for target in getattr(module, "TARGETS", ())),
    key=lambda target: target.over_http,
)

__all__ = ["IN_PROCESS", "TARGETS", "WORKLOADS", "Job", "Target"]
