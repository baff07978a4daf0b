from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck

import pointserve.torch as pt
from pointserve import ops
from pointserve.core.tensors import Role
from pointserve.operators import OPERATORS

rng = np.random.default_rng(0)


def draw_floats(*shape):
    return torch.from_numpy(rng.standard_normal(shape))


def draw_indices(high, *shape):
    """Return indices that include -1, which every operator skips."""
    return torch.from_numpy(rng.integers(-1, high, shape))


def draw_sites(count, side):
    return torch.from_numpy(rng.permutation(np.argwhere(np.ones((2, side, side, side))))[:count])


def generate_cases():
    """Yield (operator name, differentiable inputs, other arguments)."""
    for reduction in "sum", "mean", "max":
        yield (
            "dynamic_scatter",
            {"feats": draw_floats(30, 2)},
            {"coors": draw_indices(2, 30, 3), "reduce_type": reduction},
        )
    layouts = [
        ((9,), (9,), 0),
        ((9, 2), (9,), 0),
        ((2, 5, 2), (5,), 1),
        ((2, 5), (5,), -1),
        ((2, 5, 2), (2, 5), -2),
        ((5, 2, 2), (5, 2), 0),
        ((2, 5, 2), (2, 5, 1), 1),
    ]
    for shape, index_shape, dim in layouts:
        arguments = {"index": draw_indices(3, *index_shape), "dim": dim, "dim_size": 4}
        for name in "scatter_mean", "scatter_add", "scatter_max":
            yield name, {"src": draw_floats(*shape)}, arguments
        for name in "scatter_mean", "scatter_add":
            out = draw_floats(
                *(4 if axis == dim % len(shape) else n for axis, n in enumerate(shape))
            )
            yield name, {"src": draw_floats(*shape), "out": out}, arguments
    rois = torch.tensor([[0, 0, -1, 3, 2, 2, 0.5], [0.5, 0, -1, 2, 2, 2, -1]])
    for mode, max_points in ("max", None), ("max", 3), ("avg", None), ("avg", 3):
        arguments = {"rois": rois, "pts": draw_floats(40, 3), "out_size": (2, 1, 2), "mode": mode}
        yield (
            "roiaware_pool3d",
            {"pts_feature": draw_floats(40, 2)},
            arguments | {"max_pts_per_voxel": max_points},
        )
    for kernel, dilation in ((3, 3, 3), 1), ((1, 3, 3), (1, 1, 2)):
        differentiable = {
            "features": draw_floats(20, 2),
            "weight": draw_floats(*kernel, 2, 3),
            "bias": draw_floats(3),
        }
        arguments = {"indices": draw_sites(20, 4), "dilation": dilation}
        strided = arguments | {"stride": (1, 2, 2), "padding": (0, 1, 1)}
        yield "subm_conv3d", differentiable, arguments
        yield "sparse_conv3d", differentiable, strided | {"spatial_shape": 4}
        yield "sparse_inverse_conv3d", differentiable, strided | {"out_indices": draw_sites(40, 4)}


CASES = list(generate_cases())
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
each_operator = pytest.mark.parametrize(
    "case", {case[0]: case for case in CASES}.values(), ids=lambda case: case[0]
)


def get_output_name(name):
    return OPERATORS[name].backwards[0].output


def call_operator(case, *tensors, **options):
    name, inputs, arguments = case
    result = getattr(pt, name)(**dict(zip(inputs, tensors, strict=True)), **arguments, **options)
    return getattr(result, get_output_name(name))


def create_leaves(case, dtype=torch.float64):
    return [tensor.to(dtype, copy=True).requires_grad_() for tensor in case[1].values()]


def compute_gradients(case, tensors):
    out = call_operator(case, *tensors)
    weights = torch.linspace(-1, 2, out.numel()).reshape(out.shape)
    return torch.autograd.grad((out * weights).sum(), [t for t in tensors if t.requires_grad])


@each_case
def test_gradcheck(case, backend):
    assert all(grad.any() for grad in compute_gradients(case, create_leaves(case)))
    assert gradcheck(
        lambda *tensors: call_operator(case, *tensors, backend=backend), create_leaves(case)
    )


@each_case
def test_the_outputs_match_ops(case):
    name, inputs, arguments = case
    expected = getattr(ops, name)(**inputs, **arguments)
    result = getattr(pt, name)(**dict(zip(inputs, create_leaves(case), strict=True)), **arguments)
    assert type(result) is type(expected)
    assert result.outputs.keys() == expected.outputs.keys()
    for output, tensor in result.outputs.items():
        assert tensor.requires_grad == (output == get_output_name(name))
        np.testing.assert_array_equal(
            tensor.detach().numpy(), expected.outputs[output], strict=True
        )


@each_operator
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2), (torch.bfloat16, 1e-1)]
)
def test_low_precision_floats_keep_their_dtype(case, dtype, tolerance):
    assert call_operator(case, *create_leaves(case, dtype)).dtype == dtype
    # From the rounded values, since rounding can change an argmax.
    expected_gradients = compute_gradients(
        case, [t.detach().double().requires_grad_() for t in create_leaves(case, dtype)]
    )
    for grad, expected in zip(
        compute_gradients(case, create_leaves(case, dtype)), expected_gradients, strict=True
    ):
        torch.testing.assert_close(grad, expected.to(dtype), atol=tolerance, rtol=tolerance)


