"""Running a checked call on a worker, through its adapter."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from pointserve.backends.ascend.adapter import Adapter, find_adapter
from pointserve.backends.ascend.chips import PHYSICAL_BUFFER_SIZE, Chip
from pointserve.backends.ascend.worker.channel import Message
from pointserve.backends.external import convert_external_errors, validate_outputs
from pointserve.core.arrays import Array
from pointserve.core.operator import Call
from pointserve.core.run import Run

# Sends a request to a worker, and returns its response.
Exchange = Callable[[Message], Message]


def find_first_violation(call: Call, run: Run, core_counts: set[int]) -> str | None:
    """Return the first limit that `call` violates for these core counts and either buffer size."""
    adapter_type = _get_adapter_type(call)
    chips = [chip for n in core_counts for chip in (Chip(n), Chip(n, PHYSICAL_BUFFER_SIZE))]
    violation = next(adapter_type.check_signature(call), None) or next(
        adapter_type(call, run).find_violations(*chips), None
    )
    return violation.message if violation else None


def classify_call(call: Call, run: Run, core_counts: set[int]) -> Hashable:
    """Return a key that is equal for calls that should take the same code path on the device."""
    adapter = _get_adapter_type(call)(call, run)
    tilings = [adapter.compute_tiling(Chip(count)) for count in sorted(core_counts)]
    return (
        call.operator.name,
        tuple((tiling.key, tiling.data.get("tilingMode")) for tiling in tilings if tiling),
        adapter.get_channel_count(),
        # A size class is a power of two. Counts such as `npoints` are sizes too.
        tuple((name, array.size.bit_length()) for name, array in adapter.inputs.items()),
        tuple(value.bit_length() for value in call.attrs.values() if isinstance(value, int)),
        tuple(call.attrs[name] for name in adapter.attribute_choices),
    )


def offload_call(call: Call, run: Run, exchange: Exchange) -> Mapping[str, Array]:
    def call_device(tensors: Mapping[str, Array], /, **attrs: object) -> dict[str, Array]:
        fields = {
            "function": call.operator.name,
            "attrs": attrs,
            "max_result_bytes": run.memory.available,
        }
        response = exchange(Message(fields, tensors))
        run.reserve(response.fields["result_bytes"], np.uint8)
        for stage, milliseconds in response.fields["stages"].items():
            run.record_stage(stage, 1, milliseconds)
        return dict(response.tensors)

    with convert_external_errors("converting the device's result"):
        adapter = _get_adapter_type(call)(call, run)
        return validate_outputs(call, adapter.compute_outputs(call_device))


def _get_adapter_type(call: Call) -> type[Adapter]:
    adapter_type = find_adapter(call.operator)
    assert adapter_type  # The router sends only operators that the backend implements.
    return adapter_type
