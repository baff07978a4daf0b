"""`pointserve demo`: one scan through five operators, over HTTP."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

from pointserve.cli.scans import read_scan
from pointserve.cli.summary import print_run
from pointserve.cli.terminal import print_note, show_progress
from pointserve.core.arrays import Array
from pointserve.core.errors import InputError, PointserveError
from pointserve.core.results import Result
from pointserve.core.thread_count import set_num_threads
from pointserve.simulation import simulate_scan

# An operator's name, a summary of its result, and the result.
type _Reports = Iterator[tuple[str, str, Result]]

_VOXEL_SIZE = 0.2
# In meters. Some drivers write a huge value for a ray with no return, which overflows any grid.
_MAX_DISTANCE = 10_000
_WARM_UP_TIMEOUT_SECONDS = 600


def run_command(
    scan: Annotated[
        str | None,
        typer.Argument(
            help="A scan file, such as a KITTI .bin, a nuScenes .pcd.bin, a .pcd or a .las. "
            "Default: a simulated scan."
        ),
    ] = None,
) -> None:
    from pointserve.cli.serve import read_settings

    settings = read_settings({"host": "127.0.0.1"})  # Reports an invalid POINTSERVE_* variable.
    if scan is None:
        points, boxes = simulate_scan()
    else:
        points = _read_valid_points(scan)
        boxes = _place_boxes(points)
    print(f"{scan or 'simulated scan'}: {len(points):,} points", flush=True)
    with show_progress("Loading the kernels (the first time, this compiles them)"):
        _compile_kernels(points, boxes, settings.threads)

    from pointserve.client import Client
    from pointserve.server.launch import run_private_service

    with run_private_service() as url, Client(url) as client:
        with show_progress("Starting the service"):
            _wait_until_ready(url)
        for step in _STEPS:
            for name, summary, result in step(client, points, boxes):
                print(f"\n{name}: {summary}")
                print_run(result)


def _read_valid_points(scan: str) -> Array:
    points = read_scan(scan, xyz_only=True)
    points = points[np.isfinite(points[:, :3]).all(axis=1)]
    if not len(points):
        raise InputError(f"{scan} has no finite point")
    xyz = points[:, :3].astype(np.float64)
    with np.errstate(over="ignore"):
        central_point = xyz[np.abs(xyz - np.median(xyz, axis=0)).max(axis=1).argmin()]
        near = (np.abs(xyz - central_point) < _MAX_DISTANCE).all(axis=1)
    if outlier_count := np.count_nonzero(~near):
        print_note(
            f"removed {outlier_count:,} points that are over {_MAX_DISTANCE:,} m from the rest"
        )
    return points[near]


def _wait_until_ready(url: str) -> None:
    import httpx

    deadline = time.monotonic() + _WARM_UP_TIMEOUT_SECONDS
    with httpx.Client(timeout=_WARM_UP_TIMEOUT_SECONDS, trust_env=False) as http:
        while not http.get(f"{url}/readyz").is_success:
            if time.monotonic() > deadline:
                raise PointserveError("the private service did not become ready")
            time.sleep(0.02)


def _compile_kernels(points: Array, boxes: Array, worker_count: int) -> None:
    """Run the steps in this process first, so that their kernels compile concurrently."""
    from pointserve import ops
    from pointserve.backends.warm_up.compiler_pool import compile_calls

    set_num_threads(1)  # The compiler pool serves only its own threads.
    generators = [step(ops, points, boxes) for step in reversed(_STEPS)]
    compile_calls([partial(list[object], reports) for reports in generators], worker_count)


def _place_boxes(points: Array) -> Array:
    """Return car-sized boxes around some points, for a scan that has no labels."""
    centers = points[:: len(points) // 16 + 1, :3] - [0, 0, 0.8]
    return np.hstack([centers, np.tile([4.2, 1.9, 1.6, 0], (len(centers), 1))])


def _compute_cells(points: Array) -> Array:
    """Return each point's (batch, z, y, x)."""
    xyz = points[:, :3]
    cells = ((xyz - xyz.min(axis=0)) / _VOXEL_SIZE).astype(np.int64)
    return np.insert(cells[:, ::-1], 0, 0, axis=1)


def _search_neighbors(operators: Any, points: Array, _: Array) -> _Reports:
    xyz, queries = points[:, :3], points[::8, :3]
    near = operators.radius(xyz, queries, r=0.8, max_num_neighbors=32)
    yield "radius", f"{near.edges.shape[1]:,} edges for {len(queries):,} queries within 0.8 m", near


def _average_voxels(operators: Any, points: Array, _: Array) -> _Reports:
    voxels = operators.dynamic_scatter(points, _compute_cells(points), reduce_type="mean")
    yield "dynamic_scatter", f"the means of {len(voxels.count):,} voxels of {_VOXEL_SIZE} m", voxels
    grad = operators.scatter_mean_grad(
        np.ones_like(voxels.voxel_feats), voxels.point_to_voxel, voxels.count
    )
    yield "scatter_mean_grad", f"a gradient of shape {list(grad.grad_in.shape)}", grad


def _pool_boxes(operators: Any, points: Array, boxes: Array) -> _Reports:
    pool = operators.roiaware_pool3d(boxes, points[:, :3], points, out_size=14)
    grad = operators.roiaware_maxpool3d_grad(
        pool.argmax, np.ones_like(pool.pooled), npoints=len(points)
    )
    pooled_count = np.count_nonzero(grad.grad_in.any(axis=1))
    summary = f"{len(boxes)} boxes of 14^3 cells pool {pooled_count:,} points"
    yield "roiaware_maxpool3d_grad", summary, grad


def _upsample_sites(operators: Any, points: Array, _: Array) -> _Reports:
    fine = np.unique(_compute_cells(points), axis=0)
    shape = tuple((fine[:, 1:].max(axis=0) + 1).tolist())
    coarse = operators.sparse_conv3d_rulebook(
        fine, spatial_shape=shape, kernel_size=3, stride=2, padding=1
    ).out_indices
    rng = np.random.default_rng(0)
    features = rng.standard_normal((len(coarse), 16), np.float32)
    weight = rng.standard_normal((3, 3, 3, 16, 16), np.float32)
    restored = operators.sparse_inverse_conv3d(features, coarse, fine, weight, stride=2, padding=1)
    summary = f"{len(coarse):,} coarse sites back to {len(fine):,}, 16 channels"
    yield "sparse_inverse_conv3d", summary, restored


# Each takes `pointserve.ops` or a client, and is independent of the others.
_STEPS = (_search_neighbors, _average_voxels, _pool_boxes, _upsample_sites)
