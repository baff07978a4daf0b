import pytest
import torch
from torch import nn
from torch.nn.functional import conv3d, conv_transpose3d, cross_entropy

import pointserve.torch as pt
from pointserve import InputError


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture
def x():
    indices = (torch.rand(2, 7, 8, 9) < 0.2).nonzero()
    features = torch.randn(len(indices), 3, dtype=torch.float64, requires_grad=True)
    return pt.SparseTensor(features, indices[torch.randperm(len(indices))], (7, 8, 9))


def test_layers_and_their_gradients_equal_dense_convolutions(x):
    geometry = {"stride": (2, 1, 2), "padding": (0, 1, 1)}
    submanifold = pt.SubMConv3d(3, 4, 3, dilation=2)
    down, up = pt.SparseConv3d(4, 5, (3, 3, 2), **geometry), pt.SparseInverseConv3d(5, 2, (3, 3, 2))
    network = pt.SparseSequential(submanifold, down, nn.Tanh(), up).double()

    mask = x.replace_feature(x.features.new_ones(len(x.features), 1)).dense()
    reached = conv3d(mask, mask.new_ones(1, 1, 3, 3, 2), **geometry) > 0
    dense = (
        conv3d(x.dense(), submanifold.weight.permute(4, 3, 0, 1, 2), submanifold.bias, 1, 2, 2)
        * mask
    )
    dense = conv3d(dense, down.weight.permute(4, 3, 0, 1, 2), down.bias, **geometry) * reached
    torch.testing.assert_close(network[:2](x).dense(), dense)
    weight = up.weight.permute(3, 4, 0, 1, 2)
    dense = conv_transpose3d(dense.tanh(), weight, up.bias, output_padding=(0, 0, 1), **geometry)

    results = [
        (out, torch.autograd.grad(out.square().sum(), [x.features, *network.parameters()]))
        for out in (network(x).dense(), dense * mask)
    ]
    torch.testing.assert_close(*results)


class Residual(pt.SparseModule):
    def __init__(self, *layers):
        super().__init__()
        self.body = pt.SparseSequential(*layers)

    def forward(self, x):
        return x + self.body(x)


def build_level(channels, *inner):
    down, up = (
        pt.SparseConv3d(channels, channels, 3, 2, 1),
        pt.SparseInverseConv3d(channels, channels, 3),
    )
    return Residual(down, nn.BatchNorm1d(channels), nn.ReLU(inplace=True), *inner, up)


def test_a_sparse_network_learns_to_find_cars(scan):
    points, boxes = map(torch.from_numpy, scan)
    extent = (-40, -40, -3, 40, 40, 1)
    coors = pt.dynamic_voxelize(points, 0, voxel_size=(0.4, 0.4, 0.4), coors_range=extent).coors
    means, voxels = pt.DynamicScatter("mean")(points, coors)
    labels = (pt.points_in_boxes(means[:, :3], boxes).box_index >= 0).long()
    x = pt.SparseTensor(means / means.std(0), voxels, (10, 200, 200))
    network = pt.SparseSequential(
        pt.SubMConv3d(4, 8, 3),
        nn.ReLU(),
        build_level(8, build_level(8)),
        nn.ReLU(),
        pt.SubMConv3d(8, 2, 3),
    )
    # Only the convolutions are optimized, so the loss decreases only through their gradients.
    optimizer = torch.optim.Adam([p for p in network.parameters() if p.ndim == 5], lr=0.01)
    for _ in range(40):
        optimizer.zero_grad()
        loss = cross_entropy(network(x).features, labels)
        loss.backward()
        optimizer.step()
    baseline_loss = cross_entropy(labels.bincount().log().expand(len(labels), 2), labels)
    assert loss < baseline_loss / 4


def test_an_inverse_layer_requires_a_strided_layer_with_the_same_kernel(x):
    with pytest.raises(InputError, match="requires x to be the output of a SparseConv3d"):
        pt.SparseInverseConv3d(3, 3, 3)(x)
    with pytest.raises(InputError, match=r"expected \(2, 2, 2\)"):
        pt.SparseInverseConv3d(3, 3, 3)(pt.SparseConv3d(3, 3, 2, 2)(x))


def test_adding_tensors_on_different_sites_is_refused(x):
    with pytest.raises(InputError, match="same indices"):
        x + pt.SparseTensor(x.features, x.indices.flip(0), x.spatial_shape)


def test_dense_keeps_the_empty_samples_of_a_batch(x):
    x.batch_size = 3
    assert pt.SparseConv3d(3, 4, 2, 2)(x).dense().shape == (3, 4, 3, 4, 4)


def test_a_layer_checks_and_shows_its_attributes():
    with pytest.raises(InputError, match="stride is 0"):
        pt.SparseConv3d(1, 1, 3, 0)
    layer = pt.SubMConv3d(2, 4, [1, 3, 3], bias=False)
    assert repr(layer) == "SubMConv3d(2, 4, kernel_size=(1, 3, 3), dilation=(1, 1, 1), bias=False)"
    assert {name: p.shape for name, p in layer.state_dict().items()} == {"weight": (1, 3, 3, 2, 4)}


@pytest.mark.parametrize(
    ("layer", "out", "grad"),
    [
        (pt.ScatterMean, [2, 5, 0], [0.5, 0.5, 1]),
        (pt.ScatterAdd, [4, 5, 0], [1, 1, 1]),
        (pt.ScatterMax, [3, 5, 0], [0, 1, 1]),
    ],
)
def test_scatter_layers(layer, out, grad):
    src = torch.tensor([[1.0, 3, 5]], requires_grad=True)
    result = layer(dim=1)(src, torch.tensor([0, 0, 1]), dim_size=3)
    result.sum().backward()
    assert (result.tolist(), src.grad.tolist()) == ([out], [grad])


