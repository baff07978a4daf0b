"""The programs in `examples`, put together from the fastest peer for each step."""

from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.agreement import Array, Outputs, match_outputs
from benchmarks.peers.neighbors import Search, fpsample, search_pykdtree, search_scipy
from benchmarks.peers.registry import Variant, Variants, mmcv, register_peer, to_tensors, torch
from benchmarks.peers.scatter import REDUCERS, reduce_max
from benchmarks.peers.sparse_conv import (
    create_layer,
    create_single_thread_checked_variant,
    sort_sites,
    spconv,
)
from examples import part_a2, pillar_encoder, set_abstraction
from pointserve import ops

_MEANS = REDUCERS["torch"]["mean"]


def _group_voxels(coors: Any) -> tuple[Any, Any, Any]:
    """Which rows are in range, the voxel of each of those, and one row of each voxel."""
    kept = torch.nonzero(coors[:, -1] >= 0)[:, 0]
    keys = torch.zeros_like(kept)
    for column in coors[kept].T:
        keys.mul_(2048).add_(column)
    voxels, index = torch.unique(keys, return_inverse=True)
    return kept, index, torch.empty_like(voxels).scatter_(0, index, kept)


@register_peer("mmcv + torch", "pillar_encoder")
def _prepare_pillar_encoder(points: Array, weights: tuple[Array, Array]) -> Variants:
    cloud, weight, bias = to_tensors(points, *weights)

    def run_peer(mean: Any) -> tuple[Any, Any]:
        coors = mmcv.voxelization(cloud, pillar_encoder.PILLAR_SIZE, pillar_encoder.EXTENT, -1, -1)
        kept, index, members = _group_voxels(coors)
        inside = cloud.index_select(0, kept)
        xyz = inside[:, :3].contiguous()
        offsets = xyz - mean(xyz, index, len(members)).index_select(0, index)
        encoded = torch.addmm(bias, torch.cat([inside, offsets], 1), weight)
        return reduce_max(encoded, index, len(members)).relu_(), coors[members]

    for mean in _MEANS:
        yield Variant(partial(run_peer, mean), match_outputs("features", "coors"))


@register_peer("fpsample + KD-tree + torch", "set_abstraction")
def _prepare_set_abstraction(points: Array, weights: list[tuple[Array, Array]]) -> Variants:
    count, r, k = (
        set_abstraction.CENTER_COUNT,
        set_abstraction.RADIUS,
        set_abstraction.NEIGHBOR_COUNT,
    )
    [cloud], layers = to_tensors(points), [to_tensors(*pair) for pair in weights]

    def encode(centres: Array, groups: Array) -> Any:
        x = cloud.index_select(0, to_tensors(groups.reshape(-1))[0]).view(count, k, -1)
        x[..., :3] -= torch.from_numpy(centres)[:, None]
        x = x.view(count * k, -1)
        for weight, bias in layers:
            x = torch.addmm(bias, x, weight).relu_()
        return x.view(count, k, -1).amax(1)

    def run_peer(height: int, search: Search) -> Any:
        xyz = np.ascontiguousarray(points[:, :3])
        centres = xyz[fpsample.bucket_fps_kdline_sampling(xyz, count, height, start_idx=0)]
        found = search(xyz, centres, k, r)[1].astype(np.int64)
        return encode(centres, np.where(found < len(xyz), found, found[:, :1]))

    def check_outputs(ours: Outputs, _: object) -> None:
        """The first two pick other points than ours, and are checked in rows of their own."""
        groups = ops.ball_query(points[:, :3], ours["centres"], r=r, k=k).indices
        match_outputs("features")(ours, encode(ours["centres"], groups))

    # pykdtree is the faster tree, but its OpenMP threads and torch's contend for cores.
    for height, search in product((5, 7), (search_pykdtree, search_scipy)):
        yield Variant(partial(run_peer, height, search), check_outputs)


class _Spconv:
    """The calls that the example's U-Net makes, on spconv. Its sites are sparse tensors.

    Layers are kept from run to run. Within a run, those on the same sites share a rulebook.
    """

    def __init__(self, weights: dict[str, tuple[Array, Array]]) -> None:
        self._weights = weights
        self._layers: dict[int, tuple[Any, Any]] = {}

    def unet(self, features: Any, voxels: Any) -> tuple[Any, Any, Any]:
        self._rulebooks: dict[str, Any] = {}
        sites = spconv.SparseConvTensor(features, voxels, part_a2.SHAPE, 2)
        return part_a2.apply_sparse_unet(self, features, sites, self._weights)

    def relu(self, x: Any) -> Any:
        return SimpleNamespace(out=x.relu_())

    def concat(self, *parts: Any, axis: int) -> Any:
        return SimpleNamespace(out=torch.cat(parts, axis))

    def subm_conv3d(self, x: Any, sites: Any, *parameters: Array) -> Any:
        return self._apply("SubMConv3d", f"on {sites.spatial_shape}", x, sites, *parameters)

    def sparse_conv3d(
        self, x: Any, sites: Any, *parameters: Array, spatial_shape: Any, **geometry: Any
    ) -> Any:
        key = f"from {sites.spatial_shape}"
        return self._apply("SparseConv3d", key, x, sites, *parameters, **geometry)

    def sparse_inverse_conv3d(
        self, x: Any, sites: Any, fine: Any, *parameters: Array, **_: Any
    ) -> Any:
        key = f"from {fine.spatial_shape}"
        return self._apply("SparseInverseConv3d", key, x, sites, *parameters)

    def _apply(
        self, kind: str, key: str, x: Any, sites: Any, *parameters: Array, **options: Any
    ) -> Any:
        weight, bias = parameters
        if id(weight) not in self._layers:
            self._layers[id(weight)] = (
                create_layer(kind, weight, indice_key=key, **options),
                *to_tensors(bias),
            )
        convolve, offset = self._layers[id(weight)]
        arguments = sites.replace_feature(x)
        arguments.indice_dict = self._rulebooks
        out = convolve(arguments)
        self._rulebooks = out.indice_dict
        return SimpleNamespace(features=out.features.add_(offset), indices=out)


def _check_unet(ours: Outputs, theirs: tuple[Any, Any, Any]) -> None:
    features, bev, sites = theirs
    order = sort_sites(sites.indices)
    check_outputs = match_outputs("voxel_features", "bev_features", "bev_sites")
    check_outputs(ours, (features, bev[order], sites.indices[order]))


@register_peer("spconv", "part_a2_unet")
def _prepare_unet(features: Array, voxels: Array, weights: Any) -> Variants:
    run_peer = partial(_Spconv(weights).unet, torch.from_numpy(features), torch.from_numpy(voxels))
    yield create_single_thread_checked_variant(run_peer, _check_unet)


@register_peer("mmcv + spconv", "part_a2")
def _prepare_part_a2(scans: list[Array], rois: Array, weights: Any) -> Variants:
    """It omits the RoI pooling, which no peer implements on a CPU."""
    network, clouds = _Spconv(weights), to_tensors(*scans)

    def run_peer() -> tuple[Any, Any, Any]:
        cells = [mmcv.voxelization(c, part_a2.VOXEL_SIZE, part_a2.EXTENT, -1, -1) for c in clouds]
        coors = torch.cat(
            [torch.nn.functional.pad(c, (1, 0), value=n) for n, c in enumerate(cells)]
        )
        kept, index, members = _group_voxels(coors)
        return network.unet(_MEANS[0](torch.cat(clouds)[kept], index, len(members)), coors[members])

    yield create_single_thread_checked_variant(run_peer, _check_unet)
