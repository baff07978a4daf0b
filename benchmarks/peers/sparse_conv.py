"""Sparse convolution: spconv."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.agreement import Array, Check, Outputs, check_close, compute_row_keys, match_outputs
from benchmarks.peers.registry import LazyModule, Variant, Variants, register_peer, torch
from benchmarks.timing import THREAD_COUNT

spconv, spconv_ops = LazyModule("spconv.pytorch"), LazyModule("spconv.pytorch.ops")


def create_single_thread_checked_variant(call: Callable[[], Any], check: Check) -> Variant:
    """Time `call` on all threads but check it on one, since spconv has a data race on a CPU."""

    def check_on_one_thread(ours: Outputs, _: object) -> None:
        torch.set_num_threads(1)
        try:
            check(ours, call())
        finally:
            torch.set_num_threads(THREAD_COUNT)

    return Variant(call, check_on_one_thread)


def create_layer(kind: str, weight: Array, **options: Any) -> Any:
    """Return an inference layer with `weight`. It has no bias, which spconv rejects on a CPU."""
    *kernel, c_in, c_out = weight.shape
    module = getattr(spconv, kind)(c_in, c_out, kernel, bias=False, **options)
    module.weight.data = torch.from_numpy(np.moveaxis(weight, -1, 0).copy())
    return module.requires_grad_(False).eval()


def create_tensor_factory(features: Array, indices: Array, shape: list[int]) -> Callable[[], Any]:
    """Return a factory of new tensors, so that no call reuses the previous call's rulebook."""
    arguments = (
        torch.from_numpy(features),
        torch.from_numpy(indices),
        shape,
        _count_samples(indices),
    )
    return lambda: spconv.SparseConvTensor(*arguments)


def _count_samples(indices: Array) -> int:
    return int(indices[:, 0].max()) + 1


def _compute_spatial_shape(indices: Array) -> list[int]:
    return (indices[:, 1:].max(axis=0) + 1).tolist()


def sort_sites(indices: Any) -> Array:
    return np.lexsort(indices.numpy().T[::-1])


def _create_pair_finder(
    indices: Array,
    shape: list[int],
    size: int,
    stride: int,
    padding: int = 0,
    transpose: bool = False,
) -> Any:
    geometry = [[value] * 3 for value in (size, stride, padding, 1, 0)]
    arguments = (
        torch.from_numpy(indices),
        _count_samples(indices),
        shape,
        spconv.ConvAlgo.Native,
        *geometry,
    )
    return lambda: spconv_ops.get_indice_pairs(*arguments, transpose=transpose)


def _check_by_site(ours: Outputs, theirs: Any) -> None:
    order = sort_sites(theirs.indices)
    match_outputs("indices", "features")(ours, (theirs.indices[order], theirs.features[order]))


@register_peer("spconv", "subm_conv3d", "subm_conv_2d")
def _prepare_submanifold(features: Array, indices: Array, weight: Array) -> Variants:
    shape = _compute_spatial_shape(indices)
    layer = create_layer(f"SubMConv{len(shape)}d", weight)
    create_tensor = create_tensor_factory(features, indices, shape)
    # Past 2^32 cells in a batch, spconv computes a few rows wrongly; per sample they agree.
    max_mismatch = 1e-3 if _count_samples(indices) * math.prod(shape) > 2**32 else 0
    check = match_outputs("features", max_mismatch=max_mismatch)
    yield create_single_thread_checked_variant(lambda: layer(create_tensor()).features, check)


@register_peer("spconv", "subm_conv_repeated")
def _prepare_repeated_submanifold(
    features: Array, indices: Array, weight: Array, allow_duplicates: bool
) -> Variants:
    """Check only the rows that are not next to a repeated site, where spconv's rule differs."""
    shape = _compute_spatial_shape(indices)
    keys = compute_row_keys(indices)
    _, site_index, row_counts = np.unique(keys, return_inverse=True, return_counts=True)
    offsets = np.argwhere(np.ones((1, 3, 3, 3))) - [0, 1, 1, 1]
    neighbors = (indices[row_counts[site_index] > 1][:, None] + offsets).reshape(-1, 4)
    keys = compute_row_keys(np.vstack([indices, neighbors]) + 1)
    is_checked = ~np.isin(keys[: len(indices)], keys[len(indices) :])

    def check(ours: Outputs, theirs: Any) -> None:
        check_close("features", ours["features"][is_checked], theirs.numpy()[is_checked])

    layer = create_layer("SubMConv3d", weight)
    create_tensor = create_tensor_factory(features, indices, shape)
    yield create_single_thread_checked_variant(lambda: layer(create_tensor()).features, check)


@register_peer("spconv", "sparse_conv3d", "sparse_conv_2d", "sparse_conv_repeated")
def _prepare_strided(
    features: Array,
    indices: Array,
    weight: Array,
    spatial_shape: list[int],
    allow_duplicates: bool = False,
    **geometry: int,
) -> Variants:
    layer = create_layer(f"SparseConv{len(spatial_shape)}d", weight, **geometry)
    create_tensor = create_tensor_factory(features, indices, spatial_shape)
    yield create_single_thread_checked_variant(lambda: layer(create_tensor()), _check_by_site)


