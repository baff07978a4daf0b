"""Reads each library's `modules.toml`, which is data so that `install` imports no library."""

import tomllib
from pathlib import Path
from typing import NamedTuple


class Manifest(NamedTuple):
    """Each table maps an original module's name to the full name of a drop-in module."""

    title: str
    package: str
    # The drop-in module is imported instead, and so are its submodules.
    replacements: dict[str, str]
    # The original module is imported, and then modified by the drop-in module.
    patches: dict[str, str]
    # As `replacements`, but only if the original is not installed.
    fallbacks: dict[str, str]


def read_manifests() -> list[Manifest]:
    """Return the manifest of each library, in the order of their directory names."""
    manifests = []
    for path in sorted(Path(__file__).parent.glob("*/modules.toml")):
        tables = tomllib.loads(path.read_text(encoding="utf-8"))
        modules = (tables.get(name, {}) for name in ("replace", "patch", "fallback"))
        manifests.append(Manifest(tables["title"], f"{__package__}.{path.parent.name}", *modules))
    return manifests
