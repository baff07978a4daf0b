"""Gives an OpenPCDet module the aliases `np.int` and `np.float`, which NumPy 1.24 removed."""

from types import ModuleType
from typing import Any

KNOWN_DIFFERENCES = {
    "np.int, np.float": (
        "They are defined in the two modules that use them, for fractional `UPSAMPLE_STRIDES` and "
        "ground-truth sampling with images. NumPy itself is not modified."
    ),
}


def patch_module(module: ModuleType) -> None:
    numpy = module.np

    def get_attribute(name: str) -> Any:
        return getattr(numpy, name)

    vars(module)["np"] = proxy = ModuleType("numpy")
    vars(proxy).update(int=int, float=float, __getattr__=get_attribute)
