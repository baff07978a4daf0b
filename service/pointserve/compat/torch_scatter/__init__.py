"""`torch_scatter`: reductions of the entries that share an index, or that form a segment."""

# ruff: noqa: F403, F405

from pointserve.compat.shadowed_submodules import protect_exported_functions
from pointserve.compat.torch_scatter.composite import *
from pointserve.compat.torch_scatter.scatter import *
from pointserve.compat.torch_scatter.segment_coo import *
from pointserve.compat.torch_scatter.segment_csr import *

__version__ = "2.1.2"

__all__ = [
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]

KNOWN_DIFFERENCES = {
    "All functions": (
        "Sums are accumulated in float64, so their last bits can differ. Second derivatives are "
        "not supported, and `torch.ops.torch_scatter` does not exist."
    ),
    "scatter, segment_coo": (
        "An index of -1 is skipped instead of refused. For "
        '"max" and "min", a given `out` receives a gradient where it is the result, and the most '
        "extreme value of an integer dtype is returned instead of 0."
    ),
    "scatter_mul": (
        "It is torch's `scatter_reduce`, which refuses an index of -1. An entry of 0 gets the "
        "product of the others as its gradient, where the original gives 0."
    ),
    "gather_csr": "Entries outside every segment are 0 instead of uninitialized.",
    "scatter_logsumexp": (
        "An empty group keeps its value in a given `out`, as in later sources; 2.1.2 writes 0."
    ),
}

protect_exported_functions(__name__)
