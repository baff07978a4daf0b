"""The mx_driving drop-in, against literal values and dense torch."""

import math

import pytest
import torch
from torch import tensor
from torch.nn import functional
from torch.testing import assert_close

import pointserve.torch as pt
from pointserve.compat import mx_driving as mx
from pointserve.compat.mx_driving import _C
from tests.compat.scripts import run_script

GRID = [1.0, 1, 1], [0.0, 0, 0, 4, 4, 4]
POINTS = tensor([[3.5, 1.5, 0.5], [0.5, 0.5, 2.5], [3.1, 1.1, 0.1], [9, 0, 0]])


def create_random(*shape):
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.rand(shape, generator=generator, dtype=torch.float64).requires_grad_()


def assert_same_values_and_gradients(actual, expected, *inputs):
    assert_close(actual, expected)
    grad = create_random(*expected.shape).to(expected.dtype)
    actual_gradients = torch.autograd.grad(actual, inputs, grad)
    assert_close(actual_gradients, torch.autograd.grad(expected, inputs, grad))


def test_voxelization_returns_the_count_first_and_xyz_coordinates():
    layer = mx.Voxelization(*GRID, 2, max_voxels=(1, 5))
    assert layer(POINTS)[0] == 1
    voxel_count, voxels, coors, point_counts = layer.eval()(POINTS)
    assert (voxel_count, point_counts.tolist()) == (2, [2, 1])
    assert coors.tolist() == [[3, 1, 0], [0, 0, 2]]
    assert_close(voxels[0], POINTS[[0, 2]])
    assert mx.voxelization(POINTS, *GRID, 2, 5, True, "ZYX")[2].tolist() == [[0, 1, 3], [2, 0, 0]]


def test_dynamic_voxelization_returns_zyx_coordinates():
    expected = tensor([[0, 1, 3], [2, 0, 0], [0, 1, 3], [-1, -1, -1]]).int()
    assert_close(mx.voxelization(POINTS, *GRID), expected)
    coors = torch.zeros(3, 4, dtype=torch.int32)
    assert_close(_C.dynamic_voxelization(POINTS, coors, 4, 4, 4, 1, 1, 1, 0, 0, 0), expected)


def test_voxel_keys_are_packed_grouped_and_unpacked():
    keys = _C.point_to_voxel(POINTS, *GRID, "XYZ")
    assert keys[3] == -1
    voxel_count, unique_keys, starts, order, first_rows = mx.unique_voxel(keys)
    assert (voxel_count, unique_keys.tolist()) == (2, [2, 3 * 2**19 + 2**8])
    assert (starts.tolist(), order.tolist(), first_rows.tolist()) == ([1, 2], [3, 1, 0, 2], [1, 0])
    assert _C.voxel_to_point(unique_keys, [], [], "XYZ").tolist() == [[0, 0, 2], [3, 1, 0]]
    keys = _C.point_to_voxel(tensor([[2047, 1, 3], [0, 0, 256]]).int(), [], [], "ZYX")
    assert (keys.view(torch.int32)[0], keys[1]) == (3 * 2**22 + 2**11 + 2047, -1)
    assert _C.voxel_to_point(keys[:1], [], [], "ZYX").tolist() == [[3, 1, 2047]]


@pytest.mark.parametrize(
    ("reduce", "function"), [("max", torch.amax), ("sum", torch.sum), ("mean", torch.mean)]
)
def test_dynamic_scatter_and_its_extension_functions_match_torch(reduce, function):
    feats, coors = create_random(4, 11), mx.voxelization(POINTS, *GRID)
    expected = torch.stack([function(feats[[0, 2]], 0), feats[1]])
    _, _, starts, order, _ = _C.unique_voxel(_C.point_to_voxel(coors, [], [], "XYZ"))
    values, mask = _C.npu_dynamic_scatter(feats, coors, starts, order, 2, reduce)
    grad, grad_feats = create_random(2, 11), torch.zeros_like(feats)
    _C.npu_dynamic_scatter_grad(grad_feats, grad, starts, order, mask, reduce)
    (expected_grad,) = torch.autograd.grad(expected, feats, grad, retain_graph=True)
    assert_close((values, grad_feats), (expected, expected_grad))
    assert_same_values_and_gradients(mx.dynamic_scatter(feats, coors, reduce)[0], expected, feats)


def test_scatter_max_has_an_int32_argmax_that_wins_ties_with_out():
    updates, indices = tensor([[1.0], [3], [2]]), tensor([[0], [0], [2]]).int()
    expected = tensor([[3.0], [0], [2]]), tensor([[1], [3], [2]]).int()
    assert_close(mx.scatter_max(updates, indices), expected)
    out = tensor([[3.0], [-1], [5]])
    assert mx.scatter_max(updates, indices, out)[1].tolist() == [[1], [3], [3]]
    assert out.tolist() == [[3], [-1], [5]]


