import numpy as np
import pytest
from numpy.testing import assert_allclose

from pointserve import ops
from tests.operators.workloads.weighted_gather import create_deformable_arguments
from tests.peers.remote import in_peer_process

pytestmark = pytest.mark.peers


@in_peer_process
def attend_with_mmcv(grad_out, value, spatial_shapes, sampling_locations, attention_weights, **_):
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch as attend

    leaves = [leaf.requires_grad_() for leaf in (value, sampling_locations, attention_weights)]
    out = attend(value, spatial_shapes, sampling_locations, attention_weights)
    out.backward(grad_out)
    return out, [leaf.grad for leaf in leaves]


@pytest.mark.parametrize("channel_count", [3, 32])
def test_attention_and_its_gradients_agree_with_mmcv(backend, rng, channel_count):
    locations = rng.uniform(-0.2, 1.2, (2, 50, 2, 3, 4, 2))
    calls = create_deformable_arguments(
        locations, lambda *shape: rng.normal(size=shape), channel_count
    )
    _, out_shape, arguments = next(calls)
    grad_out = rng.normal(size=out_shape)
    out, gradients = attend_with_mmcv(grad_out, **arguments)
    assert_allclose(
        ops.multi_scale_deformable_attn(**arguments, backend=backend).out, out, atol=1e-10
    )
    result = ops.multi_scale_deformable_attn_grad(grad_out, **arguments, backend=backend)
    for actual, expected in zip(result, gradients, strict=True):
        assert_allclose(actual, expected, atol=1e-10 * np.abs(expected).max())
