"""Sparse convolution"""

import math
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from pointserve.core.arrays import Array
from pointserve.core.attributes import Positive, Size
from pointserve.core.backward import BackwardContext, Gradients
from pointserve.core.comparison import Comparison
from pointserve.core.constraints import require_ascending, require_index, require_range
from pointserve.core.operator import Operator, OutputShapes, Plan, declare_operator
from pointserve.core.results import Result
from pointserve.core.run import Run
from pointserve.core.shapes import check_shape
from pointserve.core.tensors import Features, Index, Role
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.convolution import (
    InverseConvolution,
    Operands,
    StridedConvolution,
    SubmanifoldConvolution,
    TransposedConvolution,
)
from pointserve.operators.sparse_conv.geometry import Geometry, PerAxis
from pointserve.operators.sparse_conv.sites import Sites
from pointserve.operators.sparse_conv.windows import PoolMode, Windows, check_count

SiteIndex = Annotated[Sites, Role.INDEX]
# [k0,k1,k2,Cin,Cout], or [k0,k1,Cin,Cout] for 2-D sites.
Weight = Annotated[Features, "..."]
Bias = Annotated[Features, "0+"]
# One number for all spatial axes, or one for each.
SizePerAxis = Size | Annotated[tuple[Size, ...], Meta(min_length=2, max_length=3)]
PositivePerAxis = Positive | Annotated[tuple[Positive, ...], Meta(min_length=2, max_length=3)]

_COMPARE_BY_SITE = Comparison("sparse_conv.compare_sparse_conv3d", "indices", ("features",))


class SparseRulebook(Result):
    out_indices: Annotated[SiteIndex, "M 3|4"]
    unique_indices_offset: Annotated[Index, "M+1"]
    sorted_idx_to_former_indices: Annotated[Index, "N*K"]


@declare_operator(
    comparison=Comparison(
        "sparse_conv.compare_sparse_conv3d_rulebook", "out_indices", ("unique_indices_offset",)
    )
)
def sparse_conv3d_rulebook(
    run: Run,
    indices: Annotated[SiteIndex, "N 3|4"],
    *,
    spatial_shape: PositivePerAxis,
    kernel_size: PositivePerAxis,
    stride: PositivePerAxis = 1,
    padding: SizePerAxis = 0,
    dilation: PositivePerAxis = 1,
    allow_duplicates: bool = False,
) -> Plan[SparseRulebook]:
    """List the outputs of a strided convolution, and the (site, tap) slots that each reads.

    Slot i*K + t is row i through tap t. `sorted_idx_to_former_indices` lists the slots grouped by
    output row, the unused slots first, ascending within a group. `unique_indices_offset` holds the
    groups' boundaries, so its entry 0 is the number of unused slots.
    """
    geometry = Geometry.from_attributes(kernel_size, stride, padding, dilation, indices.axis_count)
    windows = Windows(run, indices, spatial_shape, geometry, allow_duplicates)
    check_count("slots", max(len(indices), 1) * geometry.tap_count)
    return lambda: SparseRulebook(*windows.compute_rulebook())


@sparse_conv3d_rulebook.register_shapes
def _infer_rulebook_shapes(indices: Array, kernel_size: PerAxis, **_: Any) -> OutputShapes:
    row_count, column_count = indices.shape
    slot_count = row_count * _count_taps(kernel_size, column_count - 1)
    return {"out_indices": ["M", column_count], "sorted_idx_to_former_indices": [slot_count]}


def _count_taps(kernel_size: PerAxis, axis_count: int) -> int:
    return math.prod((kernel_size,) * axis_count if isinstance(kernel_size, int) else kernel_size)


class Img2col(Result):
    img2col: Annotated[Features, "N K*C"]


@declare_operator()
def sparse_inverse_conv3d_img2col(
    run: Run,
    features: Annotated[Features, "M C"],
    unique_indices_offset: Annotated[Index, "M+1"],
    sorted_idx_to_former_indices: Annotated[Index, "N*K"],
    *,
    kernel_size: PositivePerAxis,
) -> Plan[Img2col]:
    """Copy coarse features to the slots of a rulebook.

    Row m of `features` is copied to each slot of group m in a zeroed [N*K, C] buffer, which is
    returned as [N, K*C]. A slot that is used twice is refused. For 2-D sites, give
    `kernel_size` as two numbers.
    """
    ends, slots = unique_indices_offset, sorted_idx_to_former_indices
    ends_name, slots_name = "unique_indices_offset", "sorted_idx_to_former_indices"
    tap_count = _count_taps(kernel_size, 3)
    site_count = len(slots) // tap_count
    reason = f"a multiple of the kernel's {tap_count} taps"
    check_shape(slots_name, slots, (site_count * tap_count,), reason)
    check_shape(ends_name, ends, (len(features) + 1,), "one more than features has rows")
    require_range(run, ends_name, ends, 0, len(slots))
    require_ascending(run, ends_name, ends)
    require_index(run, slots_name, slots, len(slots))
    primitives.require_distinct_slots(run, slots_name, slots, ends)

    def compute_outputs() -> Img2col:
        shape = (site_count, tap_count * features.shape[1])
        run.check_allocation(shape, features.dtype)
        return Img2col(primitives.scatter_to_slots(run, features, ends, slots).reshape(shape))

    return compute_outputs


