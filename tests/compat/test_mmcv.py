"""`mmcv.ops` from mmcv-lite, on the drop-in modules."""

import math
from importlib.util import find_spec

import pytest

from tests.compat.mmcv_worker import run_in_worker, stop_worker
from tests.compat.scripts import run_script

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not find_spec("mmcv"), reason="requires mmcv-lite")
teardown_module = stop_worker


def create_points(*samples):
    """Return [B,N,3], with the x coordinates `samples`."""
    return torch.nn.functional.pad(torch.tensor(samples).float()[..., None], (0, 2))


def create_counts(*counts):
    return torch.tensor(counts, dtype=torch.int32)


def assert_values(actual, expected, dtype=torch.float32):
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=dtype))


@run_in_worker
def test_ball_query_is_local_and_an_empty_ball_is_zeros():
    from mmcv import ops

    points, queries = create_points([9, 0, 1, 2], [5, 7, 6, 4]), create_points([0, 20], [4, 7])
    expected = [[[1, 2, 1], [0, 0, 0]], [[0, 3, 0], [1, 2, 1]]]
    assert_values(ops.ball_query(0, 1.5, 3, points, queries), expected, torch.int32)
    # A point at distance 0 is a hit whatever `min_radius` is.
    assert ops.ball_query(1.5, 2.5, 3, points, queries)[0, 0].tolist() == [1, 3, 1]


@run_in_worker
def test_stacked_ball_query_marks_an_empty_ball():
    from mmcv import ops

    points, queries = create_points([0, 9, 5, 0, 1])[0], create_points([9, 5, 0, 20])[0]
    indices = ops.ball_query(0, 1.5, 3, points, queries, create_counts(2, 3), create_counts(2, 2))
    assert_values(indices, [[1, 1, 1], [-1, 0, 0], [1, 2, 1], [-1, 0, 0]], torch.int32)


@run_in_worker
def test_furthest_point_sample_repeats_row_zero():
    from mmcv import ops

    points = create_points([0, 1, 3], [0, 5, 1])
    expected = [[0, 2, 1, 0, 0], [0, 1, 2, 0, 0]]
    assert_values(ops.furthest_point_sample(points, 5), expected, torch.int32)
    distances = torch.cdist(points, points) ** 2
    assert_values(ops.furthest_point_sample_with_dist(distances, 5), expected, torch.int32)
    features = torch.tensor([[[0.0, 9, 0]], [[0, 0, 9]]], requires_grad=True)
    assert ops.PointsSampler([2], ["FS"])(points, features).tolist() == [[0, 1, 0, 2], [0, 2, 0, 1]]


@run_in_worker
def test_nearest_neighbors_are_padded():
    from mmcv import ops

    points, queries = create_points([4, 1], [0, 7]), create_points([0], [5])
    expected = [[[1], [0], [0]], [[1], [0], [0]]]
    assert_values(ops.knn(3, points, queries), expected, torch.int32)
    assert_values(ops.knn(3, points.mT, queries.mT, True), expected, torch.int32)
    assert ops.knn(1, points).tolist() == [[[0, 1]], [[0, 1]]]
    distances, indices = ops.three_nn(queries, points)
    assert_values(distances, [[[1, 4, math.inf]], [[2, 5, math.inf]]])
    assert_values(indices, [[[1, 0, 0]], [[1, 0, 0]]], torch.int32)


@run_in_worker
def test_grouping_and_interpolation_match_indexing():
    from mmcv import ops

    features = torch.randn(2, 4, 6, dtype=torch.float64, requires_grad=True)
    indices = torch.randint(6, (2, 5, 3), dtype=torch.int32)
    weights = torch.rand(2, 5, 3, dtype=torch.float64)
    grouped = torch.stack([sample[:, rows] for sample, rows in zip(features, indices, strict=True)])
    for function, expected in [
        (lambda x: ops.grouping_operation(x, indices), grouped),
        (lambda x: ops.gather_points(x, indices.flatten(1)), grouped.flatten(2)),
        (lambda x: ops.three_interpolate(x, indices, weights), (grouped * weights[:, None]).sum(3)),
    ]:
        torch.testing.assert_close(function(features), expected)
        assert torch.autograd.gradcheck(function, features, fast_mode=True)
    with pytest.raises(IndexError, match="indices has 6; expected 0 to 5"):
        ops.three_interpolate(features, torch.full_like(indices, 6), weights)


