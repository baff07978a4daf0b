"""The spconv drop-in module against dense convolutions, and its checkpoint conversion."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from pointserve.compat import spconv as spconv1
from pointserve.compat.cumm import tensorview
from pointserve.compat.spconv import constants
from pointserve.compat.spconv import pytorch as spconv
from pointserve.operators.sparse_conv import primitives


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


def create_tensor(channel_count=4, shape=(7, 8, 9), library=spconv):
    indices = (torch.rand(2, *shape) < 0.2).nonzero().int()
    indices = indices[torch.randperm(len(indices))]
    return library.SparseConvTensor(torch.randn(len(indices), channel_count), indices, shape, 2)


def select_sites(grid, indices):
    return grid.movedim(1, -1)[tuple(indices.long().T)]


@pytest.mark.parametrize("shape", [(7, 8, 9), (9, 11)])
@pytest.mark.parametrize("library", [spconv, spconv1], ids=["2.x", "1.x"])
@pytest.mark.parametrize(
    ("kind", "options", "dense_options"),
    [
        ("SubMConv", dict(stride=2, padding=0), dict(padding=1)),
        ("SparseConv", dict(stride=2, padding=1), dict(stride=2, padding=1)),
        ("SparseConv", dict(dilation=2), dict(dilation=2)),
        ("SparseConvTranspose", dict(stride=2, padding=1), dict(stride=2, padding=1)),
    ],
)
def test_layer_equals_dense_convolution(shape, library, kind, options, dense_options):
    layer = getattr(library, f"{kind}{len(shape)}d")(4, 6, 3, **options)
    x = create_tensor(4, shape, library)
    weight = layer.weight if library is spconv else layer.weight.movedim(-1, 0)
    assert weight.shape == (6, *[3] * len(shape), 4)
    if layer.transposed:
        name, weight = "conv_transpose", weight.movedim(-1, 0)
    else:
        name, weight = "conv", weight.movedim(-1, 1)
    grid = getattr(functional, f"{name}{len(shape)}d")(
        x.dense(), weight, layer.bias, **dense_options
    )
    output = layer(x)
    expected = select_sites(grid, output.indices)
    assert output.spatial_shape == list(grid.shape[2:])
    assert output.indices.dtype == torch.int32
    torch.testing.assert_close(output.features, expected)
    torch.testing.assert_close(
        torch.autograd.grad(output.features.square().sum(), layer.weight),
        torch.autograd.grad(expected.square().sum(), layer.weight),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("kind", ["SubMConv3d", "SparseConv3d"])
def test_pointwise_weight_is_reinterpreted_not_transposed(kind):
    layer, x = getattr(spconv, kind)(4, 8, 1, bias=False), create_tensor()
    assert layer.weight.shape == (8, 1, 1, 1, 4)
    torch.testing.assert_close(layer(x).features, x.features @ layer.weight.view(4, 8))


def test_strided_pointwise_weight_is_transposed_and_1x_ignores_the_stride():
    layer, x = spconv.SparseConv3d(4, 8, 1, stride=2, bias=False), create_tensor()
    output = layer(x)
    inputs = select_sites(x.dense()[..., ::2, ::2, ::2], output.indices)
    torch.testing.assert_close(output.features, inputs @ layer.weight.view(8, 4).T)
    assert spconv1.SparseConv3d(4, 8, 1, stride=2)(x).indices is x.indices


def test_inverse_layer_uses_the_geometry_of_its_key():
    x = create_tensor()
    first = spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="first")(x)
    second = spconv.SparseConv3d(4, 4, 2, 2, indice_key="second")(first)
    assert (list(x.indice_dict), list(second.indice_dict)) == ([], ["first", "second"])
    restored = spconv.SparseInverseConv3d(4, 4, 2, "second")(second)
    layer = spconv.SparseInverseConv3d(4, 5, 3, "first")
    output = layer(restored)
    assert output.spatial_shape == x.spatial_shape
    assert output.indices.equal(x.indices)
    weight = layer.weight.movedim(-1, 0)
    grid = functional.conv_transpose3d(restored.dense(), weight, layer.bias, 2, 1, (0, 1, 0))
    torch.testing.assert_close(output.features, select_sites(grid, x.indices))


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda: spconv.SubMConv3d(4, 4, 5, indice_key="subm"), r"kernel_size is \[5, 5, 5\]"),
        (lambda: spconv.SubMConv3d(4, 4, 3, dilation=2, indice_key="subm"), "dilation is"),
        (lambda: spconv.SparseConv3d(4, 4, 3, indice_key="down"), "only submanifold layers"),
        (lambda: spconv.SparseInverseConv3d(4, 4, 3, "subm"), r"one of \['down'\]"),
        (lambda: spconv.SparseInverseConv3d(4, 4, 2, "down"), r"expected \[3, 3, 3\]"),
        (lambda: spconv.SubMConv3d(4, 4, 2), "odd kernel"),
    ],
)
def test_invalid_layer_is_refused(create_layer, message):
    x = spconv.SparseConv3d(4, 4, 3, 2, indice_key="down")(create_tensor())
    x = spconv.SubMConv3d(4, 4, 3, indice_key="subm")(x)
    with pytest.raises(ValueError, match=message):
        create_layer()(x)


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda: spconv.SubMConv3d(4, 4, 3, groups=2), "groups is 2"),
        (lambda: spconv.SparseConvTranspose3d(4, 4, 3, dilation=2), "dilation is 2"),
        (lambda: spconv1.SubMConv3d(4, 4, 3, dilation=2), "dilation is 2"),
        (lambda: spconv.SubMConv4d(4, 4, 3), "spconv.pytorch.SubMConv4d"),
        (lambda: spconv.pool.SparseMaxPool(3, subm=True), "subm is True"),
    ],
)
def test_unsupported_argument_raises(create_layer, message):
    with pytest.raises(NotImplementedError, match=message):
        create_layer()


def test_1x_layers_share_keys_and_write_features():
    x = create_tensor(library=spconv1)
    outputs = [spconv1.SparseConv3d(4, 4, 3, 2, indice_key="down")(x) for _ in range(2)]
    assert outputs[0].indices.equal(outputs[1].indices)
    assert list(x.indice_dict) == ["down"]
    outputs[0].features = outputs[1].features
    assert outputs[0].features is outputs[1].features
    with pytest.raises(ValueError, match="replace_feature"):
        create_tensor().features = x.features


def test_layers_share_one_kernel_map_until_the_indices_change(monkeypatch):
    calls, build = [], primitives.build_kernel_map
    monkeypatch.setattr(primitives, "build_kernel_map", lambda *a: calls.append(1) or build(*a))
    layer, x = spconv.SubMConv3d(4, 4, 3), create_tensor()
    first = layer(x)
    rebuilt = spconv.SparseConvTensor(first.features, first.indices, x.spatial_shape, 2)
    (layer(rebuilt) + layer(x)).features.sum().backward()
    assert len(calls) == 1
    x.indices[:, 1:] *= 2
    center = layer.weight[:, 1, 1, 1]
    torch.testing.assert_close(layer(x).features, x.features @ center.T + layer.bias)


def test_strided_layer_adds_repeated_sites():
    layer, x = spconv.SparseConv3d(4, 4, 3, 2), create_tensor()
    repeated = spconv.SparseConvTensor(
        x.features.repeat(2, 1) / 2, x.indices.repeat(2, 1), x.spatial_shape, 2
    )
    torch.testing.assert_close(layer(repeated).features, layer(x).features)


def test_max_pool_clamps_at_zero_and_sends_the_gradient_to_every_tie():
    features = torch.tensor([[2.0, -1.0], [2.0, -3.0], [1.0, -2.0], [5.0, 6.0]], requires_grad=True)
    indices = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 2, 2]], dtype=torch.int32)
    x = spconv.SparseConvTensor(features, indices, [4, 4], 1)
    output = spconv.SparseMaxPool2d(2)(x)
    assert (output.features.tolist(), output.spatial_shape) == ([[2, 0], [5, 6]], [2, 2])
    output.features.backward(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    assert features.grad.tolist() == [[1, 0], [1, 0], [0, 0], [3, 4]]
    assert spconv.SparseAvgPool2d(2)(x).features[:, 1].tolist() == [-2, 6]
    assert spconv.SparseGlobalMaxPool()(x).tolist() == [[5, 6]]
    assert spconv.SparseGlobalAvgPool()(x).tolist() == [[2.5, 0]]


def test_sequential_takes_named_modules_plain_tensors_and_empty_input():
    model = spconv.SparseSequential(conv=spconv.SparseConv3d(4, 6, 3), norm=nn.BatchNorm1d(6))
    model.add(nn.ReLU())
    assert [name for name, _ in model.named_children()] == ["conv", "norm", "2"]
    assert (len(model), type(model[-1])) == (3, nn.ReLU)
    assert model(create_tensor().select_by_index(slice(0))).features.shape == (0, 6)
    assert model.norm.num_batches_tracked == 0
    assert spconv.SparseSequential(nn.ReLU())(torch.tensor([-1, 1])).tolist() == [0, 1]


def test_dense_round_trip_and_tables():
    x, other = create_tensor(), create_tensor()
    assert x.dense().is_contiguous()
    assert x.dense().equal(x.dense(channels_first=False).movedim(-1, 1))
    assert spconv.SparseConvTensor.from_dense(x.dense(False)).dense().equal(x.dense())
    assert spconv.AddTableMisaligned()([x, other]).dense().equal(x.dense() + other.dense())
    branches = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SparseReLU())(x)
    assert spconv.AddTable()(branches).features.equal(x.features + x.features.relu())
    assert spconv.JoinTable()(branches).features[:, 4:].equal(x.features.relu())


def test_model_survives_copying_and_pickling():
    model, x = spconv.SparseConv3d(4, 4, 3, record_voxel_count=True), create_tensor()
    expected = model(x).features
    assert model.get_max_num_voxels().item() == len(expected)
    torch.save(model, file := io.BytesIO())
    for clone in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert clone(x).features.equal(expected)


def create_model(library, channels=(4, 6, 6, 8)):
    first, second, third, last = channels
    return library.SparseSequential(
        library.SubMConv3d(first, second, 3),
        library.SparseConv3d(second, third, 3, 2),
        library.SubMConv3d(third, last, 1),
    )


def export_native_2x_weights(model):
    """Return a 1.x model's weights as spconv 2.1 stores them: [*kernel, Cout, Cin]."""
    weights = {
        name: value.mT if value.ndim > 1 else value for name, value in model.state_dict().items()
    }
    weights["2.weight"] = model[2].weight.detach().reshape(weights["2.weight"].shape)
    return weights


