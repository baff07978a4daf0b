"""Functions and layers under `torch.compile`, `torch.export` and autocast."""

import io

import pytest
import torch
from torch import nn

import pointserve.torch as pt
from pointserve import InputError
from pointserve.operators.sparse_conv import primitives

SPATIAL_SHAPE = (7, 8, 9)


@pytest.fixture(autouse=True)
def reset_state():
    torch.manual_seed(0)
    torch.compiler.reset()


class Residual(pt.SparseModule):
    def __init__(self, *layers):
        super().__init__()
        self.body = pt.SparseSequential(*layers)

    def forward(self, x):
        return x + self.body(x)


def build_sparse_network():
    """Return a network that needs three kernel maps."""
    return pt.SparseSequential(
        nn.Linear(3, 4),
        pt.SubMConv3d(4, 4, 3),
        Residual(
            pt.SparseConv3d(4, 4, 3, 2, 1, bias=False),
            nn.BatchNorm1d(4),
            nn.Tanh(),
            Residual(pt.SubMConv3d(4, 4, 3), pt.SubMConv3d(4, 4, 3)),
            pt.SparseInverseConv3d(4, 4, 3),
        ),
        pt.SubMConv3d(4, 4, 3),
        nn.Linear(4, 2),
    )


def draw_sparse_tensor(density=0.2):
    indices = (torch.rand(2, *SPATIAL_SHAPE) < density).nonzero()
    indices = indices[torch.randperm(len(indices))]
    return pt.SparseTensor(torch.randn(len(indices), 3), indices, SPATIAL_SHAPE)


def build_2d_network():
    return pt.SparseSequential(
        nn.Linear(3, 4),
        pt.SubMConv2d(4, 4, 3, allow_duplicates=True),
        pt.SparseAvgPool2d(2, allow_duplicates=True),
        pt.SparseMaxPool2d(2),
        pt.SparseInverseConv2d(4, 4, 2),
        pt.SparseConvTranspose2d(4, 2, 3, 2),
    )


def draw_repeated_sites(count):
    indices = nn.functional.pad(torch.randint(8, (count, 2)), (1, 0)).repeat(2, 1)
    return pt.SparseTensor(torch.randn(2 * count, 3), indices, (8, 8))


class Detector(nn.Module):
    """From points to a dense grid, with two data-dependent sizes in between."""

    def __init__(self):
        super().__init__()
        self.encoder, self.scatter = nn.Linear(3, 4), pt.DynamicScatter("max")
        self.backbone = pt.SparseSequential(pt.SubMConv3d(4, 4, 3), pt.SparseConv3d(4, 2, 2, 2))

    def forward(self, points):
        grid = {"voxel_size": (0.125,) * 3, "coors_range": (0, 0, 0, 1, 1, 1)}
        coors = pt.dynamic_voxelize(points, 0, **grid).coors
        features, indices = self.scatter(self.encoder(points), coors)
        return self.backbone(pt.SparseTensor(features, indices, (8, 8, 8), 1)).dense()


class PointNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(3, 4)
        self.scatters = nn.ModuleList([pt.ScatterAdd(), pt.ScatterMean(), pt.ScatterMax()])
        self.pool = pt.RoIAwarePool3d(2, mode="avg")

    def forward(self, points):
        features, edges = self.encoder(points), pt.radius(points, points, r=0.3).edges
        outputs = [f(features[edges[1]], edges[0], points.shape[0]) for f in self.scatters]
        box = points.new_tensor([[0.5, 0.5, 0, 1, 1, 1, 0]])
        return self.pool(box, points, sum(outputs))


def run_both_passes(model, x):
    output = model(x)
    output = output.features if isinstance(output, pt.SparseTensor) else output
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(output.float().square().mean(), list(parameters.values()))
    names = [name.removeprefix("_orig_mod.") for name in parameters]
    return output.float(), dict(zip(names, gradients, strict=True))


def compile_fullgraph(model, backend="aot_eager", **options):
    return torch.compile(model, fullgraph=True, backend=backend, **options)


@pytest.fixture(params=["sparse", "sparse_2d", "detector", "points"])
def model_and_inputs(request):
    """A model, and two inputs of different sizes."""
    if request.param == "sparse":
        return build_sparse_network(), [draw_sparse_tensor(0.2), draw_sparse_tensor(0.1)]
    if request.param == "sparse_2d":
        return build_2d_network(), [draw_repeated_sites(40), draw_repeated_sites(25)]
    model = Detector() if request.param == "detector" else PointNetwork()
    return model, [torch.rand(100, 3), torch.rand(60, 3)]


