"""`mmcv.utils.ext_loader`. The original calls `pkgutil.find_loader`, which Python 3.14 removed."""

__all__ = ["check_ops_exist"]


def check_ops_exist() -> bool:
    return True
