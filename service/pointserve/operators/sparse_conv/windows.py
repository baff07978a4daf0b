"""The plans that list the input rows in each output's window: pooling and the rulebook.

They build no kernel map, so their cost follows the connected pairs, not the number of taps.
"""

from typing import Literal

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.errors import LimitError
from pointserve.core.run import Run
from pointserve.operators.glue.primitives import apply_binary_operation
from pointserve.operators.grouping.primitives import (
    ReducedGroups,
    add_at_argmax,
    compute_group_sizes,
    reduce_groups,
)
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.convolution import check_grad_out, check_grid
from pointserve.operators.sparse_conv.geometry import Geometry, PerAxis
from pointserve.operators.sparse_conv.primitives import Pairs
from pointserve.operators.sparse_conv.sites import Sites

PoolMode = Literal["max", "avg"]


class Windows:
    """Checks the sites and their grid when constructed, and computes on request."""

    def __init__(
        self,
        run: Run,
        indices: Sites,
        spatial_shape: PerAxis,
        geometry: Geometry,
        allow_duplicates: bool,
    ) -> None:
        if not allow_duplicates:
            indices.require_distinct(run, "indices")
        self.run, self.indices, self.geometry = run, indices, geometry
        self.out_shape = geometry.compute_output_shape(check_grid(run, indices, spatial_shape))
        pair_count = len(indices) * geometry.count_max_outputs(self.out_shape)
        check_count("pairs of an input and an output", pair_count)

    def compute_rulebook(self) -> tuple[Sites, Array, Array]:
        outputs, pairs = self._list_pairs(as_slots=True)
        slot_count = len(self.indices) * self.geometry.tap_count
        return outputs, *primitives.list_slots(self.run, pairs, len(outputs), slot_count)

    def pool_features(self, features: Array, mode: PoolMode) -> tuple[Array, Sites]:
        outputs, pairs = self._list_pairs(as_slots=False)
        return self._reduce_windows(features, pairs, len(outputs), mode).values, outputs

    def compute_pool_gradient(self, grad_out: Array, features: Array, mode: PoolMode) -> Array:
        run, (outputs, pairs) = self.run, self._list_pairs(as_slots=False)
        check_grad_out(run, grad_out, (len(outputs), features.shape[1]))
        if mode == "max":
            argmax = self._reduce_windows(features, pairs, len(outputs), mode, True).argmax
            assert argmax is not None
            gradient = add_at_argmax(run, grad_out[None], argmax[None], len(features))
            return gradient.reshape(features.shape)
        sizes = compute_group_sizes(run, pairs.output_index, len(outputs))
        scaled = apply_binary_operation(
            run, "divide", grad_out, sizes[:, None], grad_out.shape, grad_out.dtype
        )
        return reduce_groups(
            run, scaled, pairs.sources, len(features), "sum", row_index=pairs.output_index
        ).values

    def _list_pairs(self, as_slots: bool) -> tuple[Sites, Pairs]:
        indices, sorted_sites, pairs = primitives.list_pairs(
            self.run, self.indices.array, self.geometry, self.out_shape, as_slots
        )
        return Sites.from_sorted(indices, sorted_sites, self.out_shape), pairs

    def _reduce_windows(
        self,
        features: Array,
        pairs: Pairs,
        output_count: int,
        mode: PoolMode,
        with_argmax: bool = False,
    ) -> ReducedGroups:
        return reduce_groups(
            self.run,
            features,
            pairs.output_index,
            output_count,
            "max" if mode == "max" else "mean",
            row_index=pairs.sources,
            with_argmax=with_argmax,
        )


def check_count(description: str, count: int) -> None:
    """Raise LimitError if int32 cannot index `count` items."""
    if count > INT32_MAX:
        raise LimitError(f"the call has up to {count:,} {description}; the limit is {INT32_MAX:,}")