@run_in_worker
def test_stacked_grouping_gives_zeros_outside_a_sample():
    from mmcv import ops

    features = torch.tensor([[1.0], [2], [3], [4], [5]], requires_grad=True)
    indices = torch.tensor([[1, 2], [2, 2], [-1, 0]], dtype=torch.int32)
    grouped = ops.grouping_operation(features, indices, create_counts(2, 3), create_counts(1, 2))
    assert_values(grouped, [[[2, 0]], [[5, 5]], [[0, 3]]])
    grouped.sum().backward()
    assert_values(features.grad, [[0], [1], [1], [0], [2]])


@run_in_worker
def test_assign_score_withk_weights_differences_from_the_center():
    from mmcv import ops

    scores, points, centers = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(2, 3, 4, 5), (2, 6, 5, 7), (2, 6, 5, 7)]
    )
    indices, samples = torch.randint(6, (2, 3, 4)), torch.arange(2)[:, None, None]
    differences = points[samples, indices] - centers[samples, indices[..., :1]]
    expected = torch.einsum("bnkm,bnkmo->bonk", scores, differences)
    indices[0, 1, 2], expected[0, :, 1, 2] = 6, 0
    operands = scores, points, centers, indices
    torch.testing.assert_close(ops.assign_score_withk(*operands), expected)
    assert torch.autograd.gradcheck(ops.assign_score_withk, operands, fast_mode=True)


