"""A backend that runs `scatter_add` of one-dimensional tensors with `np.bincount`."""

import numpy as np

from pointserve.backends import Backend, Call, Operator, Run


class Bincount(Backend):
    priority = 60  # Above numba, so `auto` offers it each call first.

    def implements(self, operator: Operator) -> bool:
        return operator.name == "scatter_add"

    def declines(self, call: Call, run: Run) -> str | None:
        if call.inputs["src"].ndim > 1 or "out" in call.inputs:
            return "it takes only a 1-D src, and no out"
        return None

    def run(self, call: Call, run: Run) -> dict[str, np.ndarray]:
        src, index = call.inputs["src"], call.inputs["index"]
        groups = call.attrs["dim_size"] or int(index.max(initial=-1)) + 1
        run.reserve(groups + len(src), np.float64, copies=2)
        with run.one_tile("bincount", len(src)):
            kept = index >= 0
            sums = np.bincount(index[kept], src[kept], minlength=groups)
        return {"out": sums.astype(src.dtype)}
