"""The worker's entry script. It imports this directory as a top-level package."""

import ctypes
import signal
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

_PR_SET_PDEATHSIG = 1
_PACKAGE_NAME = "ascend_worker"


def main() -> None:
    if sys.platform == "linux":  # Terminates even a hung worker if the service is killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    directory = Path(__file__).resolve().parent
    # These modules must not shadow those that the SDK imports.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != directory]
    sys.modules[_PACKAGE_NAME] = package = ModuleType(_PACKAGE_NAME)
    package.__path__ = [str(directory)]
    import_module(f"{_PACKAGE_NAME}.main").serve_requests(*map(int, sys.argv[1:]))


if __name__ == "__main__":
    main()
