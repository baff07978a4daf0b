"""Import the libraries of the `files` extra on first use."""

from importlib import import_module
from typing import Any

_REQUIREMENTS = {"laspy": "'laspy[lazrs]'", "lazrs": "'laspy[lazrs]'"}


def import_optional(module_name: str) -> Any:
    try:
        return import_module(module_name)
    except ImportError:
        package = module_name.partition(".")[0]
        command = f"pip install {_REQUIREMENTS.get(package, package)}"
        raise ValueError(f"this format requires {package}: {command}") from None
