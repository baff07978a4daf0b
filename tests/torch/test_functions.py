import inspect
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import pointserve.torch as pt
from pointserve import InputError, ops
from pointserve.operators import OPERATORS
from tests.support.memory import measure_memory

FUNCTIONS = [name for name, operator in OPERATORS.items() if not operator.glue]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_matches_ops(name):
    function = getattr(pt, name)
    assert inspect.signature(function) == inspect.signature(getattr(ops, name))
    for example in OPERATORS[name].examples:
        request = example.build_request()
        tensors = {key: torch.from_numpy(array) for key, array in request.inputs.items()}
        result, expected = function(**tensors, **request.attrs), ops.submit(request)
        assert result.outputs.keys() == expected.outputs.keys()
        assert result.backend == expected.backend
        assert result.timing.total_ms > 0
        assert result.tiling.cores >= 1
        for output, tensor in result.outputs.items():
            np.testing.assert_array_equal(tensor.numpy(), expected.outputs[output], strict=True)


def test_index_operators_accept_tensors_that_require_gradients():
    x = torch.tensor([[0.0, 0, 0, 7], [1, 0, 0, 7], [5, 0, 0, 7]], requires_grad=True)[:, :3]
    nearest = pt.knn(x, x, k=2)
    assert x[nearest.indices][:, 1, 0].tolist() == [1, 0, 1]
    assert not nearest.indices.requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_gradients(mode):
    layer = pt.SubMConv3d(1, 1, 3)
    with mode():
        x = pt.SparseTensor(torch.ones(1, 1), torch.zeros(1, 4, dtype=torch.int32), (1, 1, 1))
        assert not layer(layer(x)).features.requires_grad


def test_features_and_gradients_are_not_copied():
    def measure_allocations():
        src = torch.ones(2000, 500, requires_grad=True)
        with measure_memory() as get_peak:  # It traces NumPy's allocations, and not torch's.
            out = pt.scatter_mean(src, torch.arange(2000) % 2).out
            forward_peak = get_peak()
            out.backward(torch.ones(2, 500))
            return forward_peak / src.nbytes, tracemalloc.get_traced_memory()[0] / src.nbytes

    measure_allocations()
    forward_peak, gradient_size = measure_allocations()
    assert forward_peak < 0.5
    assert 1 <= gradient_size < 1.5


@pytest.mark.parametrize(
    ("src", "message"),
    [
        (torch.ones(2, device="meta"), r"src is on meta; expected a CPU tensor"),
        (torch.ones(2).to(torch.float8_e5m2), r"src has dtype torch.float8_e5m2; .* src\.float"),
        (torch.ones(2, dtype=torch.complex64), "src has dtype complex64"),
        (torch.ones(2).to_sparse(), r"src\.to_dense\(\)"),
    ],
)
def test_the_error_names_an_unsupported_tensor(src, message):
    with pytest.raises(InputError, match=message) as caught:
        pt.scatter_mean(src.requires_grad_(), [0, 0])
    assert caught.value.field == "src"


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index": [0, -2]}, r"index\[1\]"),
        ({"dim_sise": 1}, "did you mean 'dim_size'"),
        ({"outputs": ["out", "counts"]}, "did you mean 'count'"),
    ],
)
def test_errors_match_ops(requires_grad, change, message):
    with pytest.raises(InputError, match=message):
        pt.scatter_mean(torch.ones(2, requires_grad=requires_grad), **{"index": [0, 0]} | change)


def test_without_torch_the_import_error_gives_the_install_command():
    code = "import sys; sys.modules['torch'] = None; import pointserve.torch"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stderr.endswith("pip install torch\n")
