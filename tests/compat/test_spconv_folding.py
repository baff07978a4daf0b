"""`SparseSequential` folds an inference batch norm into its convolution, if nothing observes it."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

from pointserve.compat import spconv as spconv1
from pointserve.compat.spconv import pytorch as spconv
from tests.compat.test_spconv import create_tensor


def create_norm(channel_count=6, **options):
    norm = nn.BatchNorm1d(channel_count, **options)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 2)
    return norm


def run_model(model, x):
    """Return the output features without gradients, and how often a batch norm ran."""
    with torch.no_grad(), mock.patch.object(functional, "batch_norm", wraps=functional.batch_norm):
        return model(x).features, functional.batch_norm.call_count


@pytest.fixture
def model():
    torch.manual_seed(0)
    return spconv.SparseSequential(spconv.SubMConv3d(4, 6, 3), create_norm(), nn.ReLU()).eval()


@pytest.mark.parametrize("library", [spconv, spconv1], ids=["2.x", "1.x"])
@pytest.mark.parametrize("is_affine", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_folded_layers_equal_separate_layers(library, is_affine, has_bias):
    torch.manual_seed(0)
    model = library.SparseSequential(
        *(library.SubMConv3d(4, 6, 3, bias=has_bias), create_norm(affine=is_affine), nn.ReLU()),
        *(library.SparseConv3d(6, 6, 3, 2, bias=has_bias, indice_key="down"), create_norm()),
        *(library.SparseInverseConv3d(6, 6, 3, "down", bias=has_bias), create_norm(), nn.Tanh()),
    ).eval()
    x = create_tensor(library=library)
    state = [tensor.clone() for tensor in (x.features, *model.state_dict().values())]
    actual, norm_call_count = run_model(model, x)
    assert norm_call_count == 0
    torch.testing.assert_close(actual, model(x).features)
    torch.testing.assert_close([x.features, *model.state_dict().values()], state, rtol=0, atol=0)


def test_folding_reads_the_current_parameters(model):
    x = create_tensor()
    before, _ = run_model(model, x)
    model[0].weight.data *= 20
    model[1].running_mean.data -= 1
    after, _ = run_model(model, x)
    assert not after.equal(before)
    torch.testing.assert_close(after, model(x).features)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_on_any_layer_is_called(model, index, register):
    hook = mock.Mock(return_value=None)
    getattr(model[index], register)(hook)
    assert run_model(model, create_tensor())[1] == (index < 2)
    hook.assert_called_once()


def test_a_global_hook_is_called_for_every_layer(model):
    hook = mock.Mock(return_value=None)
    with nn.modules.module.register_module_forward_hook(hook):
        run_model(model, create_tensor())
    assert [call.args[0] for call in hook.call_args_list] == [*model, model]


@pytest.mark.parametrize("index", range(3))
def test_a_replaced_forward_method_is_called(model, index):
    model[index].forward = forward = mock.Mock(wraps=model[index].forward)
    run_model(model, create_tensor())
    forward.assert_called_once()


def test_a_norm_that_uses_batch_statistics_is_not_folded(model):
    assert run_model(model.train(), create_tensor())[1] == 1
    model.add_module("1", create_norm(track_running_stats=False))
    assert run_model(model.eval(), create_tensor())[1] == 1
