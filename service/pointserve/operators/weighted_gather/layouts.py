"""The arguments of each operator, checked and expressed as `Samples` or as `Terms`."""

from collections.abc import Sequence

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.constraints import require_index, require_range
from pointserve.core.errors import InputError, LimitError
from pointserve.core.run import NOT_REQUESTED, Run
from pointserve.core.shapes import check_shape
from pointserve.operators.grouping.primitives import reduce_groups
from pointserve.operators.weighted_gather.primitives.bilinear import (
    Samples,
    compute_sample_gradients,
    require_maps_within,
    sum_samples,
)
from pointserve.operators.weighted_gather.primitives.terms import (
    Terms,
    compute_term_products,
    sum_terms,
)

# From an operator's [B,A,P,K,L,G] to the [B,Q,G,K,L,P] of `Samples`. It is its own inverse.
_AGGREGATION_AXES = (0, 1, 5, 3, 4, 2)


class DeformableSum:
    """Deformable attention or aggregation. `axes` permutes its axes to those of `Samples`."""

    def __init__(
        self, run: Run, inputs: Sequence[Array], value: Array, samples: Samples, axes: Sequence[int]
    ) -> None:
        self.run, self.inputs, self.value, self.samples, self.axes = (
            run,
            inputs,
            value,
            samples,
            axes,
        )
        batch_size, query_count, group_count = samples.weights.shape[:3]
        self.grouped_shape = (batch_size, query_count, group_count, value.shape[3])
        self.output_shape = (batch_size, query_count, group_count * value.shape[3])

    def compute_output(self) -> Array:
        return sum_samples(self.run, self.value, self.samples).reshape(self.output_shape)

    def check_grad_out(self, grad_out: Array) -> None:
        check_shape("grad_out", grad_out, self.output_shape, "like the operator's output")

    def compute_gradients(self, grad_out: Array, names: Sequence[str]) -> list[Array]:
        """Return the gradients of the value, the locations and the weights, which have `names`."""
        for_value, *for_samples = map(self.run.is_requested, names)
        grad_out = grad_out.reshape(self.grouped_shape)
        value, locations, weights = compute_sample_gradients(
            self.run, self.value, self.samples, grad_out, for_value, any(for_samples)
        )
        if any(for_samples):
            locations, weights = locations.transpose((*self.axes, 6)), weights.transpose(self.axes)
        return [
            NOT_REQUESTED if gradient is None else gradient.reshape(source.shape)
            for gradient, source in zip((value, locations, weights), self.inputs, strict=True)
        ]


def _require_maps(run: Run, name: str, starts: Array, shapes: Array, row_count: int) -> None:
    require_range(run, "spatial_shapes", shapes, 0, INT32_MAX, "a height or width of 0 or more")
    require_maps_within(run, name, starts, shapes, row_count)


def bind_attention(
    run: Run, value: Array, shapes: Array, starts: Array, locations: Array, weights: Array
) -> DeformableSum:
    _require_maps(run, "level_start_index", starts, shapes, value.shape[1])
    samples = Samples(
        shapes[None], starts[None], locations[:, :, :, None], weights[:, :, :, None], False
    )
    return DeformableSum(run, (value, locations, weights), value, samples, range(6))


def bind_aggregation(
    run: Run, feat: Array, shapes: Array, starts: Array, locations: Array, weights: Array
) -> DeformableSum:
    (batch_size, row_count, channel_count), group_count = feat.shape, weights.shape[5]
    if not group_count or channel_count % group_count:
        detail = f"weights has {group_count} groups; expected a divisor of C = {channel_count}"
        raise InputError(detail, field="weights", code="bad_shape")
    _require_maps(run, "scale_start_index", starts, shapes, row_count)
    value = feat.reshape(batch_size, row_count, group_count, channel_count // group_count)
    shared_locations = locations[:, :, :, :, None, None].transpose((*_AGGREGATION_AXES, 6))
    samples = Samples(shapes, starts, shared_locations, weights.transpose(_AGGREGATION_AXES), True)
    return DeformableSum(run, (feat, locations, weights), value, samples, _AGGREGATION_AXES)


def bind_pooling(
    run: Run,
    feat: Array,
    ranks_bev: Array,
    depth: Array | None,
    ranks_depth: Array | None,
    ranks_feat: Array | None,
    cell_count: int,
) -> Terms:
    term_count = len(ranks_bev)
    require_index(run, "ranks_bev", ranks_bev, cell_count)
    if depth is None and ranks_depth is not None:
        raise InputError("ranks_depth is given without depth", field="depth", code="missing")
    for name, values, ranks in ("depth", depth, ranks_depth), ("feat", feat, ranks_feat):
        if values is not None and ranks is not None:
            require_index(run, f"ranks_{name}", ranks, len(values))
        elif values is not None:
            reason = f"one row per entry of ranks_bev, since ranks_{name} is absent"
            check_shape(name, values, (term_count, *values.shape[1:]), reason)
    source, weight_index = (1 if ranks is None else ranks for ranks in (ranks_feat, ranks_depth))
    return Terms(term_count, source, ranks_bev, depth, weight_index)


def bind_interpolation(run: Run, features: Array, indices: Array, weights: Array) -> Terms:
    if indices.size > INT32_MAX:
        raise LimitError(f"indices has {indices.size:,} elements; the limit is {INT32_MAX:,}")
    require_index(run, "indices", indices, len(features))
    target_divisor = max(indices.shape[1], 1)
    return Terms(indices.size, indices.reshape(-1), target_divisor, weights.reshape(-1), 1)


def compute_term_gradients(
    run: Run, values: Array, terms: Terms, grad_out: Array, names: Sequence[str]
) -> tuple[Array, Array]:
    """Return the gradients of `values` and of the terms' weights, which have `names`."""
    grad_values = grad_weights = NOT_REQUESTED
    if run.is_requested(names[0]):
        grad_values = sum_terms(run, grad_out, terms.transpose(), len(values))
    if run.is_requested(names[1]) and terms.weights is not None:
        grad_weights = compute_term_products(run, values, terms, grad_out)
        if not isinstance(terms.weight_index, int):
            products, weight_count = grad_weights[:, None], len(terms.weights)
            sums = reduce_groups(run, products, terms.weight_index, weight_count, "sum").values
            grad_weights = sums.reshape(-1)
    return grad_values, grad_weights