def test_negative_dim_counts_the_axes_of_the_index():
    src, index = tensor([[1.0, 2], [3, 6]]), tensor([1, 1]).int()
    assert mx.scatter_mean(src, index, None, -1).tolist() == [[0, 0], [2, 4]]
    assert mx.scatter_add(src, index, torch.ones(2, 2), -1).tolist() == [[1, 1], [5, 9]]
    _, count = _C.npu_scatter_mean(src, index, None, -1, None)
    assert _C.npu_scatter_mean_grad(src, index, count, -1).tolist() == [[1.5, 3]] * 2


def test_only_points_in_box_takes_z_as_the_center():
    boxes = tensor([[[0.0, 0, 0, 2, 2, 2, 0]], [[5, 0, 0, 2, 2, 2, 0]]])
    points = tensor([[0.0, 0, -0.5], [0, 0, 1.5], [1, 0, 0.5], [5, 0, 0.5]]).expand(2, 4, 3)
    assert mx.points_in_box(boxes, points).tolist() == [[0, -1, 0, -1], [-1, -1, -1, 0]]
    assert mx.points_in_boxes_all(boxes, points)[..., 0].tolist() == [[0, 1, 0, 0], [0, 0, 0, 1]]
    pooled, is_empty = mx.RoIPointPool3d(2)(points[:, :3], torch.ones(2, 3, 1), boxes)
    assert pooled[:, 0].tolist() == [[[0, 0, 1.5, 1]] * 2, [[0] * 4] * 2]
    assert_close(is_empty, tensor([[0], [1]]).int())


def test_box_formats_agree_on_the_direction_of_the_angle():
    # The strip contains the unit square at a yaw of 45 degrees, and misses it at -45.
    strip, square = tensor([[0.0, 0, 10, 2, math.pi / 4]]), tensor([[2.0, 2, 1, 1, 0]])
    assert mx.box_iou_rotated(square, strip, "iof").item() == pytest.approx(1)
    assert mx.box_iou_rotated(square, strip, clockwise=False).item() == 0
    corners = tensor([[-5, -1, 5, 1, -math.pi / 4]]), tensor([[2.5, 1.5, 1.5, 2.5, 0]])
    assert mx.boxes_overlap_bev(*corners).item() == pytest.approx(1)
    boxes = tensor([[0, 0, 0, 10, 2, 1, math.pi / 4], [2, 2, 9, 1, 1, 1, 0]])
    assert mx.boxes_iou_bev(boxes[:1], boxes[1:]).item() == pytest.approx(1 / 20)
    in_degrees = tensor([[[0.0, 0, 10, 2, 45]]])
    assert mx.npu_rotated_iou(in_degrees, square[None]).item() == pytest.approx(1 / 20)
    assert_close(mx.nms3d(boxes, tensor([0.0, 1]), 0.01), tensor([1]))
    assert_close(mx.nms3d_normal(boxes, tensor([0.0, 1]), 0.01), tensor([1, 0]))
    assert [result.tolist() for result in _C.nms3d(boxes, 0.01)] == [[0], [1]]


def test_neighbor_indices_are_local_to_their_sample():
    points = functional.pad(tensor([[0.0, 1, 3], [7, 4, 0]])[..., None], (0, 2))
    queries = torch.zeros(2, 1, 3)
    assert_close(mx.knn(2, points, queries), tensor([[[0], [1]], [[2], [1]]]).int())
    assert mx.three_nn(queries, points)[0].tolist() == [[[0, 1, 3]], [[0, 4, 7]]]
    assert mx.furthest_point_sampling(points, 2).tolist() == [[0, 2], [0, 2]]
    offsets = tensor([0, 3, 6]).int(), tensor([0, 1, 2]).int()
    edges = mx.radius(points.flatten(0, 1), queries[:, 0], *offsets, 3.5, 2)
    assert_close(edges, tensor([[0, 0, 1], [0, 1, 5]]).int())


def test_bev_pool_reads_cells_as_h_w_d_b():
    feat, cells = create_random(3, 2), tensor([[3, 4, 2, 1], [0, 1, 0, 0], [3, 4, 2, 1]])
    expected = torch.zeros(2, 2, 3, 4, 5, dtype=torch.float64)
    expected[1, :, 2, 3, 4], expected[0, :, 0, 0, 1] = feat[0] + feat[2], feat[1]
    assert_same_values_and_gradients(mx.bev_pool(feat, cells, 2, 3, 4, 5), expected, feat)
    with pytest.raises(IndexError, match=r"cell \[3, 4, 2, 1\] is outside"):
        mx.bev_pool(feat, cells, 2, 3, 5, 4)


