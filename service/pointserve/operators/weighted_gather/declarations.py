"""Camera to BEV, and interpolation

Each of these is a weighted sum of rows. The two deformable operators **sample** a map of H x W rows
at (u, v) bilinearly: with px = u * W - 0.5 and py = v * H - 0.5, the sample adds the four rows
start + y * W + x around (px, py). A corner outside the map adds nothing. Unless -1 < px < W and
-1 < py < H, the sample and its gradients are 0, also for NaN. Their sums run in the features' type.
"""

from typing import Annotated, Any

from pointserve.core.arrays import Array
from pointserve.core.attributes import Size
from pointserve.core.backward import BackwardContext, Gradients
from pointserve.core.operator import Operator, OutputShapes, Plan, declare_operator
from pointserve.core.results import Result
from pointserve.core.run import NOT_REQUESTED, Run
from pointserve.core.shapes import check_shape
from pointserve.core.tensors import Features, Index
from pointserve.operators.weighted_gather.layouts import (
    bind_aggregation,
    bind_attention,
    bind_interpolation,
    bind_pooling,
    compute_term_gradients,
)
from pointserve.operators.weighted_gather.primitives.terms import sum_terms

AttentionValue = Annotated[Features, "B S M C"]
AttentionLocations = Annotated[Features, "B Q M L P 2"]
AttentionWeights = Annotated[Features, "B Q M L P"]


class Attention(Result):
    out: Annotated[Features, "B Q M*C"]


@declare_operator()
def multi_scale_deformable_attn(
    run: Run,
    value: AttentionValue,
    spatial_shapes: Annotated[Index, "L 2"],
    level_start_index: Annotated[Index, "L"],
    sampling_locations: AttentionLocations,
    attention_weights: AttentionWeights,
) -> Plan[Attention]:
    """Add weighted samples from the levels of a feature pyramid, for each query and head.

    Level l is the map of `spatial_shapes[l]` = (H, W) rows from `level_start_index[l]` on, and a
    location is (u, v). out[b, q, m * C + c] is the sum over l and p of weight times sample. No
    softmax is applied.
    """
    attention = bind_attention(
        run, value, spatial_shapes, level_start_index, sampling_locations, attention_weights
    )
    return lambda: Attention(attention.compute_output())


@multi_scale_deformable_attn.register_shapes
def _infer_attention_shapes(value: Array, attention_weights: Array, **_: Any) -> OutputShapes:
    return {"out": (*attention_weights.shape[:2], value.shape[2] * value.shape[3])}


class AttentionGrad(Result):
    grad_value: AttentionValue
    grad_sampling_locations: AttentionLocations
    grad_attention_weights: AttentionWeights


@declare_operator()
def multi_scale_deformable_attn_grad(
    run: Run,
    grad_out: Annotated[Features, "B Q M*C"],
    value: AttentionValue,
    spatial_shapes: Annotated[Index, "L 2"],
    level_start_index: Annotated[Index, "L"],
    sampling_locations: AttentionLocations,
    attention_weights: AttentionWeights,
) -> Plan[AttentionGrad]:
    """Compute the gradients of `multi_scale_deformable_attn`."""
    attention = bind_attention(
        run, value, spatial_shapes, level_start_index, sampling_locations, attention_weights
    )
    attention.check_grad_out(grad_out)
    names = multi_scale_deformable_attn_grad.output_names
    return lambda: AttentionGrad(*attention.compute_gradients(grad_out, names))


AggregationFeat = Annotated[Features, "B S C"]
AggregationLocations = Annotated[Features, "B A P K 2"]
AggregationWeights = Annotated[Features, "B A P K L G"]


class Aggregation(Result):
    out: Annotated[Features, "B A C"]


@declare_operator()
def deformable_aggregation(
    run: Run,
    feat: AggregationFeat,
    spatial_shapes: Annotated[Index, "K L 2"],
    scale_start_index: Annotated[Index, "K L"],
    sampling_locations: AggregationLocations,
    weights: AggregationWeights,
) -> Plan[Aggregation]:
    """Add weighted samples from K cameras' feature pyramids, for each anchor, as Sparse4D does.

    G must divide C, and channel c takes the weights of group c // (C / G). out[b, a, c] is the sum
    over p, k and l of weight times sample. A location counts only if 0 < u, v < 1.
    """
    aggregation = bind_aggregation(
        run, feat, spatial_shapes, scale_start_index, sampling_locations, weights
    )
    return lambda: Aggregation(aggregation.compute_output())


class AggregationGrad(Result):
    grad_feat: AggregationFeat
    grad_sampling_locations: AggregationLocations
    grad_weights: AggregationWeights


@declare_operator()
def deformable_aggregation_grad(
    run: Run,
    grad_out: Annotated[Features, "B A C"],
    feat: AggregationFeat,
    spatial_shapes: Annotated[Index, "K L 2"],
    scale_start_index: Annotated[Index, "K L"],
    sampling_locations: AggregationLocations,
    weights: AggregationWeights,
) -> Plan[AggregationGrad]:
    """Compute the gradients of `deformable_aggregation`."""
    aggregation = bind_aggregation(
        run, feat, spatial_shapes, scale_start_index, sampling_locations, weights
    )
    names = deformable_aggregation_grad.output_names
    return lambda: AggregationGrad(*aggregation.compute_gradients(grad_out, names))


