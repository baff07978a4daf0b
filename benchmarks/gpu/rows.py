"""The rows of the GPU benchmark: the CPU benchmark's operator calls, and whole backbones."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import pointserve.torch as pt
from benchmarks.backbones import BUILT_IN_BACKBONES, create_backbone
from benchmarks.gpu.batches import BATCH_FUNCTIONS, BATCH_SIZE
from benchmarks.gpu.peers import load_peers
from benchmarks.workloads import WORKLOADS, Target
from pointserve.kernels.triton.device import DEVICE
from pointserve.operators import OPERATORS

OURS = "pointserve"
# The package that has each library's `pytorch` module.
_SPCONV_PACKAGES = {
    OURS: "pointserve.compat.spconv",
    "spconv": "spconv",
    "spconv-triton": "spconv_triton",
}
_PRECISIONS = "float16", "tf32", "float32"
_MODES = "forward", "training"

type Call = Callable[[], Mapping[str, Tensor]]


class Row(NamedTuple):
    """`create_calls` uploads the inputs, and returns the call of each library by its name."""

    title: str
    create_calls: Callable[[], Mapping[str, Call]]


def generate_rows(targets: Iterable[Target]) -> Iterator[Row]:
    """Yield the rows for the CPU benchmark's `targets`."""
    yield Row("call overhead, scatter_add of 64 rows", _create_overhead_calls)
    for target in (target for target in targets if not target.over_http):
        if target.workload == "backbone" and target.variant in BUILT_IN_BACKBONES:
            for precision, mode, batch_size in product(_PRECISIONS, _MODES, (1, BATCH_SIZE)):
                calls = partial(_create_backbone_calls, target, precision, mode, batch_size)
                yield Row(f"{target.title}, {precision}, {mode}, batch {batch_size}", calls)
        elif target.workload in OPERATORS and not OPERATORS[target.workload].glue:
            yield Row(target.title, partial(_create_operator_calls, target, dict))
            if batch := BATCH_FUNCTIONS.get(target.workload):
                calls = partial(_create_operator_calls, target, batch)
                yield Row(f"{target.title}, batch {BATCH_SIZE}", calls)


def _create_arguments(target: Target) -> dict[str, Any]:
    return WORKLOADS[target.workload].create_job(target.scene, **target.options).arguments


def _upload(array: np.ndarray) -> Tensor:
    return torch.tensor(array, device=DEVICE.torch_device)


def _create_overhead_calls() -> Mapping[str, Call]:
    src, index = _upload(np.ones((64, 4), np.float32)), _upload(np.arange(64, dtype=np.int32) % 8)
    return {OURS: lambda: pt.scatter_add(src, index, dim_size=8).outputs}


def _create_operator_calls(target: Target, transform: Callable[..., Any]) -> Mapping[str, Call]:
    arguments = {
        name: _upload(value) if isinstance(value, np.ndarray) else value
        for name, value in transform(**_create_arguments(target)).items()
    }
    peers = load_peers()[target.workload]
    return {
        OURS: lambda: getattr(pt, target.workload)(**arguments).outputs,
        **{name: partial(peer, **arguments) for name, peer in peers.items()},
    }


def _create_backbone_calls(
    target: Target, precision: str, mode: str, batch_size: int
) -> Mapping[str, Call]:
    """Each call builds its kernel maps. float16 training uses autocast, and inference `half()`."""
    arguments, is_training = _create_arguments(target), mode == "training"
    dtype = torch.float16 if precision == "float16" and not is_training else torch.float32
    features = _upload(arguments["features"]).repeat(batch_size, 1).to(dtype)
    indices = _upload(arguments["indices"]).repeat(batch_size, 1)
    indices[:, 0] = torch.arange(batch_size).repeat_interleave(len(arguments["indices"]))

    def run_model(spconv: Any, model: torch.nn.Module, constants: Any) -> Mapping[str, Tensor]:
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        if constants:
            constants.SPCONV_ALLOW_TF32 = precision == "tf32"
        x = spconv.SparseConvTensor(
            features, indices.clone(), arguments["spatial_shape"], batch_size
        )
        is_autocast = is_training and precision == "float16"
        with torch.set_grad_enabled(is_training), torch.autocast("cuda", enabled=is_autocast):
            output = model(x).features
        if is_training:
            model.zero_grad()
            output.float().square().mean().backward()
        # The libraries order the output sites differently.
        return {"channel_means": output.detach().mean(0, dtype=torch.float32)}

    calls = {}
    for name, package in _SPCONV_PACKAGES.items():
        if find_spec(package):
            spconv = import_module(f"{package}.pytorch")
            model = copy.deepcopy(create_backbone(spconv, arguments["name"], is_training))
            constants = None if name == OURS else import_module(f"{package}.constants")
            calls[name] = partial(run_model, spconv, model.to(features), constants)
    return calls