@sparse_inverse_conv3d_img2col.register_shapes
def _infer_img2col_shapes(
    features: Array, sorted_idx_to_former_indices: Array, kernel_size: PerAxis, **_: Any
) -> OutputShapes:
    tap_count = _count_taps(kernel_size, 3)
    site_count = sorted_idx_to_former_indices.shape[0] // tap_count
    return {"img2col": [site_count, tap_count * features.shape[1]]}


class SparseConv(Result):
    features: Annotated[Features, "M Cout"]
    indices: Annotated[SiteIndex, "M 3|4"]


class SparseFeatures(Result):
    features: Annotated[Features, "N Cout"]


class SparseConvGrad(Result):
    grad_features: Annotated[Features, "rows Cin"]
    grad_weight: Weight
    grad_bias: Annotated[Features, "Cout"]


@declare_operator(comparison=_COMPARE_BY_SITE)
def sparse_conv3d(
    run: Run,
    features: Annotated[Features, "N C"],
    indices: Annotated[SiteIndex, "N 3|4"],
    weight: Weight,
    bias: Bias | None = None,
    *,
    spatial_shape: PositivePerAxis,
    stride: PositivePerAxis = 1,
    padding: SizePerAxis = 0,
    dilation: PositivePerAxis = 1,
    allow_duplicates: bool = False,
) -> Plan[SparseConv]:
    """Compute a dense convolution at the sites that some input reaches, in ascending order.

    `weight` is [k0,k1,k2,Cin,Cout], or [k0,k1,Cin,Cout] for 2-D sites. With `allow_duplicates`,
    the rows of a repeated site are added.
    """
    operands = Operands(features, indices, weight, bias, allow_duplicates)
    convolution = StridedConvolution(run, operands, spatial_shape, stride, padding, dilation)
    return lambda: SparseConv(convolution.compute_output(), convolution.outputs.sites)


@declare_operator()
def sparse_conv3d_grad(
    run: Run,
    grad_out: Annotated[Features, "M Cout"],
    features: Annotated[Features, "N C"],
    indices: Annotated[SiteIndex, "N 3|4"],
    weight: Weight,
    *,
    spatial_shape: PositivePerAxis,
    stride: PositivePerAxis = 1,
    padding: SizePerAxis = 0,
    dilation: PositivePerAxis = 1,
    allow_duplicates: bool = False,
) -> Plan[SparseConvGrad]:
    """Compute the gradients of `sparse_conv3d` that `outputs` requests."""
    operands = Operands(features, indices, weight, None, allow_duplicates)
    convolution = StridedConvolution(run, operands, spatial_shape, stride, padding, dilation)
    return lambda: SparseConvGrad(*convolution.compute_gradients(grad_out))


@declare_operator()
def subm_conv3d(
    run: Run,
    features: Annotated[Features, "N C"],
    indices: Annotated[SiteIndex, "N 3|4"],
    weight: Weight,
    bias: Bias | None = None,
    *,
    dilation: PositivePerAxis = 1,
    allow_duplicates: bool = False,
) -> Plan[SparseFeatures]:
    """Compute a submanifold convolution, whose outputs are at the input sites, in their order.

    Site c gets `bias` plus, for each tap d, the features at c + (d - k // 2) * dilation times
    weight[d]. `weight` is as in `sparse_conv3d`, and odd on every kernel axis. With
    `allow_duplicates`, the center tap reads a row's own features, and every other tap reads the
    lowest row of a site.
    """
    operands = Operands(features, indices, weight, bias, allow_duplicates)
    convolution = SubmanifoldConvolution(run, operands, dilation)
    return lambda: SparseFeatures(convolution.compute_output())


