"""The Ascend backend, and the model of the SDK's tiling and limits."""

from pointserve.backends.ascend.chips import CHIPS
from pointserve.backends.ascend.report import build_ascend_report

__all__ = ["CHIPS", "build_ascend_report"]