def test_bev_pool_v2_weights_features_by_depth():
    depth, feat = tensor([[0.25, 0.75, 1]]), tensor([[[4.0], [8]]])
    ranks = tensor([1, 0, 2]), tensor([0, 0, 1]), tensor([0, 1, 1])
    starts, lengths = tensor([0, 1]), tensor([1, 2])
    pooled = mx.bev_pool_v2(depth, feat, *ranks, (1, 1, 1, 2, 1), starts, lengths)
    assert pooled.tolist() == [[[[[3, 9]]]]]
    arguments = depth, feat, *ranks, lengths, starts, 1, 1, 1, 2
    assert _C.npu_bev_pool_v2(*arguments).tolist() == [[[[[3], [9]]]]]
    gradients = _C.npu_bev_pool_v2_backward(tensor([1.0, 10]).view(1, 1, 1, 2, 1), *arguments)
    assert [gradient.tolist() for gradient in gradients] == [[[40, 4, 80]], [[[3.25], [10]]]]
    with pytest.raises(ValueError, match="must partition ranks_bev"):
        mx.bev_pool_v2(depth, feat, *ranks, (1, 1, 1, 2, 1), tensor([0, 2]), tensor([2, 1]))


def test_voxel_pooling_sums_over_z_and_skips_outside_points():
    cells = tensor([[[2, 0, 0], [2, 0, 1], [0, 1, 2], [-1, 1, 0], [0, 1, 0]]])
    pooled = mx.npu_voxel_pooling_train(cells, 2.0 ** torch.arange(5).view(1, 5, 1), [3, 2, 2])
    assert pooled.tolist() == [[[[0, 0, 3], [16, 0, 0]]]]


def test_deformable_operators_sample_bilinearly():
    value, shapes, starts = torch.arange(1.0, 5).view(1, 4, 1, 1), tensor([[2, 2]]), tensor([0])
    locations, weights = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.full((1, 1, 1, 1, 1), 2.0)
    assert mx.MultiScaleDeformableAttnFunction.apply(value, shapes, starts, locations, weights) == 5
    operands = value[..., 0], shapes[None], starts[None], locations[0], weights[None]
    assert mx.deformable_aggregation(*operands) == 5


def test_geometric_kernel_attention_clamps_pixels():
    value = torch.arange(12.0).view(1, 6, 2, 1)
    locations = tensor([[1, 0], [9, 9], [-3, 1], [0, 0]]).view(1, 1, 2, 1, 2, 2)
    weights = tensor([1.0, 10]).expand(1, 1, 2, 1, 2)
    out = mx.geometric_kernel_attention(value, tensor([[2, 3]]), tensor([0]), locations, weights)
    assert out.tolist() == [[[2 + 100, 7 + 10]]]


def test_assign_score_withk_matches_torch():
    scores, points, centers = create_random(2, 1, 2, 3), *create_random(2, 2, 4, 3, 5)
    indices, samples = tensor([[[3, 0]], [[1, 2]]]), torch.arange(2)[:, None, None]
    differences = points[samples, indices] - centers[samples, indices[..., :1]]
    expected = torch.einsum("bqkm,bqkmc->bcqk", scores, differences)
    actual = mx.assign_score_withk(scores, points, centers, indices, "sum")
    assert_same_values_and_gradients(actual, expected, scores, points, centers)


def test_target_operators_skip_or_clamp_a_center_outside_the_map():
    boxes = tensor([[1.25, 0.5, 7, 1, 1, 1, 0], [9, 1, 0, 1, 1, 1, 0], [0, 0, 0, 0, 1, 1, 0]])
    _, radii, mask, pixels, encoded = mx.npu_gaussian(
        boxes, 1, 0.1, 1, 1, 1, 0, 0, 4, 2, max_objs=4
    )
    assert (radii[0], mask.tolist(), pixels.tolist()) == (1, [1, 0, 0, 0], [1, 0, 0, 0])
    assert encoded.tolist() == [[0.25, 0.5, 7, 0, 0, 0, 0, 1]] + [[0] * 8] * 3
    heatmap, _, pixels, mask = mx.npu_assign_target_of_single_head(
        boxes, tensor([2, 1, 1]), 2, 1, 0.1, 1, [1, 1], [0, 0], [4, 2], max_objs=3
    )
    assert (mask.tolist(), pixels.tolist()) == ([1, 1, 0], [1, 7, 0])
    assert_close(heatmap[1, 0], tensor([math.exp(-2), 1, math.exp(-2), 0]))


