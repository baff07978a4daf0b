"""`mx_driving.patcher`: patches that adapt other libraries to an NPU. None is implemented."""

from functools import partial
from typing import Any

from pointserve.compat.mx_driving.ops.unimplemented import resolve_missing_name

KNOWN_DIFFERENCES = {
    "mx_driving.patcher, mx_driving.dataset": (
        "Their names can be imported, and raise `NotImplementedError` when used. Skip the patcher "
        "on a machine without an NPU: mmcv and torch_scatter have their own drop-in modules."
    ),
}

__getattr__ = partial(resolve_missing_name, "mx_driving.patcher")


class _InstancePlaceholder:
    """The placeholder for an object whose methods are called."""

    def __init__(self, name: str) -> None:
        self._placeholder = resolve_missing_name("mx_driving.patcher", name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._placeholder


default_patcher = _InstancePlaceholder("default_patcher")
default_patcher_builder = _InstancePlaceholder("default_patcher_builder")
