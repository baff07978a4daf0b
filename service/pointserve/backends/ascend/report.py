"""The tiling and limits report that the `soc` option requests."""

import numpy as np

from pointserve.backends.ascend.adapter import find_adapter
from pointserve.backends.ascend.chips import CHIPS, SDK_REVISION
from pointserve.backends.ascend.limits import report_unsupported
from pointserve.core.errors import check_known
from pointserve.core.operator import Call
from pointserve.core.results import AscendTiling
from pointserve.core.run import Run


def build_ascend_report(call: Call, run: Run, soc: str) -> AscendTiling:
    """Return the tiling of `call` on the chip `soc`, and the limits that it violates.

    Needs no NPU, and does not run the call.
    """
    check_known("chip", soc, CHIPS, "soc")
    tiling = None
    if not (adapter_type := find_adapter(call.operator)):
        limits = [report_unsupported(f"pointserve has no Ascend adapter for {call.operator.name}")]
    elif not (limits := list(adapter_type.check_signature(call))):
        with np.errstate(all="ignore"):
            adapter = adapter_type(call, run)
            limits = list(adapter.find_violations(CHIPS[soc]))
            tiling = adapter.compute_tiling(CHIPS[soc])
    key, cores, data = tiling or (None, None, None)
    return AscendTiling(soc, True, SDK_REVISION, key, cores, data, limits)