@run_in_worker
def test_chamfer_distance_matches_the_distance_matrix():
    from mmcv import ops

    clouds = [torch.randn(2, count, 2, dtype=torch.float64, requires_grad=True) for count in (5, 7)]
    matrix = torch.cdist(*clouds) ** 2
    expected = matrix.amin(2), matrix.amin(1), matrix.argmin(2), matrix.argmin(1)
    # mmcv-lite 2.1 allocates float32 outputs.
    actual = ops.chamfer_distance(*clouds)
    torch.testing.assert_close(actual, expected, check_dtype=False, atol=1e-5, rtol=0)
    gradients = [
        torch.autograd.grad(x[0].sum() + 2 * x[1].sum(), clouds) for x in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


@run_in_worker
def test_points_in_boxes_takes_z_as_the_bottom():
    from mmcv import ops

    points = torch.tensor([[1, 0, 1.5], [-1, 0, 1.5], [0, 0, -0.5]]).expand(2, 3, 3)
    small, large, negative = [1.0, 0, 0, 2, 2, 2, 0], [0, 0, 0, 4, 2, 2, 0], [1, 0, 0, -2, 2, 2, 0]
    boxes = torch.tensor([[small, large], [negative, small]])
    assert_values(ops.points_in_boxes_part(points, boxes), [[0, 1, -1], [1, -1, -1]], torch.int32)
    mask = [[[1, 1], [0, 1], [0, 0]], [[0, 1], [0, 0], [0, 0]]]
    assert_values(ops.points_in_boxes_all(points, boxes), mask, torch.int32)
    assert_values(ops.points_in_boxes_cpu(points, boxes), mask, torch.int32)
    assert ops.points_in_boxes_part(points, boxes[:, :0]).unique().tolist() == [-1]
    assert ops.points_in_boxes_all(points[:, :0], boxes).shape == (2, 0, 2)
    with pytest.raises(ValueError, match=r"shapes \[2, 3, 3\] and \[1, 2, 7\]"):
        ops.points_in_boxes_all(points, boxes[:1])


@run_in_worker
def test_roipoint_pool_repeats_points_and_flags_empty_boxes():
    from mmcv import ops

    points, features = create_points([0, 9, 1], [9, 9, 0]), torch.arange(6.0).view(2, 3, 1)
    boxes = torch.tensor([[0.0, 0, -1, 4, 2, 2, 0], [0, 0, 0.5, 4, 2, 2, 0]]).repeat(2, 1, 1)
    pooled, is_empty = ops.RoIPointPool3d(3)(points, features, boxes)
    assert_values(pooled[0, 0], [[0, 0, 0, 0], [1, 0, 0, 2], [0, 0, 0, 0]])
    assert_values(pooled[1], [[[0, 0, 0, 5]] * 3, [[0, 0, 0, 0]] * 3])
    assert_values(is_empty, [[0, 1], [0, 1]], torch.int32)


@pytest.mark.parametrize(
    ("mode", "expected", "gradient"), [("max", 4, [0, 1, 0, 1]), ("avg", 3, [0.5, 0.5, 0, 1])]
)
@run_in_worker
def test_roiaware_pool_keeps_one_point_fewer_than_its_limit(mode, expected, gradient):
    from mmcv import ops

    rois = torch.tensor([[0.0, 0, -1, 4, 2, 1.5, 0]], requires_grad=True)
    features = torch.tensor([[2.0], [4], [9], [7]], requires_grad=True)
    pool = ops.RoIAwarePool3d((2, 1, 1), max_pts_per_voxel=3, mode=mode)
    pooled = pool(rois, create_points([-1, -1, -1, 1])[0], features)
    assert_values(pooled, [[[[[expected]]], [[[7]]]]])
    pooled.sum().backward()
    assert_values(features.grad[:, 0], gradient)


@run_in_worker
def test_iou_takes_z_as_the_center():
    from mmcv import ops

    a = torch.tensor([[0, 0, 0, 2, 2, 2, 0.0]])
    b = torch.tensor([[1, 1, 2, 2, 2, 4, 0.0]])
    assert_values(ops.boxes_overlap_bev(a, b), [[1]])
    assert_values(ops.boxes_iou3d(a, b), [[1 / 23]])
    assert_values(ops.diff_iou_rotated_3d(a[None], b[None]), [[1 / 23]])


@run_in_worker
def test_rotated_iou_follows_mode_and_direction():
    from mmcv import ops

    a, b = torch.tensor([[1, 1, 0.2, 0.2, 0]]), torch.tensor([[0, 0, 4, 1, math.pi / 4]])
    assert_values(ops.box_iou_rotated(a, b), [[0.01]])
    assert_values(ops.box_iou_rotated(a, b, mode="iof", aligned=True), [1])
    assert_values(ops.box_iou_rotated(a, b, clockwise=False), [[0]])


@run_in_worker
def test_differentiable_iou_matches_the_polygon_of_mmcv():
    from mmcv.ops.diff_iou_rotated import (
        box2corners,
        diff_iou_rotated_2d,
        oriented_box_intersection_2d,
    )

    a, b = (torch.rand(2, 2, 100, 5, dtype=torch.float64) * 3 + 0.1).requires_grad_()
    areas, vertices = oriented_box_intersection_2d(box2corners(a), box2corners(b))
    assert vertices.shape == (2, 100, 9, 2)
    expected = areas / (a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - areas)
    actual = diff_iou_rotated_2d(a, b)
    assert 0 < actual.count_nonzero() < actual.numel()
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(iou.sum(), (a, b)) for iou in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
    own_areas, _ = oriented_box_intersection_2d(box2corners(a), box2corners(a))
    torch.testing.assert_close(own_areas, a[..., 2] * a[..., 3])


@run_in_worker
def test_nms_returns_int64_rows_by_descending_score():
    from mmcv import ops

    # The first two boxes cross at a right angle, and coincide if the angles are ignored.
    rotated = torch.tensor([[0, 0, 4, 1, 0], [0, 0, 4, 1, math.pi / 2], [0.1, 0, 4, 1, 0]])
    scores = torch.tensor([0.5, 0.9, 0.7])
    detections, rows = ops.nms_rotated(rotated, scores, 0.5)
    assert_values(rows, [1, 2], torch.int64)
    assert_values(detections[:, 5], [0.9, 0.7])
    boxes = torch.ones(3, 7)
    boxes[:, [0, 1, 3, 4, 6]] = rotated
    assert_values(ops.nms3d(boxes, scores, 0.5), [1, 2], torch.int64)
    assert_values(ops.nms3d_normal(boxes, scores, 0.5), [1], torch.int64)
    assert_values(ops.nms3d(boxes[:0], scores[:0], 0.5), [], torch.int64)
    # The IoU of the first two is 1/3, or 1/2 with an offset of 1.
    corners = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 10, 10]])
    assert_values(ops.nms(corners, scores, 0.4)[1], [1, 2, 0], torch.int64)
    assert_values(ops.nms(corners, scores, 0.4, offset=1)[1], [1, 2], torch.int64)