@pytest.mark.parametrize("target", [spconv, spconv1], ids=["into 2.x", "into 1.x"])
@pytest.mark.parametrize("source", ["1.x", "2.1", "2.3"])
def test_checkpoint_of_each_version_gives_the_same_output(source, target):
    original, x = create_model(spconv if source == "2.3" else spconv1), create_tensor()
    weights = export_native_2x_weights(original) if source == "2.1" else original.state_dict()
    shapes = [value.shape for value in weights.values()]
    model = create_model(target)
    model.load_state_dict(weights)
    torch.testing.assert_close(model(x).features, original(x).features)
    assert [value.shape for value in weights.values()] == shapes


@pytest.mark.parametrize(
    ("channels", "message"),
    [
        ((4, 4, 8, 8), "0.weight has a shape that fits RSCK and RSKC"),
        ((3, 3, 8, 8), "read as KRSC"),
    ],
)
def test_ambiguous_checkpoint_is_refused_until_its_layout_is_named(channels, message, monkeypatch):
    original, model = create_model(spconv1, channels), create_model(spconv, channels)
    with pytest.raises(RuntimeError, match=f"{message}.*SPCONV_SAVED_WEIGHT_LAYOUT"):
        model.load_state_dict(original.state_dict())
    monkeypatch.setattr(constants, "SAVED_WEIGHT_LAYOUT", "RSCK")
    model.load_state_dict(original.state_dict())
    x = create_tensor(channels[0])
    torch.testing.assert_close(model(x).features, original(x).features)