@pytest.fixture
def kernel_map_builds(monkeypatch):
    builds, build = [], primitives.build_kernel_map
    monkeypatch.setattr(primitives, "build_kernel_map", lambda *a: builds.append(1) or build(*a))
    return builds


def test_compile_matches_eager(model_and_inputs):
    model, inputs = model_and_inputs
    compiled = compile_fullgraph(model, dynamic=True)
    for x in inputs:
        torch.testing.assert_close(run_both_passes(compiled, x), run_both_passes(model, x))


def test_inductor_matches_eager():
    model, points = Detector(), torch.rand(100, 3)
    compiled = compile_fullgraph(model, "inductor")
    torch.testing.assert_close(run_both_passes(compiled, points), run_both_passes(model, points))


def test_export_matches_eager_on_another_input_after_a_save(model_and_inputs):
    model, (example, x) = model_and_inputs
    rows = {0: torch.export.Dim.DYNAMIC}
    shapes = [rows, rows, []] if isinstance(x, pt.SparseTensor) else rows
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=[shapes]), file)
    exported = torch.export.load(io.BytesIO(file.getvalue())).module()
    torch.testing.assert_close(run_both_passes(exported, x), run_both_passes(model, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_close_to_float32(model_and_inputs, dtype):
    model, (x, _) = model_and_inputs
    expected = run_both_passes(model, x)
    with torch.autocast("cpu", dtype):
        actual = run_both_passes(model, x)
    assert not actual[0].equal(expected[0])
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.05)


def test_autocast_under_compile_matches_eager():
    model, x = build_sparse_network(), draw_sparse_tensor()
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (run_both_passes(m, x) for m in (compile_fullgraph(model), model))
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("mode", ["compile", "export"])
def test_a_graph_builds_each_kernel_map_once(mode, kernel_map_builds):
    model, x = build_sparse_network(), draw_sparse_tensor()
    traced = (
        compile_fullgraph(model) if mode == "compile" else torch.export.export(model, (x,)).module()
    )
    for pass_count in 1, 2:
        run_both_passes(traced, x)
        assert len(kernel_map_builds) == 3 * pass_count


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_a_graph_shares_a_kernel_map_until_the_indices_change(grad_mode, kernel_map_builds):
    def convolve(features, indices):
        indices, weight = indices.clone(), torch.ones(3, 3, 3, 1, 1)
        features = pt.subm_conv3d(features, indices, weight).features
        features = pt.subm_conv3d(features, indices, weight).features
        indices.mul_(2)
        return pt.subm_conv3d(features, indices, weight).features

    with grad_mode():
        output = compile_fullgraph(convolve)(
            torch.ones(2, 1), torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]])
        )
    assert (output.tolist(), len(kernel_map_builds)) == ([[4], [4]], 2)


def test_a_compiled_encoder_can_precede_an_eager_decoder():
    down, up, x = (
        pt.SparseConv3d(3, 4, 3, 2, 1),
        pt.SparseInverseConv3d(4, 2, 3),
        draw_sparse_tensor(),
    )
    torch.testing.assert_close(up(compile_fullgraph(down)(x)).dense(), up(down(x)).dense())


def test_compile_without_fullgraph_matches_eager():
    model, points = Detector(), torch.rand(100, 3)
    compiled = torch.compile(model, backend="aot_eager")
    torch.testing.assert_close(run_both_passes(compiled, points), run_both_passes(model, points))


def test_a_compiled_convolution_checks_its_sites():
    layer = compile_fullgraph(pt.SubMConv3d(1, 1, 3))
    with pytest.raises(InputError, match="each site once"):
        layer(pt.SparseTensor(torch.ones(2, 1), torch.zeros(2, 4, dtype=torch.int32), (1, 1, 1)))


def test_a_compiled_missing_gradient_raises_only_if_the_loss_depends_on_it():
    compute = compile_fullgraph(lambda x: (2 * x, pt.boxes_iou_bev(x, x).iou))
    boxes = torch.rand(4, 7, requires_grad=True)
    compute(boxes)[0].sum().backward()
    assert boxes.grad.eq(2).all()
    with pytest.raises(NotImplementedError, match="boxes_iou_bev has no gradient of iou"):
        compute(boxes)[1].sum().backward()
