"""Whole sparse backbones: the same model code on spconv."""

from functools import partial
from importlib import import_module
from typing import Any

from benchmarks.agreement import Outputs, match_outputs
from benchmarks.peers.registry import Variants, register_peer
from benchmarks.peers.sparse_conv import create_single_thread_checked_variant, sort_sites, spconv


def _check_by_site(ours: Outputs, theirs: Any) -> None:
    """Sort both sides, since a U-Net returns the order of its input."""
    order = sort_sites(theirs.indices)
    our_order = sort_sites(theirs.indices.new_tensor(ours["indices"]))
    match_outputs("indices", "features")(
        {name: array[our_order] for name, array in ours.items()},
        (theirs.indices[order], theirs.features[order]),
    )


@register_peer("spconv", "backbone")
def _prepare_backbone(**arguments: Any) -> Variants:
    call = partial(import_module("benchmarks.backbones").run_forward, spconv, **arguments)
    yield create_single_thread_checked_variant(call, _check_by_site)
