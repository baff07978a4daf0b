"""Installs the drop-in modules in each Python process under `pointserve run`."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path

# This module shadows the environment's own `sitecustomize`, which must still run.
_other_paths = [path for path in sys.path if Path(path) != Path(__file__).parent]
if (_spec := PathFinder.find_spec("sitecustomize", _other_paths)) and _spec.loader:
    _spec.loader.exec_module(module_from_spec(_spec))

# The Ascend worker, which needs the real mx_driving, starts without POINTSERVE_ variables. And the
# script may start the Python of an environment without pointserve.
if "POINTSERVE_REDIRECT_CUDA" in os.environ and find_spec("pointserve"):
    from pointserve.compat import install

    install(redirect_cuda=os.environ.get("POINTSERVE_REDIRECT_CUDA") == "1")
