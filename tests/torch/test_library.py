"""Every operator as a `torch.library` operator, on its declaration's examples."""

import pytest
import torch
from torch.autograd import gradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import pointserve.torch as pt
from pointserve import InputError
from pointserve.operators import OPERATORS
from pointserve.torch.registry import remove_aliases

FUNCTIONS = [name for name, operator in OPERATORS.items() if not operator.glue]
DIFFERENTIABLE = [name for name in FUNCTIONS if OPERATORS[name].backwards]


def build_arguments(example, dtype=torch.float64):
    """Return the example's tensors and attributes, and its backward or None."""
    request, operator = example.build_request(float_type=float), example.operator
    tensors = {name: torch.from_numpy(array) for name, array in request.inputs.items()}
    tensors = {n: t.to(dtype) if t.is_floating_point() else t for n, t in tensors.items()}
    return tensors, request.attrs, operator.find_backward(operator.bind_attributes(request.attrs))


def run_opcheck(name, tensors, attrs, **options):
    arguments = tuple(map(tensors.get, OPERATORS[name].input_names))
    overload = getattr(torch.ops.pointserve, name).default
    report = torch.library.opcheck(overload, arguments, attrs, **options)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_opcheck_without_gradients(name):
    first, *others = OPERATORS[name].examples
    run_opcheck(name, *build_arguments(first, torch.bfloat16)[:2])
    for example in others:
        tensors, attrs, _ = build_arguments(example, torch.float16)
        run_opcheck(name, tensors, attrs, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradcheck_and_opcheck_with_gradients(name):
    torch.manual_seed(0)
    untested = list(OPERATORS[name].backwards)
    for example in OPERATORS[name].examples:
        tensors, attrs, backward = build_arguments(example)
        if backward is None:
            continue
        # The noise breaks the examples' ties, at which there is no derivative.
        leaves = {
            key: (tensor + torch.empty_like(tensor).uniform_(0.001, 0.01)).requires_grad_()
            for key, tensor in tensors.items()
            if key in backward.inputs
        }

        def compute_output(*values, arguments=tensors | attrs, keys=leaves, key=backward.output):
            changes = dict(zip(keys, values, strict=True))
            return getattr(pt, name)(**arguments | changes).outputs[key]

        assert gradcheck(compute_output, tuple(leaves.values()))
        if any(other is backward for other in untested):
            untested = [other for other in untested if other is not backward]
            # opcheck adds the outputs in place, which fails if the first is an integer tensor.
            is_first = backward.output == OPERATORS[name].output_names[0]
            options = {} if is_first else {"outputs": backward.output}
            run_opcheck(name, tensors | leaves, attrs | options)
    assert untested == []


def test_a_trace_records_the_operator_instead_of_its_result():
    def scatter(src, index):
        return pt.scatter_add(2 * src, index).out

    index = torch.tensor([0, 1])
    traced = make_fx(scatter)(torch.tensor([1.0, 2]), index)
    assert traced(torch.tensor([10.0, 20]), index).tolist() == [20, 40]


def test_a_dispatch_mode_sees_the_forward_and_backward_operators():
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.extend([func.name()] * (func.namespace == "pointserve"))
            return func(*args, **kwargs or {})

    src = torch.ones(2, requires_grad=True)
    with Recorder():
        pt.scatter_mean(src, [0, 0]).out.sum().backward()
    assert names == ["pointserve::scatter_mean", "pointserve::scatter_mean_backward"]
    assert src.grad.tolist() == [0.5, 0.5]


def test_an_operator_returns_the_requested_outputs_and_raises_input_errors():
    out, argmax = torch.ops.pointserve.scatter_max(
        torch.ones(2), torch.tensor([0, 0]), outputs="out"
    )
    assert (out.tolist(), argmax) == ([1], None)
    with pytest.raises(InputError, match=r"index\[1\]"):
        torch.ops.pointserve.scatter_max(torch.ones(2), torch.tensor([0, -2]))


def test_only_aliased_or_strided_outputs_are_copied():
    source, fresh = torch.arange(8.0), torch.ones(2)
    outputs = [torch.from_numpy(source.numpy()[4:]), fresh, fresh, torch.ones(2, 3).T]
    results = remove_aliases(outputs, [source])
    assert [a is b for a, b in zip(results, outputs, strict=True)] == [False, True, False, False]
    torch.testing.assert_close(results, outputs)