@pytest.mark.parametrize(("kernel_size", "padding"), [(1, 0), (3, 1)])
def test_sparse_layers_match_dense_convolutions(kernel_size, padding):
    sites = tensor([[0, 2, 2, 2], [0, 0, 0, 0], [0, 0, 1, 0]]).int()
    x = mx.SparseConvTensor(create_random(3, 2), sites, [5, 5, 5], 1)
    site_mask = x.dense().detach().ne(0).any(1, keepdim=True)
    subm = mx.SubMConv3d(2, 4, kernel_size).double()
    strided = mx.SparseConv3d(2, 4, kernel_size, 2, padding, bias=False, indice_key="down").double()
    inverse = mx.SparseInverseConv3d(4, 2, kernel_size, bias=False, indice_key="down").double()
    expected = functional.conv3d(
        x.dense(), subm.weight.permute(4, 3, 0, 1, 2), subm.bias, 1, padding
    )
    assert_close(subm(x).dense(), expected * site_mask)
    expected = functional.conv3d(x.dense(), strided.weight.permute(4, 3, 0, 1, 2), None, 2, padding)
    assert_close(strided(x).dense(), expected)
    weight = inverse.weight.permute(3, 4, 0, 1, 2)
    expected = functional.conv_transpose3d(expected, weight, None, 2, padding) * site_mask
    actual = mx.SparseSequential(strided, inverse)(x).dense()
    assert_same_values_and_gradients(actual, expected, strided.weight, inverse.weight)


def test_extension_gradient_of_a_strided_convolution_matches_autograd():
    sites = torch.tensor([[0, 0, 1, 2], [0, 1, 1, 3], [0, 3, 2, 0], [1, 2, 2, 2]])
    geometry = {"spatial_shape": 4, "stride": 2, "padding": 1}
    inputs = torch.randn(4, 2, requires_grad=True), torch.randn(3, 2, 3, 2, 5, requires_grad=True)
    out = pt.sparse_conv3d(inputs[0], sites, inputs[1], **geometry).features
    rulebook = pt.sparse_conv3d_rulebook(sites, kernel_size=(3, 2, 3), **geometry)
    slots, offsets = rulebook.sorted_idx_to_former_indices, rulebook.unique_indices_offset
    grad_out = torch.randn_like(out)
    actual = mx._C.npu_sparse_conv3d_grad(slots, offsets, *inputs, grad_out)
    torch.testing.assert_close(actual, torch.autograd.grad(out, inputs, grad_out))


def test_strided_layer_replaces_an_earlier_indice_key():
    x = mx.SparseConvTensor(torch.ones(1, 1), tensor([[0, 7, 7, 7]]).int(), [8, 8, 8], 1)
    layers = [mx.SparseConv3d(1, 1, 2, 2, indice_key="down") for _ in range(2)]
    model = mx.SparseSequential(*layers, mx.SparseInverseConv3d(1, 1, 2, indice_key="down"))
    assert model(x).indices.tolist() == [[0, 3, 3, 3]]


def test_dense_operators_match_literal_values():
    loss = mx.sigmoid_focal_loss(torch.zeros(2, 3), tensor([0, 2]), 2, 0.25, tensor([1.0, 0, 3]))
    assert loss.item() == pytest.approx(2 * (0.25 + 2 * 0.75) * math.log(2) / 4)
    quantized = mx.npu_fake_tensor_quant_with_axis(
        tensor([[0.6, -9], [0.6, 9]]), tensor([3.0, 6]), 0, 3
    )
    assert quantized.tolist() == [[1, -3], [0, 6]]
    headings = mx.cal_anchors_heading(tensor([[[[-1.0, 0], [-1, 1], [-2, 1], [-1, 2]]]]))
    assert_close(headings, tensor([[[0, 0.5, 0.5, 0.25]]]) * math.pi)
    activations = mx.npu_fused_bias_leaky_relu(torch.zeros(1, 2, 2), tensor([1.0, -2]), 0.5, 3)
    assert activations.tolist() == [[[3, 3], [-3, -3]]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: mx.SubMConv3d(1, 1, 3, dilation=2), "dilation is 2"),
        (lambda: mx.assign_score_withk(None, None, None, None, "max"), "aggregate is 'max'"),
        (mx.border_align, r"mx_driving\.border_align"),
        (_C.npu_sparse_matmul, r"mx_driving\._C\.npu_sparse_matmul"),
        (mx.default_patcher_builder.build, r"patcher\.default_patcher_builder"),
    ],
)
def test_unsupported_calls_are_refused(function, message):
    with pytest.raises(NotImplementedError, match=message):
        function()


def test_every_original_submodule_can_be_imported(tmp_path):
    source = """
        from importlib import import_module
        from pointserve.compat.manifest import read_manifests

        (manifest,) = [each for each in read_manifests() if each.title == "mx_driving"]
        for name in manifest.replacements:
            import_module(name)
        import mx_driving._C, mx_driving.fused
        from mx_driving import common, detection, point, preprocess, spconv
        from mx_driving.dataset import PointCloudDynamicDataset
        from mx_driving.ops.knn import knn
        from mx_driving.patcher import PatcherBuilder
        print(knn is common.knn is mx_driving.knn)
    """
    assert run_script(tmp_path, source) == "True\n"
