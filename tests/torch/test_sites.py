import copy
import gc
import io
import tracemalloc
import weakref

import pytest
import torch

import pointserve.torch as pt
from pointserve import InputError
from pointserve.operators.sparse_conv import primitives
from tests.support.memory import measure_memory

WEIGHT = torch.ones(3, 3, 3, 1, 1)
FEATURES = torch.tensor([[1.0], [2.0]])
DOWN = {"stride": 2, "padding": 1}


@pytest.fixture(params=[torch.int32, torch.int64])
def indices(request):
    return torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2]], dtype=request.param)


def has_match_stage(result):
    return any(stage.name == "match" for stage in result.tiling.stages)


def test_calls_on_sites_share_kernel_maps(indices):
    sites = pt.Sites(indices)
    assert [has_match_stage(pt.subm_conv3d(FEATURES, sites, WEIGHT)) for _ in range(2)] == [
        True,
        False,
    ]
    coarse = pt.sparse_conv3d(FEATURES, sites, WEIGHT, spatial_shape=8, **DOWN)
    submanifold = [pt.subm_conv3d(coarse.features, coarse.indices, WEIGHT) for _ in range(2)]
    fine = pt.sparse_inverse_conv3d(coarse.features, coarse.indices, sites, WEIGHT, **DOWN)
    assert list(map(has_match_stage, [coarse, *submanifold, fine])) == [True, True, False, False]
    assert fine.features.tolist() == [[16], [12]]


def test_nothing_is_cached_on_a_plain_tensor(indices):
    pt.subm_conv3d(FEATURES, pt.Sites(indices), WEIGHT)
    assert all(has_match_stage(pt.subm_conv3d(FEATURES, indices, WEIGHT)) for _ in range(2))


def test_backward_builds_no_kernel_map(indices, monkeypatch):
    features = FEATURES.clone().requires_grad_()
    out = pt.sparse_conv3d(features, indices, WEIGHT, spatial_shape=8, **DOWN).features
    monkeypatch.setattr(primitives, "build_kernel_map", None)
    out.sum().backward()
    assert features.grad.tolist() == [[8], [4]]


@pytest.mark.parametrize("get_alias", [lambda t: t, lambda t: t.data, lambda t: t.numpy()])
def test_an_in_place_write_affects_the_next_call_and_not_an_earlier_backward(indices, get_alias):
    sites, features = pt.Sites(indices), FEATURES.clone().requires_grad_()
    before = pt.subm_conv3d(features, sites, WEIGHT).features
    get_alias(indices)[1, 3] = 5
    assert pt.subm_conv3d(features, sites, WEIGHT).features.tolist() == [[1], [2]]
    before.sum().backward()
    assert features.grad.tolist() == [[2], [2]]
    get_alias(indices)[1, 3] = 1
    with pytest.raises(InputError, match="each site once"):
        pt.subm_conv3d(features, sites, WEIGHT)


def test_changing_the_sites_of_a_result_changes_no_other_result(indices):
    sites = pt.Sites(indices)
    first, second = (pt.sparse_conv3d(FEATURES, sites, WEIGHT, spatial_shape=8) for _ in range(2))
    expected = first.indices.clone()
    first.indices += 1
    third = pt.sparse_conv3d(FEATURES, sites, WEIGHT, spatial_shape=8)
    assert second.indices.equal(expected)
    assert third.indices.equal(expected)


def test_kernel_maps_are_freed_with_the_sites_and_the_graph(indices):
    sites = pt.Sites(indices)
    coarse = pt.sparse_conv3d(FEATURES.clone().requires_grad_(), sites, WEIGHT, spatial_shape=8)
    coarse.features.sum().backward()
    references = weakref.ref(sites.prepared), weakref.ref(coarse.indices.prepared)
    gc.disable()
    try:
        del sites, coarse
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_sites_are_used_saved_and_copied_as_a_tensor(indices):
    sites = pt.Sites(indices)
    pt.subm_conv3d(FEATURES, sites, WEIGHT)
    assert type(sites[:, 1:] + 1) is torch.Tensor
    file = io.BytesIO()
    torch.save(sites, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).equal(indices)
    assert copy.deepcopy(sites).add_(1).equal(sites + 1)


def test_a_kernel_map_is_freed_with_its_output_sites(indices):
    fine, coarse = pt.Sites(indices), pt.Sites(indices.clone())
    pt.sparse_inverse_conv3d(FEATURES, coarse, fine, WEIGHT, **DOWN)
    reference, nbytes_with_map = weakref.ref(coarse.prepared), fine.prepared.nbytes
    del coarse
    assert reference() is None
    assert fine.prepared.nbytes < nbytes_with_map


def test_an_input_tensor_keeps_only_the_maps_of_its_own_level():
    indices = (torch.rand(1, 32, 32, 32) < 0.05).nonzero().int()
    levels = [[pt.SubMConv3d(1, 1, 3), pt.SparseConv3d(1, 1, 3, 2, 1)] for _ in range(3)]
    network = pt.SparseSequential(*(layer for level in levels for layer in level))

    def measure_retained_bytes(layers):
        x = pt.SparseTensor(torch.ones(len(indices), 1), indices, (32, 32, 32))
        with measure_memory():
            layers(x).features.sum().backward()
            return tracemalloc.get_traced_memory()[0]

    measure_retained_bytes(network)  # Loads the kernels.
    assert measure_retained_bytes(network) < 1.2 * measure_retained_bytes(network[:1])
