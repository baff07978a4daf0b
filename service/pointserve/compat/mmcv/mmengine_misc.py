"""`mmengine.utils.dl_utils.misc`, which also detects `mmcv._ext` with `pkgutil.find_loader`."""

from importlib.util import find_spec

__all__ = ["mmcv_full_available"]


def mmcv_full_available() -> bool:
    return find_spec("mmcv") is not None
