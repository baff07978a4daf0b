"""The glue operators, on one row of features per point. They have no targets."""

from collections.abc import Callable
from functools import partial

from benchmarks.agreement import Array
from benchmarks.scenes import Scene
from benchmarks.workloads.registry import (
    WORKLOADS,
    Arguments,
    Workload,
)

GLUE: dict[str, Callable[[Scene, Array], Arguments]] = {
    "gather": lambda scene, a: dict(a=a, indices=scene.groups),
    "concat": lambda scene, a: dict(x1=a, x2=scene.xyz, axis=1),
    "slice": lambda scene, a: dict(a=a, stop=3, axis=1),
    "reshape": lambda scene, a: dict(a=a, shape=[a.size]),
    "cast": lambda scene, a: dict(a=a, dtype="float16"),
    "add": lambda scene, a: dict(x1=a, x2=a + 1),
    "subtract": lambda scene, a: dict(x1=a, x2=a + 1),
    "multiply": lambda scene, a: dict(x1=a, x2=a[0]),
    "divide": lambda scene, a: dict(x1=a, x2=a[0] + 1),
    "linear": lambda scene, a: dict(
        x=a, weight=scene.draw_values(scene.channels, 64), bias=scene.draw_values(64)
    ),
    "relu": lambda scene, a: dict(x=a),
    "reduce": lambda scene, a: dict(
        a=a[: len(a) // 32 * 32].reshape(-1, 32, scene.channels), axis=1
    ),
}


def _create_arguments(name: str, scene: Scene) -> Arguments:
    return GLUE[name](scene, scene.draw_features(len(scene.xyz)))


WORKLOADS.update({name: Workload(name, partial(_create_arguments, name)) for name in GLUE})
