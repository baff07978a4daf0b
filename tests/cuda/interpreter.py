"""Speeds up Triton's interpreter on kernels that call device functions."""

from types import SimpleNamespace

from triton.runtime import interpreter

_patch_language = interpreter._patch_lang
_patched_modules = set()


def patch_language_once(function):
    """Replace `_patch_lang`, which scans `triton.language` on each call of a device function.

    The patches are never undone, since a process that interprets cannot compile anyway.
    """
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_language(function)
    return SimpleNamespace(restore=lambda: None)


def skip_repeated_patching():
    interpreter._patch_lang = patch_language_once