@pytest.mark.parametrize(("mode", "value"), [("max", 3), ("avg", 2)])
def test_roiaware_layer(mode, value):
    rois, features = torch.tensor([[0.0, 0, -1, 2, 2, 2, 0]]), torch.tensor([[1.0], [3], [9]])
    assert pt.RoIAwarePool3d(1, 3, mode)(rois, torch.zeros(3, 3), features).item() == value


@pytest.mark.parametrize("site", [[0, 0, 0, 2], [1, 0, 0, 0], [0, -1, 0, 0]])
def test_a_site_outside_the_grid_or_the_batch_is_refused(site):
    indices = torch.tensor([[0, 1, 1, 1], site])
    with pytest.raises(InputError, match=r"row 1.*inside spatial_shape"):
        pt.SparseTensor(torch.ones(2, 1), indices, (2, 2, 2), batch_size=1)


def draw_sparse_tensor(spatial_shape):
    indices = (torch.rand(2, *spatial_shape) < 0.3).nonzero()
    features = torch.randn(len(indices), 3, dtype=torch.float64, requires_grad=True)
    return pt.SparseTensor(features, indices[torch.randperm(len(indices))], spatial_shape)


def get_mask(x):
    return x.replace_feature(x.features.new_ones(len(x.features), 1)).dense()


def assert_same_values_and_gradients(actual, expected, leaves):
    results = [(out, torch.autograd.grad(out.square().sum(), leaves)) for out in (actual, expected)]
    torch.testing.assert_close(*results)


def test_2d_layers_equal_dense_convolutions():
    x = draw_sparse_tensor((7, 9))
    layers = (
        pt.SubMConv2d(3, 4, (1, 3)),
        pt.SparseConv2d(4, 5, 3, 2, 1),
        pt.SparseInverseConv2d(5, 2, 3),
    )
    network = pt.SparseSequential(*layers).double()
    submanifold, down, up = ((layer.weight.permute(3, 2, 0, 1), layer.bias) for layer in layers)
    mask, conv2d = get_mask(x), nn.functional.conv2d
    dense = conv2d(x.dense(), *submanifold, padding=(0, 1)) * mask
    dense = conv2d(dense, *down, 2, 1) * nn.functional.max_pool2d(mask, 3, 2, 1)
    dense = nn.functional.conv_transpose2d(dense, up[0].transpose(0, 1), up[1], 2, 1) * mask
    assert_same_values_and_gradients(network(x).dense(), dense, [x.features, *network.parameters()])


@pytest.mark.parametrize("axis_count", [2, 3])
def test_a_transposed_layer_equals_the_dense_one(axis_count):
    x = draw_sparse_tensor((3, 4, 5)[:axis_count])
    attrs = {"stride": 3, "padding": 1, "dilation": 2, "output_padding": 1}
    layer = getattr(pt, f"SparseConvTranspose{axis_count}d")(3, 2, 2, bias=False, **attrs).double()
    weight = layer.weight.movedim((-2, -1), (0, 1))
    dense = getattr(nn.functional, f"conv_transpose{axis_count}d")(x.dense(), weight, **attrs)
    assert_same_values_and_gradients(layer(x).dense(), dense, [x.features, layer.weight])


@pytest.mark.parametrize("axis_count", [2, 3])
@pytest.mark.parametrize("mode", ["Max", "Avg"])
def test_a_pooling_layer_reduces_the_present_sites(axis_count, mode):
    x = draw_sparse_tensor((4, 6, 5)[:axis_count])
    pool, mask = getattr(nn, f"{mode}Pool{axis_count}d")(2), get_mask(x)
    if mode == "Max":
        dense = pool(x.dense() - 100 * (1 - mask)) * pool(mask)
    else:
        dense = pool(x.dense()) / pool(mask).clamp(min=1e-3)
    actual = getattr(pt, f"Sparse{mode}Pool{axis_count}d")(2)(x).dense()
    assert_same_values_and_gradients(actual, dense, [x.features])


def test_an_inverse_layer_inverts_a_pooling_but_not_across_a_transposed_layer(x):
    pooled, inverse = pt.SparseMaxPool3d(2)(x), pt.SparseInverseConv3d(3, 3, 2)
    assert inverse(pooled).indices.equal(x.indices)
    with pytest.raises(InputError, match="no saved input sites"):
        inverse(pt.SparseConvTranspose3d(3, 3, 2, 2)(pooled))


def test_repeated_sites_require_allow_duplicates():
    indices = torch.tensor([[0, 0, 0], [0, 0, 0], [0, 0, 1]])
    x = pt.SparseTensor(torch.tensor([[1.0], [2], [4]]), indices, (1, 2))
    with pytest.raises(InputError, match="each site once"):
        pt.SubMConv2d(1, 1, (1, 3))(x)
    layer = pt.SubMConv2d(1, 1, (1, 3), bias=False, allow_duplicates=True)
    layer.load_state_dict({"weight": torch.tensor([1.0, 10, 100]).view(1, 3, 1, 1)})
    assert layer(x).features.flatten().tolist() == [410, 420, 41]
    assert x.dense().flatten().tolist() == [3, 4]
    down = pt.SparseConv2d(1, 1, (1, 2), 2, allow_duplicates=True)
    up = pt.SparseInverseConv2d(1, 1, (1, 2), allow_duplicates=True)
    first, second, _ = up(down(x)).features
    assert first == second


def test_a_layer_refuses_sites_of_another_dimension(x):
    with pytest.raises(InputError, match="spatial_shape is"):
        pt.SparseMaxPool2d(2)(x)
    with pytest.raises(InputError, match="indices has 4 columns"):
        pt.SubMConv2d(3, 3, 3)(x)
