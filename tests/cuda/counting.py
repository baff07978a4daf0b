"""Counts the launches and synchronizations that a block of code would cause on a GPU."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from pointserve.kernels.triton.device import TorchDevice

# These return a value to the host, or have an output whose size depends on the data.
SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}


def is_synchronizing(name, args, kwargs):
    if name in ("index", "index_put_"):
        return any(index is not None and str(index.dtype) == "torch.bool" for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in SYNCHRONIZING_OPERATORS


class OperatorCounter(TorchDispatchMode):
    """Counts each torch operator that computes as one launch, though a sort takes several."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        self.counts["synchronizations"] += is_synchronizing(name, args, kwargs)
        self.counts["launches"] += not (operator.is_view or "empty" in name)
        return operator(*args, **kwargs)


@contextmanager
def count_gpu_work():
    counts = Counter()

    def count_calls(owner, method_name, key):
        method = getattr(owner, method_name)

        def call_method(*args, **kwargs):
            counts[key] += 1
            with _disable_current_modes():
                return method(*args, **kwargs)

        return mock.patch.object(owner, method_name, call_method)

    with (
        count_calls(InterpretedFunction, "run", "launches"),
        count_calls(TorchDevice, "read_scalars", "synchronizations"),
        count_calls(TorchDevice, "upload", "uploads"),
        count_calls(TorchDevice, "download", "downloads"),
        OperatorCounter(counts),
    ):
        yield counts
