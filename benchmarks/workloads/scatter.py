"""Scatters and their gradients."""

import numpy as np

from benchmarks.scenes import VOXEL_SIZE, Scene
from benchmarks.workloads.registry import (
    ALL_CHANNELS,
    FASTEST_PEER,
    PLAIN_SERVICE,
    STREET,
    Arguments,
    Target,
    create_http_target,
    create_street_target,
    register_workload,
)
from pointserve import ops


@register_workload
def dynamic_scatter(scene: Scene, reduce_type: str = "max") -> Arguments:
    return dict(
        feats=scene.draw_features(len(scene.xyz)), coors=scene.pillars, reduce_type=reduce_type
    )


@register_workload
def dynamic_scatter_grad(scene: Scene, reduce_type: str = "max") -> Arguments:
    forward = ops.dynamic_scatter(**dynamic_scatter(scene, reduce_type), return_argmax=True)
    return dict(
        grad_voxel_feats=scene.draw_features(len(forward.count)),
        point_to_voxel=forward.point_to_voxel,
        argmax=forward.argmax,
        reduce_type=reduce_type,
    )


@register_workload
def scatter_add(scene: Scene) -> Arguments:
    return dict(
        src=scene.draw_features(len(scene.xyz)),
        index=scene.groups,
        dim_size=int(scene.groups.max()) + 1,
    )


@register_workload
def scatter_mean(scene: Scene) -> Arguments:
    return scatter_add(scene)


@register_workload
def scatter_max(scene: Scene) -> Arguments:
    return scatter_add(scene)


@register_workload
def scatter_mean_grad(scene: Scene, flat: bool = False) -> Arguments:
    count = np.bincount(scene.groups).astype(np.float32)
    grad = scene.draw_values(len(count)) if flat else scene.draw_features(len(count))
    return dict(grad_out=grad, index=scene.groups, count=count)


@register_workload
def scatter_max_grad(scene: Scene) -> Arguments:
    argmax = ops.scatter_max(**scatter_max(scene)).argmax
    return dict(grad_out=scene.draw_values(*argmax.shape), argmax=argmax, size=len(scene.xyz))


@register_workload
def scatter_min(scene: Scene) -> Arguments:
    return scatter_add(scene)


@register_workload
def scatter_add_grad(scene: Scene) -> Arguments:
    return dict(grad_out=scene.draw_features(int(scene.groups.max()) + 1), index=scene.groups)


@register_workload
def scatter_out_grad(scene: Scene) -> Arguments:
    argmax = ops.scatter_max(**scatter_max(scene), out=scatter_add_grad(scene)["grad_out"]).argmax
    return dict(grad_out=scene.draw_values(*argmax.shape), argmax=argmax)


@register_workload
def scatter_softmax(scene: Scene) -> Arguments:
    """Attention logits as in QCNet: edges in the order of their target nodes."""
    edge_count = scene.scale_count(50_000)
    index = scene.create_rng().integers(scene.scale_count(2_500), size=edge_count)
    return dict(src=scene.draw_features(edge_count), index=np.sort(index).astype(np.int32))


@register_workload
def scatter_softmax_grad(scene: Scene) -> Arguments:
    arguments = scatter_softmax(scene)
    out = ops.scatter_softmax(**arguments).out
    return dict(grad_out=arguments["src"][::-1].copy(), out=out, index=arguments["index"])


@register_workload
def segment_csr(scene: Scene, reduce: str = "max") -> Arguments:
    """Grid pooling as in PTv3: about four sorted rows per segment."""
    row_count = scene.scale_count(100_000)
    cuts = scene.create_rng().choice(np.arange(1, row_count), row_count // 4, replace=False)
    ptr = np.sort([0, *cuts, row_count]).astype(np.int32)
    return dict(src=scene.draw_features(row_count), ptr=ptr, reduce=reduce)


@register_workload
def segment_csr_grad(scene: Scene) -> Arguments:
    arguments = segment_csr(scene, "mean")
    return dict(arguments, grad_out=scene.draw_features(len(arguments["ptr"]) - 1))


@register_workload
def unique_voxel(scene: Scene) -> Arguments:
    return dict(coors=scene.compute_cells(VOXEL_SIZE))


def _create_body_target(label: str, scene: Scene, goal: float) -> Target:
    target = Target("scatter_mean", f"C={scene.channels}", scene, variant=label)
    return create_http_target(target, {PLAIN_SERVICE: goal})


SMALL_CALL_TARGET = Target(
    "scatter_mean",
    "C=4",
    Scene("street", 4, scale=200 / STREET.scan_size),
    {"torch_scatter": 1},
    shapes=None,
    variant="200 rows",
)
_SEGMENT_SCENE = Scene(channels=64)
TARGETS = [
    *(
        create_street_target("dynamic_scatter", c, {FASTEST_PEER: 3}, reduce_type="max")
        for c in (5, 4, 48, 64)
    ),
    create_street_target("dynamic_scatter", 64, reduce_type="mean"),
    *(
        create_street_target("dynamic_scatter_grad", 64, reduce_type=name)
        for name in ("max", "mean")
    ),
    *(create_street_target("scatter_mean", c) for c in (5, 11, 48)),
    *(
        create_street_target("scatter_mean", c, {FASTEST_PEER: 2, "torch_scatter": 3}, None)
        for c in (4, 64)
    ),
    SMALL_CALL_TARGET,
    *(create_street_target("scatter_mean_grad", c) for c in (5, 11, 48, 64)),
    Target("scatter_mean_grad", "no channels", STREET, options={"flat": True}, shapes=None),
    *(
        create_street_target(name, 64)
        for name in (
            "scatter_add",
            "scatter_add_grad",
            "scatter_max",
            "scatter_max_grad",
            "scatter_out_grad",
        )
    ),
    create_street_target("scatter_min", 3),
    *(
        Target(name, "50,000 x 8", Scene(channels=8), shapes=ALL_CHANNELS)
        for name in ("scatter_softmax", "scatter_softmax_grad")
    ),
    *(
        Target(
            "segment_csr",
            f"{name}, 100,000 x 64",
            _SEGMENT_SCENE,
            None,
            {"reduce": name},
            ALL_CHANNELS,
        )
        for name in ("max", "mean")
    ),
    Target("segment_csr_grad", "mean, 100,000 x 64", _SEGMENT_SCENE, shapes=ALL_CHANNELS),
    Target("unique_voxel", "", STREET),
    _create_body_target("17 MB", Scene("street", 20), 4),
    _create_body_target("40 MB", Scene("street", 49), 8),
    _create_body_target("52 MB", Scene("street", 64), 8),
    _create_body_target("1 kB", Scene(channels=4, scale=1 / 700), 1 / 1.5),
]
