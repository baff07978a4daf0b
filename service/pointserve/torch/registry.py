"""The `pointserve` namespace of `torch.library`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pointserve.torch.tracing import hide_from_dynamo

LIBRARY = torch.library.Library("pointserve", "DEF")  # type: ignore[no-untyped-call]

# Inductor assumes that an operator's outputs start at a multiple of this many bytes.
_ALIGNMENT = 16


def define_operator(
    name: str, signature: str, kernel: Callable[..., Any], fake_kernel: Callable[..., Any]
) -> Any:
    """Define `torch.ops.pointserve.<name>` for every device, and return it."""
    qualified_name = f"pointserve::{name}"
    tags = [torch.Tag.pt2_compliant_tag]
    torch.library.define(qualified_name, signature, lib=LIBRARY, tags=tags)
    torch.library.impl(qualified_name, "default", hide_from_dynamo(kernel), lib=LIBRARY)
    torch.library.register_fake(qualified_name, fake_kernel, lib=LIBRARY)
    return getattr(torch.ops.pointserve, name).default


def remove_aliases(outputs: Iterable[Tensor], inputs: Iterable[object]) -> list[Tensor]:
    """Return `outputs` contiguous, aligned, and sharing no memory with each other or `inputs`.

    A compiled graph reuses an operator's buffers on those assumptions.
    """
    used_ranges = [_get_address_range(value) for value in inputs if isinstance(value, Tensor)]
    results = []
    for output in outputs:
        start, stop = _get_address_range(output)
        overlaps = any(
            start < other_stop and other_start < stop for other_start, other_stop in used_ranges
        )
        if overlaps or start % _ALIGNMENT or not output.is_contiguous():
            output = output.clone(memory_format=torch.contiguous_format)
        used_ranges.append((start, stop))
        results.append(output)
    return results


def _get_address_range(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
