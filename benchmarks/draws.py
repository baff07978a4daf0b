"""The inputs of each row: its fixed shapes, a tiny one, and those that a seed draws."""

import zlib
from dataclasses import replace

import numpy as np

from benchmarks.workloads.registry import Job, ShapeRange, Target

TINY = "tiny"
TINY_POINT_COUNT = 200
# The steps of the R2 low-discrepancy sequence, so that even a few draws cover sizes and channels.
_STEPS = np.array([0.7548776662, 0.5698402910])
_SIZE_SPAN = 20
_DENSITY_RANGE = 1 / 4, 4
_DESCRIBED_ATTRIBUTES = "k", "num_points", "max_num_neighbors", "max_points"


def shrink_target(target: Target, seed: int) -> Target:
    """Return the target on about 200 points, or at its `min_scale`, with drawn channels."""
    target = draw_target([replace(target, shapes=target.shapes or ShapeRange())], seed, 0)
    scale = max(TINY_POINT_COUNT / target.scene.scan_size, target.shapes.min_scale)
    return replace(target, detail=TINY, scene=replace(target.scene, scale=scale))


def draw_target(templates: list[Target], seed: int, draw_index: int) -> Target:
    """Return one of a row's targets on a drawn scene. It does not depend on the other rows."""
    row_key = zlib.crc32(templates[0].row.encode())
    start = np.random.default_rng([seed, row_key]).random(2)
    size_quantile, channel_quantile = (start + draw_index * _STEPS) % 1
    rng = np.random.default_rng([seed, row_key, draw_index + 1])
    target = templates[(seed + draw_index) % len(templates)]
    shapes = target.shapes
    low, high = shapes.channels
    channels = int(_interpolate_geometrically(low, high + 1, channel_quantile))
    max_scale = shapes.max_scale * min(1, shapes.full_size_channels / channels)
    min_scale = max(max_scale / _SIZE_SPAN, shapes.min_scale)
    scene = replace(
        target.scene,
        channels=channels,
        scale=_interpolate_geometrically(min_scale, max_scale, size_quantile),
        density=round(_interpolate_geometrically(*_DENSITY_RANGE, rng.random()), 2),
        is_shuffled=(seed + row_key + draw_index) % 3 == 0,
        seed=int(rng.integers(2**31)),
    )
    return replace(target, detail=f"draw {draw_index}", scene=scene, count_index_bytes=None)


def _interpolate_geometrically(low: float, high: float, quantile: float) -> float:
    return float(low * (high / low) ** quantile)


def describe_input(target: Target, job: Job) -> str:
    """Return a fixed shape's name, or else the tensors' shapes and the drawn parameters."""
    scene = target.scene
    if scene.seed is None:
        return ", ".join(filter(None, [scene.cloud * (scene.cloud != "simulated"), target.detail]))
    parts = [describe_tensors(job) or f"{len(scene.xyz)} points"]
    parts += [f"{k}={job.arguments[k]}" for k in _DESCRIBED_ATTRIBUTES if k in job.arguments]
    if scene.cloud != "simulated":
        parts.append(f"density {scene.density:.2g}" + ", shuffled" * scene.is_shuffled)
    return ", ".join(parts)


def describe_tensors(job: Job) -> str:
    """Return the shapes of the first two tensors, preferring those with several axes."""
    shapes = [array.shape for array in job.tensors.values()]
    shapes = [shape for shape in shapes if len(shape) > 1] or shapes
    return ", ".join("x".join(map(str, shape)) for shape in dict.fromkeys(shapes[:2]))
