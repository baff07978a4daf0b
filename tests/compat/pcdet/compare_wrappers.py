"""Calls the extension modules through OpenPCDet's own autograd functions, on the KITTI scan.

This checks the argument order against the original callers. Usage: compare_wrappers.py DIRECTORY.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pcdet.ops.bev_pool import bev_pool
from pcdet.ops.ingroup_inds.ingroup_inds_op import ingroup_inds
from pcdet.ops.pointnet2.pointnet2_batch import pointnet2_utils as batch
from pcdet.ops.pointnet2.pointnet2_stack import pointnet2_utils as stack
from pcdet.ops.pointnet2.pointnet2_stack import voxel_query_utils
from pcdet.ops.roiaware_pool3d import roiaware_pool3d_utils as roiaware


def assert_same_results(original, expected_function, *arguments):
    """Compare the outputs, and the gradient of the argument that requires one, if any."""
    actual, expected = original(*arguments), expected_function(*arguments)
    torch.testing.assert_close(actual, expected)
    for argument in arguments:
        if getattr(argument, "requires_grad", False):
            grad_out = torch.randn_like(expected)
            gradients = [torch.autograd.grad(out, argument, grad_out) for out in (actual, expected)]
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def list_batch_cases(points):
    clouds = points[:16000].view(2, 8000, 3)
    queries = clouds[:, ::40].contiguous() + 0.1
    features = torch.randn(2, 5, 8000, requires_grad=True)
    indices, weights = batch.three_nn(queries, clouds)[1], torch.rand(2, 200, 3)
    first_indices = indices[..., 0].contiguous()
    return [
        (batch.FarthestPointSampling.apply, batch.farthest_point_sample, clouds, 50),
        (batch.BallQuery.apply, batch.ball_query, 0.15, 8, clouds, queries),
        (batch.ThreeNN.apply, batch.three_nn, queries, clouds),
        (batch.GatherOperation.apply, batch.gather_operation, features, first_indices),
        (batch.GroupingOperation.apply, batch.grouping_operation, features, indices),
        (batch.ThreeInterpolate.apply, batch.three_interpolate, features, indices, weights),
    ]


def list_stack_cases(points):
    cloud = points[:16000], torch.tensor([6000, 10000], dtype=torch.int32)
    queries = points[:16000:40] + 0.1, cloud[1] // 40
    features = torch.randn(16000, 5, requires_grad=True)
    rows, weights = stack.three_nn(*queries, *cloud)[1], torch.rand(400, 3)
    grouping = features, cloud[1], stack.ball_query(0.15, 8, *cloud, *queries)[0], queries[1]
    row_grid = torch.randperm(240, dtype=torch.int32).view(2, 4, 5, 6)
    query_sites = (row_grid < 100).nonzero().int().contiguous()
    voxel_search = [1, 2, 3], 1.0, 8, points[:240], points[:100], query_sites, row_grid
    return [
        (stack.StackFarthestPointSampling.apply, stack.stack_farthest_point_sample, *cloud, [7, 9]),
        (stack.BallQuery.apply, stack.ball_query, 0.15, 8, *cloud, *queries),
        (stack.ThreeNN.apply, stack.three_nn, *queries, *cloud),
        (stack.GroupingOperation.apply, stack.grouping_operation, *grouping),
        (stack.ThreeInterpolate.apply, stack.three_interpolate, features, rows, weights),
        (voxel_query_utils.VoxelQuery.apply, voxel_query_utils.voxel_query, *voxel_search),
    ]


def pool_with_extension(boxes, points, features, pool_method):
    function = roiaware.RoIAwarePool3dFunction
    return function.apply(boxes, points, features, (4, 3, 2), 16, pool_method)


def pool_with_index_put(coordinates, features):
    h, w, d, b = coordinates.unbind(1)
    pooled = torch.zeros(2, 3, 4, 5, features.shape[1]).index_put((b, d, h, w), features, True)
    return pooled.movedim(4, 1)


def list_pooling_cases(points, boxes):
    features = torch.randn(len(points), 5, requires_grad=True)
    layer = roiaware.RoIAwarePool3d((4, 3, 2), 16)
    coordinates = torch.stack([torch.randint(size, [200]) for size in (4, 5, 3, 2)], dim=1)
    return [
        (pool_with_extension, layer, boxes, points, features, "max"),
        (pool_with_extension, layer, boxes, points, features, "avg"),
        (
            partial(bev_pool, coords=coordinates, B=2, D=3, H=4, W=5),
            partial(pool_with_index_put, coordinates),
            torch.randn(200, 6, requires_grad=True),
        ),
    ]


def main(scan_directory):
    torch.manual_seed(0)
    scan = np.fromfile(scan_directory / "kitti.bin", np.float32).reshape(-1, 4)
    points = torch.tensor(scan[:, :3]).contiguous()
    boxes = torch.tensor(np.load(scan_directory / "kitti_boxes.npy"), dtype=torch.float32)
    boxes[:, 2] += boxes[:, 5] / 2
    box_indices = roiaware.points_in_boxes_gpu(points[None], boxes[None])
    # The point counts of KITTI's labels.
    assert box_indices[box_indices >= 0].bincount().tolist() == [1325, 1900, 881, 659, 55, 162]
    assert ingroup_inds(torch.tensor([4, 2, 4])).tolist() == [0, 0, 1]
    cases = list_batch_cases(points) + list_stack_cases(points) + list_pooling_cases(points, boxes)
    for case in cases:
        assert_same_results(*case)
    print(f"compared {len(cases)} functions")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
