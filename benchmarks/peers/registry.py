"""The list of peers, and their libraries, which load on first use and may be absent."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from benchmarks.agreement import Array, Check
from benchmarks.timing import THREAD_COUNT, Call


class Variant(NamedTuple):
    """`check` gets our outputs and what `call` returned, and raises unless they agree."""

    call: Call
    check: Check


Variants = Iterator[Variant]
Peer = Callable[..., Variants]

PEERS: dict[str, dict[str, Peer]] = defaultdict(dict)


def register_peer(name: str, *workloads: str) -> Callable[[Peer], Peer]:
    def register(generate_variants: Peer) -> Peer:
        for workload in workloads:
            PEERS[workload][name] = generate_variants
        return generate_variants

    return register


class LazyModule:
    """A module that is imported when one of its names is first used."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        with warnings.catch_warnings(record=True):  # Some turn on every warning as they load.
            module = import_module(self._module)
        if self._module == "torch":
            module.set_num_threads(THREAD_COUNT)
        setattr(self, name, getattr(module, name))
        return getattr(module, name)


torch = LazyModule("torch")
mmcv = LazyModule("mmcv.ops")


def to_tensors(*arrays: Array | None) -> list[Any]:
    """Convert arrays to tensors, with indices as int64, which torch is fastest on."""
    return [
        a if a is None else torch.from_numpy(a.astype(np.int64) if a.dtype.kind == "i" else a)
        for a in arrays
    ]


def run_source(source: str, name: str, args: Any, kwargs: Any) -> Any:
    """Define and call a function for the peer tests, with tensors in place of arrays."""
    namespace: dict[str, Any] = {"np": np}
    exec(source, namespace)
    map_leaves = import_module("torch.utils._pytree").tree_map_only
    args, kwargs = map_leaves(np.ndarray, torch.tensor, (args, kwargs))
    result = namespace[name](*args, **kwargs)
    return map_leaves(torch.Tensor, lambda tensor: tensor.numpy(force=True), result)
