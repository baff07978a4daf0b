from pathlib import Path

import pytest
import torch
from torch import nn

import pointserve.torch as pt
from pointserve import InputError

FIXTURES = Path(__file__).with_name("fixtures")
SPCONV = torch.load(FIXTURES / "spconv_2.3.8.pt")

# The networks of fixtures/generate_spconv.py.
NETWORKS = {
    "pointwise": lambda: [pt.SubMConv3d(3, 8, 1)],
    "pointwise_regular": lambda: [pt.SparseConv3d(3, 3, 1)],
    "pointwise_strided": lambda: [pt.SparseConv3d(3, 2, 1, 2)],
    "equal_sizes": lambda: [pt.SubMConv3d(3, 3, 3)],
    "encoder_decoder": lambda: [
        pt.SparseConv3d(3, 2, (3, 2, 1), 2),
        pt.SparseInverseConv3d(2, 4, (3, 2, 1)),
    ],
}


def build_input(fixture):
    return pt.SparseTensor(fixture["features"], fixture["indices"], (4, 4, 4), 1)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_converted_spconv_checkpoint_gives_the_output_of_spconv(name):
    network = pt.SparseSequential(*NETWORKS[name]())
    converted = pt.convert_state_dict(network, SPCONV[name]["state_dict"], source="spconv")
    network.load_state_dict(converted)
    torch.testing.assert_close(network(build_input(SPCONV)).dense(), SPCONV[name]["output"])


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", NETWORKS)
def test_an_unconverted_spconv_checkpoint_is_refused(name, strict):
    network = pt.SparseSequential(*NETWORKS[name]())
    with pytest.raises(RuntimeError, match=r"0\.weight .*convert_state_dict"):
        network.load_state_dict(SPCONV[name]["state_dict"], strict=strict)


def test_a_checkpoint_of_the_first_release_loads():
    fixture = torch.load(FIXTURES / "pointserve_0.1.0.pt")
    network = pt.SparseSequential(
        pt.SubMConv3d(3, 3, 3),
        pt.SparseConv3d(3, 2, 2, 2),
        pt.SubMConv3d(2, 4, 1),
        pt.SparseInverseConv3d(4, 1, 2, bias=False),
    )
    network.load_state_dict(fixture["state_dict"])
    torch.testing.assert_close(network(build_input(fixture)).features, fixture["output"])


@pytest.mark.parametrize("channel_counts", [(3, 4), (4, 3)])
def test_any_other_convolution_determines_the_layout_of_an_ambiguous_weight(channel_counts):
    source, target = (
        nn.ModuleList(nn.Sequential(pt.SubMConv3d(3, count, 3)) for count in channel_counts)
        for _ in range(2)
    )
    target.load_state_dict(dict(source.state_dict()))  # A plain dict has no metadata.
    torch.testing.assert_close(target.state_dict(), source.state_dict())
    with pytest.raises(RuntimeError, match="does not record"):
        pt.SubMConv3d(3, 3, 3).load_state_dict(dict(pt.SubMConv3d(3, 3, 3).state_dict()))


def test_an_ambiguous_weight_loads_if_its_layout_is_recorded_or_stated():
    source, recorded, stated = (pt.SubMConv3d(3, 3, 3) for _ in range(3))
    recorded.load_state_dict(source.state_dict())
    unmarked = dict(source.state_dict())
    stated.load_state_dict(pt.convert_state_dict(stated, unmarked, source="pointserve"))
    assert recorded.weight.equal(source.weight)
    assert stated.weight.equal(source.weight)


def test_converting_a_weight_that_is_not_in_the_source_layout_is_refused():
    layer = pt.SubMConv3d(2, 4, 1)
    with pytest.raises(InputError, match=r"expected spconv's \[4, 1, 1, 1, 2\]"):
        pt.convert_state_dict(layer, layer.state_dict(), source="spconv")