@run_in_worker
def test_voxelization_returns_zyx_coordinates():
    from mmcv import ops

    points, grid = create_points([2.5, 0.5, 9, 2.25, 2.75])[0], ([1, 1, 1], [0, -1, 0, 4, 1, 1])
    voxels, coordinates, counts = ops.Voxelization(*grid, max_num_points=2)(points)
    assert_values(voxels[..., 0], [[2.5, 2.25], [0.5, 0]])
    assert_values(coordinates, [[0, 1, 2], [0, 1, 0]], torch.int32)
    assert_values(counts, [2, 1], torch.int32)
    coordinates = ops.Voxelization(*grid, max_num_points=-1)(points[:3])
    assert_values(coordinates, [[0, 1, 2], [0, 1, 0], [-1, -1, -1]], torch.int32)


@pytest.mark.parametrize(
    ("is_mean", "expected", "gradient"),
    [(False, 3, [0, 0, 1, 0, 1]), (True, 7 / 3, [1 / 3, 0, 1 / 3, 1 / 3, 1])],
)
@run_in_worker
def test_dynamic_scatter_drops_negative_coordinates(is_mean, expected, gradient):
    from mmcv import ops

    features = torch.tensor([[1.0], [8], [3], [3], [5]], requires_grad=True)
    rows = [[0, 0, 0, 2], [0, 0, -1, 2], [0, 0, 0, 2], [0, 0, 0, 2], [1, 0, 0, 2]]
    scatter = ops.DynamicScatter([1, 1, 1], [0, 0, 0, 4, 4, 4], is_mean)
    reduced, coordinates = scatter(features, torch.tensor(rows, dtype=torch.int32))
    assert_values(reduced, [[expected], [5]])
    assert_values(coordinates, [[0, 0, 0, 2], [1, 0, 0, 2]], torch.int32)
    reduced.sum().backward()
    assert_values(features.grad[:, 0], gradient)


@run_in_worker
def test_attention_module_matches_the_torch_version_of_mmcv():
    import runpy
    from unittest import mock

    from mmcv.ops import multi_scale_deform_attn as patched

    # Execute the file again for the unpatched module.
    with mock.patch("mmengine.registry.MODELS.register_module", return_value=lambda cls: cls):
        original = runpy.run_path(patched.__file__, run_name="mmcv.ops.original")
    assert patched.multi_scale_deformable_attn_pytorch.__module__.startswith("pointserve")
    modules = patched.MultiScaleDeformableAttention(), original["MultiScaleDeformableAttention"]()
    torch.nn.init.normal_(modules[0].sampling_offsets.weight, std=0.02)
    torch.nn.init.normal_(modules[0].attention_weights.weight, std=0.02)
    modules[1].load_state_dict(modules[0].state_dict())
    inputs = dict(
        query=torch.randn(30, 2, 256).double(),
        value=torch.randn(82, 2, 256).double(),
        reference_points=torch.rand(2, 30, 4, 2).double(),
        spatial_shapes=torch.tensor([[6, 10], [3, 5], [2, 3], [1, 1]]),
    )
    results = []
    for module in modules:
        output = module.double().eval()(**inputs)
        output.square().mean().backward()
        torch.optim.SGD(module.parameters(), lr=1).step()
        results.append((output, module.state_dict()))
    torch.testing.assert_close(*results)


@run_in_worker
def test_attention_function_calls_the_extension():
    from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

    value = torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1, 1).requires_grad_()
    locations = torch.full((1, 1, 1, 1, 1, 2), 0.5, requires_grad=True)
    weights = torch.full((1, 1, 1, 1, 1), 2.0, requires_grad=True)
    levels = torch.tensor([[2, 2]]), torch.tensor([0])
    output = MultiScaleDeformableAttnFunction.apply(value, *levels, locations, weights, 64)
    assert_values(output, [[[5]]])
    output.sum().backward()
    gradients = torch.cat([x.grad.flatten() for x in (value, locations, weights)])
    assert_values(gradients, [0.5, 0.5, 0.5, 0.5, 4, 8, 2.5])


def create_sparse_tensor():
    from mmcv import ops

    indices = (torch.rand(2, 5, 5, 5) < 0.4).nonzero().int()
    return ops.SparseConvTensor(torch.randn(len(indices), 2), indices, [5, 5, 5], 2)


