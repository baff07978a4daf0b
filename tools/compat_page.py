"""Builds docs/compat.md from the drop-in modules' manifests, `__all__` and `KNOWN_DIFFERENCES`."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages
from types import ModuleType

from pointserve.compat.manifest import Manifest, read_manifests
from pointserve.compat.placeholders import Placeholder

INTRODUCTION = Path(__file__).with_name("compat_introduction.md")


def build_compat_page() -> str:
    manifests = read_manifests()
    links = ", ".join(f"[{each.title}](#{_create_anchor(each.title)})" for each in manifests)
    sections = [
        "<!-- Generated from pointserve.compat and tools/ by `make generate`. Do not edit. -->",
        INTRODUCTION.read_text().strip(),
        f"The libraries: {links}.",
        *(block for manifest in manifests for block in _build_library_section(manifest)),
    ]
    return "\n\n".join(sections) + "\n"


def _create_anchor(title: str) -> str:
    return "".join(c for c in title.lower().replace(" ", "-") if c.isalnum() or c in "-_")


def _walk_modules(name: str) -> Iterator[ModuleType]:
    """Yield the module `name`, and then its submodules."""
    yield (module := import_module(name))
    for submodule in walk_packages(getattr(module, "__path__", []), f"{name}."):
        yield import_module(submodule.name)


def _list_original_modules(manifest: Manifest) -> Iterator[tuple[str, ModuleType]]:
    """Yield each drop-in module with its original name."""
    for original, name in (manifest.replacements | manifest.fallbacks).items():
        for module in _walk_modules(name):
            yield original + module.__name__.removeprefix(name), module
    for original, name in manifest.patches.items():
        yield original, import_module(name)


def _build_library_section(manifest: Manifest) -> Iterator[str]:
    rows = ["| module | supported | not implemented |", "|---|---|---|"]
    # A module omits the names that a package above it exports.
    exporters: dict[tuple[str, int], str] = {}
    for original, module in _list_original_modules(manifest):
        columns: tuple[list[str], list[str]] = [], []
        for name in sorted(getattr(module, "__all__", ())):
            value = getattr(module, name)
            exporter = exporters.setdefault((name, id(value)), original)
            if hasattr(module, "__path__") or not original.startswith(f"{exporter}."):
                is_placeholder = isinstance(value, type) and issubclass(value, Placeholder)
                columns[is_placeholder].append(f"`{name}`")
        if any(columns):
            rows.append(f"| `{original}` | {' | '.join(map(', '.join, columns))} |")
    yield f"## {manifest.title}"
    yield "\n".join(rows)
    differences = [
        f"- **{subject}:** {text}"
        for module in _walk_modules(manifest.package)
        for subject, text in vars(module).get("KNOWN_DIFFERENCES", {}).items()
    ]
    if differences:
        yield "Known differences:"
        yield "\n".join(differences)