@each_operator
def test_each_input_can_be_the_only_one_that_requires_a_gradient(case):
    for input_index, expected in enumerate(compute_gradients(case, create_leaves(case))):
        tensors = [t.requires_grad_(n == input_index) for n, t in enumerate(create_leaves(case))]
        torch.testing.assert_close(compute_gradients(case, tensors), (expected,))


@each_operator
def test_the_output_can_be_requested_alone_and_modified_in_place(case):
    tensors = create_leaves(case)
    selected = call_operator(case, *tensors, outputs=[get_output_name(case[0])]).relu_().sum()
    complete = call_operator(case, *tensors).relu().sum()
    torch.testing.assert_close(
        torch.autograd.grad(selected, tensors), torch.autograd.grad(complete, tensors)
    )


def test_an_empty_cloud_has_empty_gradients():
    feats, weight = (
        torch.zeros(0, 4, requires_grad=True),
        torch.ones(3, 3, 3, 4, 2, requires_grad=True),
    )
    voxels = pt.dynamic_scatter(feats, torch.zeros(0, 4, dtype=torch.int64))
    coarse = pt.sparse_conv3d(voxels.voxel_feats, voxels.voxel_coors, weight, spatial_shape=8)
    coarse.features.sum().backward()
    assert feats.grad.shape == (0, 4)
    assert not weight.grad.any()


def test_a_tie_gives_the_whole_gradient_to_the_lowest_row():
    feats = torch.ones(3, 1, requires_grad=True)
    voxels = pt.dynamic_scatter(feats, [[0, 0, 0]] * 3, return_argmax=True)
    voxels.voxel_feats.sum().backward()
    assert (voxels.argmax.tolist(), feats.grad.tolist()) == ([[0]], [[1], [0], [0]])


def test_backward_reads_the_converted_copy_of_an_int64_index():
    src, index = draw_floats(3).requires_grad_(), torch.tensor([0, 0, 1])
    out = pt.scatter_mean(src, index).out
    index.zero_()
    out.sum().backward()
    assert src.grad.tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize("tensor_name", ["index", "count"])
def test_changing_a_tensor_that_backward_needs_is_an_error(tensor_name):
    index = torch.tensor([0, 0, 1], dtype=torch.int32)
    result = pt.scatter_mean(draw_floats(3).requires_grad_(), index)
    (index if tensor_name == "index" else result.count).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.out.sum().backward()


def test_changing_an_array_after_the_call_changes_no_gradient():
    src, index = draw_floats(3).requires_grad_(), np.array([0, 0, 1], np.int32)
    out = pt.scatter_mean(src, index).out
    index[:] = 1
    out.sum().backward()
    assert src.grad.tolist() == [0.5, 0.5, 1]


def test_second_derivatives_are_refused():
    src = draw_floats(3).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(pt.scatter_mean(src, [0, 0, 1]).out.sum(), src, create_graph=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_is_refused():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        pt.scatter_mean(forward_ad.make_dual(draw_floats(2), draw_floats(2)), [0, 0])


@pytest.mark.parametrize("name", ["boxes_iou_bev", "scatter_mean_grad"])
def test_an_output_without_a_gradient_raises_in_backward(name):
    request = OPERATORS[name].examples[0].build_request()
    tensors = {key: torch.from_numpy(array) for key, array in request.inputs.items()}
    first_name, first = next(iter(tensors.items()))
    result = getattr(pt, name)(**tensors | {first_name: first.requires_grad_()}, **request.attrs)
    [output] = [tensor for tensor in result if tensor.is_floating_point()]
    with pytest.raises(NotImplementedError, match=f"{name} has no gradient .* to {first_name};"):
        (first.sum() + output.sum()).backward()


@pytest.mark.parametrize("name", [name for name, op in OPERATORS.items() if not op.glue])
def test_no_feature_or_coordinate_output_is_silently_detached(name):
    operator = OPERATORS[name]
    for example in operator.examples:
        request = example.build_request()
        tensors = {key: torch.from_numpy(array) for key, array in request.inputs.items()}
        floats = [
            tensor.requires_grad_() for tensor in tensors.values() if tensor.is_floating_point()
        ]
        outputs = getattr(pt, name)(**tensors, **request.attrs, backend="numpy").outputs
        for spec in operator.outputs:
            if spec.name in outputs:
                is_constant = spec.role in (Role.INDEX, Role.COUNTS) or not floats
                assert outputs[spec.name].requires_grad != is_constant, spec.name


def test_an_input_that_the_backward_omits_raises(monkeypatch):
    [backward] = OPERATORS["scatter_add"].backwards
    monkeypatch.setattr(OPERATORS["scatter_add"], "backwards", [replace(backward, inputs=("src",))])
    out = pt.scatter_add(torch.ones(2), [0, 0], torch.ones(1, requires_grad=True)).out
    with pytest.raises(NotImplementedError, match="with respect to out"):
        out.backward()


def test_pooled_features_are_constant_in_the_boxes_and_points():
    rois = torch.tensor([[0.0, 0, -1, 2, 2, 2, 0]], requires_grad=True)
    points, features = torch.zeros(1, 3, requires_grad=True), torch.ones(1, 1, requires_grad=True)
    pt.roiaware_pool3d(rois, points, features, out_size=1).pooled.sum().backward()
    assert (rois.grad, points.grad, features.grad.item()) == (None, None, 1)
