"""The torch_scatter drop-in, against literal values and torch's own reductions."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from pointserve.compat import torch_scatter
from tests.compat.scripts import run_script

REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
INDEX = tensor([0, 0, 0, 2, 2, 3])
INDPTR = tensor([0, 3, 3, 5, 6])


def create_source(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()


def reduce_each_group(function, src, dim):
    """Apply `function` to each group of `INDEX`. An empty group gives 0."""
    groups = src.split(INDPTR.diff().tolist(), dim)
    return torch.stack([function(g, dim) if g.numel() else g.sum(dim) for g in groups], dim)


def assert_same_values_and_gradients(actual, expected, src):
    assert_close(actual, expected)
    grad = torch.arange(expected.numel(), dtype=expected.dtype).view_as(expected)
    assert_close(torch.autograd.grad(actual, src, grad), torch.autograd.grad(expected, src, grad))


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("shape", "dim"), [((6,), 0), ((6, 3), 0), ((2, 6), 1), ((2, 6, 3), 1)])
def test_reductions_and_gradients_match_torch(reduce, shape, dim):
    src = create_source(*shape)
    expanded_index = torch_scatter.utils.broadcast(INDEX, src, dim)
    for actual in (
        torch_scatter.scatter(src, INDEX, dim, reduce=reduce),
        torch_scatter.scatter(src, expanded_index, dim - src.dim(), reduce=reduce),
        torch_scatter.scatter(src, expanded_index.contiguous(), dim, reduce=reduce),
        torch_scatter.segment_coo(src, INDEX[(None,) * dim], reduce=reduce),
        torch_scatter.segment_csr(src, INDPTR[(None,) * dim], reduce=reduce),
    ):
        expected = reduce_each_group(REDUCTIONS[reduce], src, dim)
        assert_same_values_and_gradients(actual, expected, src)


def test_dim_defaults_to_the_last_axis():
    assert torch_scatter.scatter_add(tensor([[1, 2], [3, 4]]), tensor([0, 0])).tolist() == [
        [3],
        [7],
    ]


def test_empty_group_has_the_source_size_as_its_int64_argmax():
    src = tensor([1.0, 3, 2, 5, 4, -1])
    expected = tensor([3.0, 0, 5, -1]), tensor([1, 6, 3, 5])
    assert_close(torch_scatter.scatter_max(src, INDEX), expected)
    assert_close(torch_scatter.segment_max_coo(src, INDEX), expected)
    assert_close(torch_scatter.segment_max_csr(src, INDPTR), expected)


@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_selection_skips_nan_and_the_opposite_infinity(reduce, sign):
    src = (sign * tensor([math.nan, 2, 1, -math.inf, math.nan, math.inf])).requires_grad_()
    values, argmax = getattr(torch_scatter, f"scatter_{reduce}")(src, INDEX)
    assert (sign * values).tolist() == [2, 0, 0, math.inf]
    assert argmax.tolist() == [1, 6, 6, 5]
    assert torch.autograd.grad(values, src, torch.ones(4))[0].tolist() == [0, 1, 0, 0, 0, 1]
    values = torch_scatter.segment_csr(src, INDPTR, reduce=reduce)
    assert (sign * values).tolist() == [2, 0, torch.finfo().min, math.inf]


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [("sum", [9, 3, 12, 9]), ("mean", [3, 3, 6, 9]), ("max", [3, 3, 5, 6]), ("min", [1, 3, 3, 3])],
)
def test_out_takes_part_in_a_scatter_and_is_modified(reduce, expected):
    out = torch.full((4,), 3.0)
    assert torch_scatter.scatter(torch.arange(1.0, 7), INDEX, out=out, reduce=reduce) is out
    assert out.tolist() == expected


def test_out_is_overwritten_by_segment_csr():
    out = torch.full((4,), 3.0)
    assert torch_scatter.segment_csr(torch.arange(1.0, 7), INDPTR, out) is out
    assert out.tolist() == [6, 0, 9, 6]


def test_gradient_flows_through_out():
    src, initial = create_source(6), create_source(4)
    out = initial * 2
    torch_scatter.scatter_mean(src, INDEX, out=out)
    out.sum().backward()
    assert src.grad.tolist() == pytest.approx([1 / 3] * 3 + [1 / 2] * 2 + [1])
    assert initial.grad.tolist() == pytest.approx([2 / 3, 2, 1, 2])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integer_mean_keeps_its_dtype_and_rounding(dtype):
    src = tensor([1, 2, 4, -1, -2, 7], dtype=dtype)
    assert_close(torch_scatter.scatter_mean(src, INDEX), tensor([2, 0, -2, 7], dtype=dtype))
    truncated = tensor([2, 0, -1, 7], dtype=dtype)
    assert_close(torch_scatter.segment_mean_coo(src, INDEX), truncated)
    assert_close(torch_scatter.segment_mean_csr(src, INDPTR), truncated)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_empty_source_gives_zeros(reduce):
    src, index = torch.empty(0, 2), tensor([], dtype=torch.long)
    assert torch_scatter.scatter(src, index, 0, reduce=reduce).shape == (0, 2)
    assert torch_scatter.scatter(src, index, 0, dim_size=1, reduce=reduce).tolist() == [[0, 0]]
    assert torch_scatter.segment_csr(src, index, reduce=reduce).shape == (0, 2)


def test_gathers_repeat_each_segment():
    src = create_source(2, 4, 3)
    assert_same_values_and_gradients(
        torch_scatter.gather_csr(src, INDPTR[None]), src[:, INDEX], src
    )
    assert_same_values_and_gradients(torch_scatter.gather_coo(src, INDEX[None]), src[:, INDEX], src)
    out = torch.full((4,), 9)
    torch_scatter.gather_csr(tensor([5]), tensor([1, 3]), out)
    assert out.tolist() == [9, 5, 5, 9]


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_matches_torch(name):
    src = create_source(6, 3)
    expected = torch.cat([getattr(torch, name)(group, 0) for group in src.split([3, 2, 1])])
    actual = getattr(torch_scatter, f"scatter_{name}")(src, INDEX, 0)
    assert_same_values_and_gradients(actual, expected, src)


def test_logsumexp_matches_torch():
    src = create_source(6, 3)
    expected = reduce_each_group(torch.logsumexp, src, 0)
    assert_same_values_and_gradients(torch_scatter.scatter_logsumexp(src, INDEX, 0), expected, src)
    out = tensor([0.0, -10])
    torch_scatter.scatter_logsumexp(tensor([0.0, 0]), tensor([0, 0]), out=out)
    assert_close(out, tensor([math.log(3), -10]))


def test_std_matches_literal_values():
    src = tensor([1.0, 2, 3, 0, 4, 7])
    assert_close(torch_scatter.scatter_std(src, INDEX), tensor([1, 0, 8**0.5, 0]))
    biased = torch_scatter.scatter_std(src, INDEX, unbiased=False)
    assert_close(biased, tensor([(2 / 3) ** 0.5, 0, 2, 0]))


def test_product_starts_from_one_or_from_out():
    src = tensor([2.0, 0, 3, 4, 5, 6], requires_grad=True)
    products = torch_scatter.scatter(src, INDEX, reduce="mul")
    assert products.tolist() == [0, 1, 20, 6]
    assert torch.autograd.grad(products.sum(), src)[0].tolist() == [0, 6, 0, 5, 4, 1]
    out = torch.full((4,), 2)
    assert torch_scatter.scatter_mul(src.detach().long(), INDEX, out=out) is out
    assert out.tolist() == [0, 2, 40, 12]


def test_unsupported_arguments_are_refused():
    src = torch.ones(6)
    with pytest.raises(ValueError, match="reduce is 'mul'"):
        torch_scatter.segment_coo(src, INDEX, reduce="mul")
    with pytest.raises(ValueError, match="reduce is 'median'"):
        torch_scatter.segment_csr(src, INDPTR, reduce="median")
    with pytest.raises(ValueError, match="indptr must be non-decreasing"):
        torch_scatter.segment_csr(src[None], tensor([[0, 4, 2]]))
    with pytest.raises(ValueError, match=r"out has shape \[2, 4\]"):
        torch_scatter.segment_csr(src, INDPTR, torch.zeros(2, 4))
    with pytest.raises(ValueError, match="needs floating point"):
        torch_scatter.scatter_softmax(INDEX, INDEX)


def test_importing_a_submodule_keeps_the_function_of_the_same_name(tmp_path):
    source = """
        import torch_cluster, torch_scatter
        from torch_cluster.knn import knn
        from torch_scatter.composite import scatter_softmax
        from torch_scatter.scatter import scatter
        from torch_scatter.utils import broadcast
        print(torch_scatter.scatter is scatter, torch_cluster.knn is knn)
    """
    assert run_script(tmp_path, source) == "True True\n"