def convolve_dense(x, weight, **attributes):
    return torch.nn.functional.conv3d(x.dense(), weight.permute(4, 3, 0, 1, 2), **attributes)


@run_in_worker
def test_sparse_layers_have_the_weight_layout_and_defaults_of_mmcv():
    from mmcv import ops
    from mmcv.cnn import build_conv_layer

    x = create_sparse_tensor()
    layer = build_conv_layer({"type": "SparseConv3d"}, 2, 4, 3, stride=2, bias=False)
    assert type(layer) is ops.SparseConv3d
    assert layer.weight.shape == (3, 3, 3, 2, 4)
    output = ops.SparseSequential(layer, torch.nn.ReLU())(x)
    torch.testing.assert_close(output.dense(), convolve_dense(x, layer.weight, stride=2).relu())
    expected = torch.nn.functional.max_pool3d(x.dense(), 2, stride=1).relu()
    torch.testing.assert_close(ops.SparseMaxPool3d(2)(x).dense(), expected)


@pytest.mark.parametrize("kernel_size", [(3, 1, 3), (3, 3, 3)])
@run_in_worker
def test_submanifold_layers_with_one_key_use_the_first_window(kernel_size):
    from mmcv import ops

    x = create_sparse_tensor()
    ops.SubMConv3d(2, 2, (1, 3, 3), indice_key="shared")(x)
    layer = ops.SubMConv3d(2, 4, kernel_size, bias=False, indice_key="shared")
    weight = layer.weight.view(-1, 2, 4)[:9].view(1, 3, 3, 2, 4)
    expected = convolve_dense(x, weight, padding=(0, 1, 1)).movedim(1, 4)[x.indices.unbind(1)]
    torch.testing.assert_close(layer(x).features, expected)
    with pytest.raises(ValueError, match="expected at least the 9 taps"):
        ops.SubMConv3d(2, 2, (1, 1, 3), indice_key="shared")(x)


@run_in_worker
def test_soft_nms_decays_scores_and_nms_match_groups_rows():
    from mmcv import ops

    # The IoU of the first two boxes is 0.5.
    boxes = torch.tensor([[0.0, 0, 2, 1], [0, 0, 2, 2], [5, 5, 6, 6]])
    scores = torch.tensor([0.8, 0.9, 0.6])
    for method, expected in ("linear", 0.4), ("gaussian", 0.8 * math.exp(-0.5)):
        detections, rows = ops.soft_nms(boxes, scores, 0.5, method=method)
        assert rows.tolist() == [1, 2, 0]
        assert detections[:, :4].equal(boxes[rows])
        assert_values(detections[:, 4], [0.9, 0.6, expected])
    assert ops.soft_nms(boxes, scores, 0.5, method="naive")[1].tolist() == [1, 2]
    groups = ops.nms_match(torch.cat([boxes, scores[:, None]], 1), 0.5)
    assert [group.tolist() for group in groups] == [[1, 0], [2]]


@run_in_worker
def test_focal_loss_matches_cross_entropy_with_a_background_class():
    from mmcv import ops

    logits, targets = torch.randn(5, 3, requires_grad=True), torch.tensor([0, 3, 2, 1, 3])
    labels = torch.eye(4)[targets, :3]
    entropy = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    losses = entropy * (labels - logits.sigmoid()).square() * (0.75 - labels / 2)
    actual, expected = ops.sigmoid_focal_loss(logits, targets), losses.sum() / 5
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits) for x in (actual, expected)))


@run_in_worker
def test_image_operators_raise_when_they_run():
    from mmcv import ops

    layer = ops.RoIAlign(2)
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.roi_align_forward"):
        layer(torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 2, 2]]))


@run_in_worker
def test_mmengine_detects_the_extension():
    from mmcv.utils.ext_loader import check_ops_exist
    from mmengine.model import revert_sync_batchnorm

    assert check_ops_exist()
    assert not isinstance(revert_sync_batchnorm(torch.nn.SyncBatchNorm(2)), torch.nn.SyncBatchNorm)


def test_instance_data_accepts_a_mask_with_cuda_redirected(tmp_path):
    source = """
        import torch
        from mmengine.structures import InstanceData

        instances = InstanceData(labels=torch.arange(3).cuda())
        print(instances[instances.labels > 0].labels.tolist())
    """
    assert run_script(tmp_path, source, redirect_cuda=True) == "[1, 2]\n"
