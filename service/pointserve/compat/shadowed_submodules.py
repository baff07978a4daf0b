"""Support for packages that export a function under the name of the submodule that defines it."""

import sys
from types import ModuleType


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        if not (isinstance(value, ModuleType) and callable(vars(self).get(name))):
            super().__setattr__(name, value)


def protect_exported_functions(package_name: str) -> None:
    """Prevent the import of a submodule from replacing the package's function of the same name.

    Python binds a submodule to its package at each first import. A drop-in submodule has two names,
    so `import torch_cluster.knn` would bind it again after the package has exported `knn`.
    """
    sys.modules[package_name].__class__ = _Package