@declare_operator()
def subm_conv3d_grad(
    run: Run,
    grad_out: Annotated[Features, "N Cout"],
    features: Annotated[Features, "N C"],
    indices: Annotated[SiteIndex, "N 3|4"],
    weight: Weight,
    *,
    dilation: PositivePerAxis = 1,
    allow_duplicates: bool = False,
) -> Plan[SparseConvGrad]:
    """Compute the gradients of `subm_conv3d` that `outputs` requests."""
    operands = Operands(features, indices, weight, None, allow_duplicates)
    convolution = SubmanifoldConvolution(run, operands, dilation)
    return lambda: SparseConvGrad(*convolution.compute_gradients(grad_out))


@declare_operator()
def sparse_inverse_conv3d(
    run: Run,
    features: Annotated[Features, "M C"],
    indices: Annotated[SiteIndex, "M 3|4"],
    out_indices: Annotated[SiteIndex, "N 3|4"],
    weight: Weight,
    bias: Bias | None = None,
    *,
    stride: PositivePerAxis,
    padding: SizePerAxis,
    dilation: PositivePerAxis = 1,
    allow_duplicates: bool = False,
) -> Plan[SparseFeatures]:
    """Convolve from the coarse sites of a strided convolution back to its fine sites.

    `features` are at the coarse `indices`, and `out_indices` are the fine sites, in output order.
    Each gets `bias` plus features[m] @ weight[t] for every tap t through which it reaches a coarse
    site m. That equals a dense transposed convolution at those sites. `weight` is as in
    `sparse_conv3d`. With `allow_duplicates`, the rows of a repeated coarse site are added, and
    every repeat of a fine site gets its result.
    """
    operands = Operands(features, indices, weight, bias, allow_duplicates)
    convolution = InverseConvolution(run, operands, out_indices, stride, padding, dilation)
    return lambda: SparseFeatures(convolution.compute_output())


@declare_operator()
def sparse_inverse_conv3d_grad(
    run: Run,
    grad_out: Annotated[Features, "N Cout"],
    features: Annotated[Features, "M C"],
    indices: Annotated[SiteIndex, "M 3|4"],
    out_indices: Annotated[SiteIndex, "N 3|4"],
    weight: Weight,
    *,
    stride: PositivePerAxis,
    padding: SizePerAxis,
    dilation: PositivePerAxis = 1,
    allow_duplicates: bool = False,
) -> Plan[SparseConvGrad]:
    """Compute the gradients of `sparse_inverse_conv3d` that `outputs` requests."""
    operands = Operands(features, indices, weight, None, allow_duplicates)
    convolution = InverseConvolution(run, operands, out_indices, stride, padding, dilation)
    return lambda: SparseConvGrad(*convolution.compute_gradients(grad_out))


@declare_operator(comparison=_COMPARE_BY_SITE)
def sparse_conv_transpose3d(
    run: Run,
    features: Annotated[Features, "N C"],
    indices: Annotated[SiteIndex, "N 3|4"],
    weight: Weight,
    bias: Bias | None = None,
    *,
    spatial_shape: PositivePerAxis,
    stride: PositivePerAxis = 1,
    padding: SizePerAxis = 0,
    dilation: PositivePerAxis = 1,
    output_padding: SizePerAxis = 0,
    allow_duplicates: bool = False,
) -> Plan[SparseConv]:
    """Compute a dense transposed convolution at the sites that some input reaches, ascending.

    This is `sparse_inverse_conv3d` at every site c * stride - padding + d * dilation inside the
    output grid. On each axis, that grid has (spatial_shape - 1) * stride - 2 * padding +
    dilation * (k - 1) + 1 + output_padding cells.
    """
    operands = Operands(features, indices, weight, bias, allow_duplicates)
    convolution = TransposedConvolution(
        run, operands, spatial_shape, stride, padding, dilation, output_padding
    )
    return lambda: SparseConv(convolution.compute_output(), convolution.outputs.sites)


@declare_operator()
def sparse_conv_transpose3d_grad(
    run: Run,
    grad_out: Annotated[Features, "M Cout"],
    features: Annotated[Features, "N C"],
    indices: Annotated[SiteIndex, "N 3|4"],
    weight: Weight,
    *,
    spatial_shape: PositivePerAxis,
    stride: PositivePerAxis = 1,
    padding: SizePerAxis = 0,
    dilation: PositivePerAxis = 1,
    output_padding: SizePerAxis = 0,
    allow_duplicates: bool = False,
) -> Plan[SparseConvGrad]:
    """Compute the gradients of `sparse_conv_transpose3d` that `outputs` requests."""
    operands = Operands(features, indices, weight, None, allow_duplicates)
    convolution = TransposedConvolution(
        run, operands, spatial_shape, stride, padding, dilation, output_padding
    )
    return lambda: SparseConvGrad(*convolution.compute_gradients(grad_out))


class SparsePool(Result):
    features: Annotated[Features, "M C"]
    indices: Annotated[SiteIndex, "M 3|4"]


