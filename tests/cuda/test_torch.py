"""`pointserve.torch` on CUDA tensors."""

import copy

import pytest
import torch

import pointserve.torch as pt
from pointserve import BackendError, InputError, ops
from pointserve.core.tensors import Role
from pointserve.kernels.triton.device import IS_INTERPRETED, TorchDevice
from pointserve.kernels.triton.launch import get_input_precision
from pointserve.operators import OPERATORS
from pointserve.torch.placement import use_gpu
from tests.cuda.backbone import create_backbone, create_input
from tests.cuda.harness import requires_gpu, use_gpu_tensors


@pytest.fixture
def forbid_downloads(monkeypatch):
    monkeypatch.setattr(TorchDevice, "download", lambda *_: pytest.fail("a copy to the host"))


def run_with_gradients(example, device):
    operator, request = example.operator, example.build_request()
    inputs = {name: torch.tensor(array, device=device) for name, array in request.inputs.items()}
    backward = operator.find_backward(operator.bind_attributes(request.attrs))
    tracked = (
        [inputs[n].requires_grad_() for n in backward.inputs if n in inputs] if backward else []
    )
    outputs = getattr(pt, operator.name)(**inputs, **request.attrs).outputs
    gradients = torch.autograd.grad(outputs[backward.output].sum(), tracked) if tracked else []
    return [*outputs.values(), *gradients]


@pytest.mark.usefixtures("forbid_downloads")
@pytest.mark.parametrize("name", [name for name, op in OPERATORS.items() if not op.glue])
def test_outputs_and_gradients_stay_on_the_gpu_and_match_the_cpu(name):
    for example in OPERATORS[name].examples[: 1 if IS_INTERPRETED else None]:
        with use_gpu_tensors() as device:
            actual = run_with_gradients(example, device)
        assert {tensor.device.type for tensor in actual} == {device}
        expected = run_with_gradients(example, "cpu")
        torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [name for name, op in OPERATORS.items() if not op.glue])
def test_half_precision_outputs_have_the_dtypes_of_the_cpu(name, dtype):
    operator = OPERATORS[name]
    request = operator.examples[0].build_request()
    inputs = {name: torch.tensor(array) for name, array in request.inputs.items()}
    for spec in operator.inputs:
        if spec.role is Role.FEATURES and spec.name in inputs:
            inputs[spec.name] = inputs[spec.name].to(dtype)
    expected = getattr(pt, name)(**inputs, **request.attrs).outputs
    with use_gpu_tensors() as device:
        inputs = {key: tensor.to(device) for key, tensor in inputs.items()}
        actual = getattr(pt, name)(**inputs, **request.attrs).outputs
    assert {k: v.dtype for k, v in actual.items()} == {k: v.dtype for k, v in expected.items()}


@requires_gpu
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(InputError, match="index is on cpu and src is on cuda:0") as refusal:
        pt.scatter_add(torch.ones(2, device="cuda"), torch.tensor([0, 1]))
    assert (refusal.value.field, refusal.value.code) == ("index", "bad_device")


def test_a_cpu_backend_refuses_cuda_tensors():
    with use_gpu_tensors() as device, pytest.raises(BackendError, match="only the cuda backend"):
        pt.scatter_add(torch.ones(2, device=device), [0, 1], backend="numpy")


@requires_gpu
def test_a_call_runs_after_the_pending_work_of_the_current_stream():
    src, index = torch.zeros(1000, device="cuda"), torch.zeros(1000, dtype=int, device="cuda")
    pt.scatter_add(src, index, dim_size=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert pt.scatter_add(src.fill_(1), index, dim_size=1).out.tolist() == [1000]


def run_training_step(model, device):
    output = model(create_input(3000, device)).features
    return [output, *torch.autograd.grad(output.float().square().sum(), list(model.parameters()))]


def compute_relative_error(actual, expected):
    return max(
        float((a.detach().cpu() - e.detach()).norm() / e.detach().norm())
        for a, e in zip(actual, expected, strict=True)
    )


@requires_gpu
def test_a_backbone_follows_the_precision_setting_and_autocast():
    model = create_backbone()
    expected, model = run_training_step(model, "cpu"), copy.deepcopy(model).cuda()
    exact = run_training_step(model, "cuda")
    assert compute_relative_error(exact, expected) < 1e-5
    assert all(map(torch.equal, exact, run_training_step(model, "cuda")))
    for dtype in torch.float16, torch.bfloat16:
        with torch.autocast("cuda", dtype):
            half = run_training_step(model, "cuda")
        assert half[0].dtype == dtype
        assert compute_relative_error(half, expected) < 0.1
    torch.set_float32_matmul_precision("high")
    assert 1e-5 < compute_relative_error(run_training_step(model, "cuda"), expected) < 0.05


@requires_gpu
def test_a_compiled_backbone_matches_eager():
    model = create_backbone().cuda()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(run_training_step(each, "cuda") for each in (compiled, model)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_output", [False, True])
def test_a_kernel_map_is_rebuilt_after_its_indices_change(mode, is_output):
    with use_gpu_tensors() as device, mode():
        sites = pt.Sites(torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]], device=device).int())
        features, weight = torch.ones(2, 1, device=device), torch.ones(1, 1, 3, 1, 1, device=device)
        if is_output:
            sites = pt.sparse_conv3d(features, sites, weight[:, :, :1], spatial_shape=8).indices
        assert pt.subm_conv3d(features, sites, weight).features.tolist() == [[2], [2]]
        sites[1, 3] = 5
        assert pt.subm_conv3d(features, sites, weight).features.tolist() == [[1], [1]]


def test_cpu_tensors_that_name_the_backend_get_cpu_tensors():
    def convolve(backend):
        x, weight = create_input(10, "cpu"), torch.ones(3, 3, 3, 4, 2, requires_grad=True)
        attrs = {"spatial_shape": x.spatial_shape, "stride": 2, "backend": backend}
        features, indices = pt.sparse_conv3d(x.features, x.indices, weight, **attrs)
        return features, indices, *torch.autograd.grad(features.sum(), weight)

    torch.testing.assert_close(convolve("cuda"), convolve("numpy"))


@pytest.mark.parametrize(("precision", "expected"), [("highest", False), ("high", True)])
def test_tf32_follows_the_matmul_precision(precision, expected):
    run = ops.engine.start_run()
    torch.set_float32_matmul_precision(precision)
    with use_gpu_tensors() as device, use_gpu(run, torch.device(device, 0), "auto"):
        assert (get_input_precision(run) == "tf32") == expected