def test_mmdet3d_loader_does_not_convert_a_weight_twice(monkeypatch):
    original, x = create_model(spconv1, (4, 4, 8, 6)), create_tensor()
    weights, loaded_prefixes = original.state_dict(), []

    def load_like_mmdet3d(self, state_dict, prefix, metadata, *_):
        loaded_prefixes.append(prefix)
        for name, parameter in self.named_parameters(recurse=False):
            saved = state_dict[prefix + name]
            parameter.data.copy_(saved if metadata["version"] == 2 else saved.movedim(-1, 0))

    monkeypatch.setattr(spconv.SparseModule, "_version", 2, raising=False)
    monkeypatch.setattr(spconv.SparseModule, "_load_from_state_dict", load_like_mmdet3d)
    model = create_model(spconv, (4, 4, 8, 6))
    model.load_state_dict(weights)
    assert loaded_prefixes == ["", "0.", "1.", "2."]
    torch.testing.assert_close(model(x).features, original(x).features)


POINTS = np.array(
    [[2.5, 0.5, 0.5], [9, 9, 9], [0.5, 1.5, 0.5], [2.25, 0.5, 0.5], [1.5, 1.5, 0.5]], np.float32
)
GRID = [1, 1, 1], [0, 0, 0, 3, 2, 1]


def test_voxelizers_agree():
    voxelizer = spconv1.utils.Point2VoxelCPU3d(*GRID, 3, 2, 2)
    outputs = voxelizer.point_to_voxel(tensorview.from_numpy(POINTS))
    voxels, coordinates, counts = (output.numpy() for output in outputs)
    assert voxelizer.grid_size == [1, 2, 3]
    assert (coordinates.tolist(), counts.tolist()) == ([[0, 0, 2], [0, 1, 0]], [2, 1])
    assert voxels[..., 0].tolist() == [[2.5, 2.25], [0.5, 0]]
    result = spconv1.utils.VoxelGeneratorV2(*GRID, 2, 2).generate(POINTS)
    assert np.array_equal(result["voxels"], voxels)
    assert result["voxel_point_mask"][..., 0].tolist() == [[1, 1], [1, 0]]
    padded, _, _ = spconv1.utils.VoxelGenerator(*GRID, 3, 2).generate(POINTS)
    assert padded[..., 0].tolist() == [[2.5, 2.25, 2.375], [0.5, 0.5, 0.5]]


def test_point_voxel_index_marks_dropped_points():
    voxelizer = spconv.utils.PointToVoxel(*GRID, 3, 2, 1)
    voxel_index = voxelizer.generate_voxel_with_id(torch.from_numpy(POINTS))[3]
    assert voxel_index.tolist() == [0, -1, 1, 0, -1]
    labels = spconv.utils.gather_features_by_pc_voxel_id(torch.tensor([7, 8]), voxel_index, 255)
    assert labels.tolist() == [7, 255, 8, 7, 255]