class SparsePoolGrad(Result):
    grad_features: Annotated[Features, "N C"]


@declare_operator(reduction="mode", comparison=_COMPARE_BY_SITE)
def sparse_pool3d(
    run: Run,
    features: Annotated[Features, "N C"],
    indices: Annotated[SiteIndex, "N 3|4"],
    *,
    spatial_shape: PositivePerAxis,
    kernel_size: PositivePerAxis,
    stride: PositivePerAxis,
    padding: SizePerAxis = 0,
    dilation: PositivePerAxis = 1,
    mode: PoolMode = "max",
    allow_duplicates: bool = False,
) -> Plan[SparsePool]:
    """Compute the maximum or the average of the rows present in each window.

    The output sites are those of `sparse_conv3d`. An empty cell does not count as zero. With
    `allow_duplicates`, every row of a repeated site counts.
    """
    geometry = Geometry.from_attributes(kernel_size, stride, padding, dilation, indices.axis_count)
    windows = Windows(run, indices, spatial_shape, geometry, allow_duplicates)
    return lambda: SparsePool(*windows.pool_features(features, mode))


@declare_operator()
def sparse_pool3d_grad(
    run: Run,
    grad_out: Annotated[Features, "M C"],
    features: Annotated[Features, "N C"],
    indices: Annotated[SiteIndex, "N 3|4"],
    *,
    spatial_shape: PositivePerAxis,
    kernel_size: PositivePerAxis,
    stride: PositivePerAxis,
    padding: SizePerAxis = 0,
    dilation: PositivePerAxis = 1,
    mode: PoolMode = "max",
    allow_duplicates: bool = False,
) -> Plan[SparsePoolGrad]:
    """Compute the gradient of `sparse_pool3d`.

    For "max", each element of `grad_out` is added to the lowest row that has its window's maximum.
    For "avg", it is divided by the window's row count and added to each of those rows.
    """
    geometry = Geometry.from_attributes(kernel_size, stride, padding, dilation, indices.axis_count)
    windows = Windows(run, indices, spatial_shape, geometry, allow_duplicates)
    return lambda: SparsePoolGrad(windows.compute_pool_gradient(grad_out, features, mode))


@sparse_pool3d.register_shapes
def _infer_pool_shapes(indices: Array, **_: Any) -> OutputShapes:
    return {"indices": ["M", indices.shape[1]]}


@sparse_conv3d.register_shapes
@sparse_conv_transpose3d.register_shapes
def _infer_strided_shapes(indices: Array, weight: Array, **_: Any) -> OutputShapes:
    return {"features": ["M", weight.shape[-1]], "indices": ["M", indices.shape[1]]}


@subm_conv3d.register_shapes
def _infer_submanifold_shapes(indices: Array, weight: Array, **_: Any) -> OutputShapes:
    return {"features": [indices.shape[0], weight.shape[-1]]}


@sparse_inverse_conv3d.register_shapes
def _infer_inverse_shapes(out_indices: Array, weight: Array, **_: Any) -> OutputShapes:
    return {"features": [out_indices.shape[0], weight.shape[-1]]}


@sparse_conv3d_grad.register_shapes
@subm_conv3d_grad.register_shapes
@sparse_inverse_conv3d_grad.register_shapes
@sparse_conv_transpose3d_grad.register_shapes
def _infer_gradient_shapes(features: Array, weight: Array, **_: Any) -> OutputShapes:
    return {"grad_features": features.shape, "grad_weight": weight.shape}


def _run_backward(grad_operator: Operator, context: BackwardContext) -> Gradients:
    outputs = {name: f"grad_{name}" for name in context.requested_inputs}
    arguments = {"grad_out": context.grad_output, **context.saved, **context.attrs}
    result = context.call(grad_operator, **arguments, outputs=list(outputs.values()))
    return {name: getattr(result, output) for name, output in outputs.items()}


def _register_backward(operator: Operator, grad_operator: Operator) -> None:
    """Register `grad_operator`, which takes `grad_out` and then the inputs to save."""
    operator.register_backward(
        output="features",
        inputs=tuple(name.removeprefix("grad_") for name in grad_operator.output_names),
        saved_inputs=tuple(grad_operator.input_names[1:]),
    )(partial(_run_backward, grad_operator))


_register_backward(sparse_conv3d, sparse_conv3d_grad)
_register_backward(subm_conv3d, subm_conv3d_grad)
_register_backward(sparse_inverse_conv3d, sparse_inverse_conv3d_grad)
_register_backward(sparse_conv_transpose3d, sparse_conv_transpose3d_grad)
_register_backward(sparse_pool3d, sparse_pool3d_grad)
