"""The `sys.meta_path` finder that replaces and patches modules when they are imported."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class DropInFinder:
    """`replacements` and `patches` are as in a `Manifest`."""

    def __init__(self) -> None:
        self.replacements: dict[str, str] = {}
        self.patches: dict[str, str] = {}

    def add_patch(self, name: str, patch_name: str) -> None:
        """Patch the module `name` once: now if it is imported, and otherwise at its import."""
        if name not in self.patches:
            self.patches[name] = patch_name
            if name in sys.modules:
                _apply_patch(sys.modules[name], patch_name)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self.patches:
            return self._find_patched_spec(name, path, target)
        prefix = name
        while prefix and prefix not in self.replacements:
            prefix = prefix.rpartition(".")[0]
        if not prefix:
            return None
        replacement = find_spec(self.replacements[prefix] + name.removeprefix(prefix))
        if replacement is None:
            return None
        loader: Any = _AliasLoader(replacement.name)
        is_package = replacement.submodule_search_locations is not None
        return ModuleSpec(name, loader, origin=replacement.origin, is_package=is_package)

    def _find_patched_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                loader: Any = _PatchLoader(spec.loader, self.patches[name])
                spec.loader = loader
                return spec
        return None


class _AliasLoader:
    """Registers a drop-in module under a second name, so that its classes exist only once."""

    def __init__(self, replacement_name: str) -> None:
        self._replacement_name = replacement_name

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import statement returns the entry of `sys.modules`, and `module` is discarded.
        sys.modules[module.__name__] = import_module(self._replacement_name)


class _PatchLoader:
    """Wraps the original loader, and patches the module after executing it."""

    def __init__(self, loader: Any, patch_name: str) -> None:
        self._loader, self._patch_name = loader, patch_name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _apply_patch(module, self._patch_name)


def _apply_patch(module: ModuleType, patch_name: str) -> None:
    """Call the patch's `patch_module(module)` if it has one, and otherwise copy its `__all__`."""
    patch = import_module(patch_name)
    if hasattr(patch, "patch_module"):
        patch.patch_module(module)
    else:
        vars(module).update({name: getattr(patch, name) for name in patch.__all__})
