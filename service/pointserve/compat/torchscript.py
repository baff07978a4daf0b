"""Restores `torch.jit.script`, which models call at import and recent versions of torch lack."""

from types import ModuleType
from typing import Any


def patch_module(module: ModuleType) -> None:
    """`module` is `torch.jit`."""
    vars(module).setdefault("script", _return_unchanged)


def _return_unchanged[Scripted](obj: Scripted, *args: Any, **kwargs: Any) -> Scripted:
    """Return the function, class or module `obj`, which then runs eagerly."""
    return obj