Ranks = Annotated[Index, "N"]
Depth = Annotated[Features, "D"]


class BevPool(Result):
    out: Annotated[Features, "num_cells C"]


@declare_operator()
def bev_pool(
    run: Run,
    feat: Annotated[Features, "F C"],
    ranks_bev: Ranks,
    depth: Depth | None = None,
    ranks_depth: Ranks | None = None,
    ranks_feat: Ranks | None = None,
    *,
    num_cells: Size,
) -> Plan[BevPool]:
    """Add image features, weighted by depth, into BEV cells.

    out[ranks_bev[i]] += depth[ranks_depth[i]] * feat[ranks_feat[i]]. Absent ranks are i, an absent
    depth is 1, and a rank of -1 skips i. The ranks may be in any order; sorted by `ranks_bev` is
    fastest. No [N, C] product is allocated.
    """
    terms = bind_pooling(run, feat, ranks_bev, depth, ranks_depth, ranks_feat, num_cells)
    return lambda: BevPool(sum_terms(run, feat, terms, num_cells))


class BevPoolGrad(Result):
    grad_feat: Annotated[Features, "F C"]
    grad_depth: Depth | None


@declare_operator()
def bev_pool_grad(
    run: Run,
    grad_out: Annotated[Features, "num_cells C"],
    feat: Annotated[Features, "F C"],
    ranks_bev: Ranks,
    depth: Depth | None = None,
    ranks_depth: Ranks | None = None,
    ranks_feat: Ranks | None = None,
    *,
    num_cells: Size | None = None,
) -> Plan[BevPoolGrad]:
    """Compute the gradients of `bev_pool`. `grad_depth` is produced only if `depth` is given."""
    if num_cells is not None:
        check_shape("grad_out", grad_out, (num_cells, feat.shape[1]), "with num_cells rows")
    terms = bind_pooling(run, feat, ranks_bev, depth, ranks_depth, ranks_feat, len(grad_out))
    names = bev_pool_grad.output_names
    return lambda: BevPoolGrad(*compute_term_gradients(run, feat, terms, grad_out, names))


@bev_pool_grad.register_shapes
def _infer_bev_pool_grad_shapes(depth: Array | None, **_: Any) -> OutputShapes:
    return {"grad_depth": None if depth is None else depth.shape}


class Interpolation(Result):
    out: Annotated[Features, "M C"]


@declare_operator()
def three_interpolate(
    run: Run,
    features: Annotated[Features, "N C"],
    indices: Annotated[Index, "M k"],
    weights: Annotated[Features, "M k"],
) -> Plan[Interpolation]:
    """Interpolate features: out[m] is the sum over j of weights[m, j] * features[indices[m, j]].

    k may be any size, and an index of -1 is skipped.
    """
    terms = bind_interpolation(run, features, indices, weights)
    return lambda: Interpolation(sum_terms(run, features, terms, len(indices)))


class InterpolationGrad(Result):
    grad_features: Annotated[Features, "N C"]
    grad_weights: Annotated[Features, "M k"]


@declare_operator()
def three_interpolate_grad(
    run: Run,
    grad_out: Annotated[Features, "M C"],
    features: Annotated[Features, "N C"],
    indices: Annotated[Index, "M k"],
    weights: Annotated[Features, "M k"],
) -> Plan[InterpolationGrad]:
    """Compute the gradients of `three_interpolate`."""
    terms = bind_interpolation(run, features, indices, weights)

    def compute_outputs() -> InterpolationGrad:
        names = three_interpolate_grad.output_names
        grad_features, flat = compute_term_gradients(run, features, terms, grad_out, names)
        grad_weights = NOT_REQUESTED if flat is None else flat.reshape(weights.shape)
        return InterpolationGrad(grad_features, grad_weights)

    return compute_outputs


def _register_gradient(forward: Operator, gradient: Operator) -> None:
    """`gradient` takes `grad_out` and the inputs of `forward`, and returns `grad_<input>`."""

    @forward.register_backward(
        output="out",
        inputs=tuple(name.removeprefix("grad_") for name in gradient.output_names),
        saved_inputs=tuple(forward.input_names),
    )
    def compute_input_gradients(context: BackwardContext) -> Gradients:
        outputs = [f"grad_{name}" for name in context.requested_inputs]
        result = context.call(gradient, outputs, grad_out=context.grad_output, **context.saved)
        return {name: getattr(result, f"grad_{name}") for name in context.requested_inputs}


_register_gradient(multi_scale_deformable_attn, multi_scale_deformable_attn_grad)
_register_gradient(deformable_aggregation, deformable_aggregation_grad)
_register_gradient(bev_pool, bev_pool_grad)
_register_gradient(three_interpolate, three_interpolate_grad)