@register_peer("spconv", "sparse_conv_transpose3d")
def _prepare_transposed(
    features: Array, indices: Array, weight: Array, spatial_shape: list[int], stride: int
) -> Variants:
    layer = create_layer("SparseConvTranspose3d", weight, stride=stride)
    create_tensor = create_tensor_factory(features, indices, spatial_shape)
    yield create_single_thread_checked_variant(lambda: layer(create_tensor()), _check_by_site)


def _reorder_for_spconv(rows: Array, out_indices: Any) -> Any:
    """Return `rows`, which are in ascending site order, in the order of `out_indices`."""
    return torch.from_numpy(rows[np.argsort(sort_sites(out_indices))])


@register_peer("spconv", "sparse_conv_transpose3d_grad")
def _prepare_transposed_gradient(
    grad_out: Array,
    features: Array,
    indices: Array,
    weight: Array,
    spatial_shape: list[int],
    stride: int,
) -> Variants:
    find_pairs = _create_pair_finder(indices, spatial_shape, len(weight), stride, transpose=True)
    grad = _reorder_for_spconv(grad_out, find_pairs()[0])
    arguments = torch.from_numpy(features), create_layer("SparseConvTranspose3d", weight).weight
    # Its backward pass asks for a CUDA stream on a CPU too.
    import_module("spconv.pytorch.ops").__dict__["get_current_stream"] = lambda: 0

    def call() -> Any:
        grad_features, grad_weight = spconv_ops.indice_conv_backward(
            *arguments, grad, *find_pairs()[1:]
        )
        return grad_features, grad_weight.movedim(0, -1), grad.sum(0)

    check = match_outputs("grad_features", "grad_weight", "grad_bias")
    yield create_single_thread_checked_variant(call, check)


@register_peer("spconv", "sparse_pool3d")
def _prepare_pool(
    features: Array, indices: Array, spatial_shape: list[int], kernel_size: int, stride: int
) -> Variants:
    layer = spconv.SparseMaxPool3d(kernel_size, stride).eval()
    create_tensor = create_tensor_factory(features, indices, spatial_shape)
    yield create_single_thread_checked_variant(lambda: layer(create_tensor()), _check_by_site)


@register_peer("spconv", "sparse_pool3d_grad")
def _prepare_pool_gradient(
    grad_out: Array,
    features: Array,
    indices: Array,
    spatial_shape: list[int],
    kernel_size: int,
    stride: int,
) -> Variants:
    """Time the rulebook and the maxima too, since our call computes them from the inputs."""
    find_pairs = _create_pair_finder(indices, spatial_shape, kernel_size, stride)
    inputs, grad = torch.from_numpy(features), _reorder_for_spconv(grad_out, find_pairs()[0])

    def call() -> Any:
        _, *pairs = find_pairs()
        maxima = spconv_ops.indice_maxpool(inputs, *pairs, len(grad))
        return spconv_ops.indice_maxpool_backward(inputs, maxima, grad, *pairs)

    # spconv sends the gradient to every row of a tie.
    yield create_single_thread_checked_variant(
        call, match_outputs("grad_features", max_mismatch=1e-5)
    )


@register_peer("spconv", "down_and_up", "down_and_up_pipeline")
def _prepare_down_and_up(
    features: Array, indices: Array, weight: Array, spatial_shape: list[int], **geometry: int
) -> Variants:
    down = create_layer("SparseConv3d", weight, indice_key="shared", **geometry)
    up = create_layer("SparseInverseConv3d", weight, indice_key="shared")
    create_tensor = create_tensor_factory(features, indices, spatial_shape)
    yield create_single_thread_checked_variant(
        lambda: up(down(create_tensor())).features, match_outputs("features")
    )


@register_peer("spconv", "sparse_conv3d_rulebook")
def _prepare_rulebook(
    indices: Array, spatial_shape: list[int], kernel_size: int, **geometry: Any
) -> Variants:
    def check(ours: Outputs, theirs: Any) -> None:
        sites, _, pairs_per_tap = theirs
        check_close("out_indices", ours["out_indices"], sites[sort_sites(sites)])
        check_close(
            "the number of pairs", np.ptp(ours["unique_indices_offset"]), pairs_per_tap.sum()
        )

    yield Variant(_create_pair_finder(indices, spatial_shape, kernel_size, **geometry), check)


@register_peer("spconv", "sparse_inverse_conv3d")
def _prepare_inverse(
    features: Array, indices: Array, out_indices: Array, weight: Array, **geometry: Any
) -> Variants:
    """Time the strided layer's rulebook too, since our call builds its kernel map."""
    find_pairs = _create_pair_finder(
        out_indices, _compute_spatial_shape(out_indices), len(weight), **geometry
    )
    rows = _reorder_for_spconv(features, find_pairs()[0])
    filters = create_layer("SparseInverseConv3d", weight, indice_key="unused").weight

    def call() -> Any:
        _, pairs, pairs_per_tap = find_pairs()
        return spconv_ops.indice_conv(rows, filters, pairs, pairs_per_tap, len(out_indices), True)

    yield create_single_thread_checked_variant(call, match_outputs("features"))
