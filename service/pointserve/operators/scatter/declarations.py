"""Scatters"""

import math
from typing import Annotated, Any

from pointserve.core.arrays import Array
from pointserve.core.attributes import Size
from pointserve.core.backward import BackwardContext, Gradients
from pointserve.core.comparison import Comparison
from pointserve.core.constraints import require_ascending, require_index, require_range
from pointserve.core.errors import InputError
from pointserve.core.operator import OutputShapes, Plan, declare_operator
from pointserve.core.results import Result
from pointserve.core.run import Run
from pointserve.core.shapes import check_shape, resolve_axis
from pointserve.core.tensors import Counts, Features, Index
from pointserve.operators.grouping.primitives import (
    SELECTIONS,
    Reduction,
    ReductionWithMin,
    add_at_argmax,
    clear_ungrouped_rows,
    compute_group_sizes,
    expand_ptr,
    gather_groups,
    group_rows,
    rank_within_groups,
    reduce_segments,
    require_sums_fit,
)
from pointserve.operators.scatter.axis import (
    AxisScatter,
    check_gradient_index,
    check_index,
    gather_gradient,
    infer_result_shape,
    infer_source_shape,
)
from pointserve.operators.scatter.layout import IndexLayout, with_size
from pointserve.operators.scatter.primitives import (
    compute_initial_gradient,
    compute_softmax,
    compute_softmax_gradient,
    flatten_rows,
    reduce_by_coordinates,
)

FeatureTensor = Annotated[Features, "..."]
IndexTensor = Annotated[Index, "..."]


class DynamicScatter(Result):
    voxel_feats: Annotated[Features, "V C"]
    voxel_coors: Annotated[Index, "V 3|4"]
    point_to_voxel: Annotated[Index, "N"]
    count: Annotated[Index, "V"]
    argmax: Annotated[Index, "V C"] | None


@declare_operator(
    reduction="reduce_type",
    comparison=Comparison(
        "scatter.compare_dynamic_scatter", "voxel_coors", ("voxel_feats", "count", "argmax")
    ),
)
def dynamic_scatter(
    run: Run,
    feats: Annotated[Features, "N C"],
    coors: Annotated[Index, "N 3|4"],
    *,
    reduce_type: Reduction = "max",
    return_argmax: bool = False,
) -> Plan[DynamicScatter]:
    """Reduce the features of the points in each voxel.

    `coors` is each point's voxel, with the batch first if it has four columns. Voxels are in
    ascending lexicographic order. A row with a negative coordinate is dropped, and its
    `point_to_voxel` is -1. `argmax` holds point rows, and is returned only for "max" with
    `return_argmax`.
    """

    def compute_outputs() -> DynamicScatter:
        with_argmax = return_argmax and reduce_type == "max"
        voxel_coors, point_to_voxel, (voxel_feats, count, argmax) = reduce_by_coordinates(
            run, feats, coors, reduce_type, with_argmax
        )
        if reduce_type == "sum" and feats.dtype.kind == "i":
            require_sums_fit(run, "feats", feats, point_to_voxel, len(voxel_coors))
        return DynamicScatter(voxel_feats, voxel_coors, point_to_voxel, count, argmax)

    return compute_outputs


@dynamic_scatter.register_shapes
def _infer_dynamic_scatter_shapes(
    coors: Array, reduce_type: str, return_argmax: bool, **_: Any
) -> OutputShapes:
    absent = {} if return_argmax and reduce_type == "max" else {"argmax": None}
    return {"voxel_coors": ("V", coors.shape[1]), **absent}


@dynamic_scatter.register_backward(
    output="voxel_feats",
    inputs=("feats",),
    saved_outputs=("point_to_voxel", "argmax"),
    forward_attrs={"return_argmax": True},
)
def _differentiate_dynamic_scatter(context: BackwardContext) -> Gradients:
    result = context.call(
        dynamic_scatter_grad,
        grad_voxel_feats=context.grad_output,
        **context.saved,
        reduce_type=context.attrs["reduce_type"],
    )
    return {"feats": result.grad_feats}


class DynamicScatterGrad(Result):
    grad_feats: Annotated[Features, "N C"]


@declare_operator()
def dynamic_scatter_grad(
    run: Run,
    grad_voxel_feats: Annotated[Features, "V C"],
    point_to_voxel: Annotated[Index, "N"],
    argmax: Annotated[Index, "V C"] | None = None,
    *,
    reduce_type: Reduction = "max",
) -> Plan[DynamicScatterGrad]:
    """Compute the gradient of `dynamic_scatter` with respect to `feats`.

    "sum" copies a voxel's gradient to its points, and "mean" divides it by their count. "max"
    requires `argmax`, and routes the gradient to that row. Dropped rows get 0.
    """
    voxel_count, point_count = len(grad_voxel_feats), len(point_to_voxel)
    require_index(run, "point_to_voxel", point_to_voxel, voxel_count)
    if argmax is not None:
        require_index(run, "argmax", argmax, point_count)
    elif reduce_type == "max":
        detail = 'reduce_type "max" needs argmax; dynamic_scatter returns it with return_argmax'
        raise InputError(detail, field="argmax", code="missing")

    def compute_outputs() -> DynamicScatterGrad:
        if reduce_type == "max" and argmax is not None:
            grad = add_at_argmax(run, grad_voxel_feats[None], argmax[None], point_count)[0]
            return DynamicScatterGrad(clear_ungrouped_rows(run, grad, point_to_voxel))
        return DynamicScatterGrad(_gather_rows(run, grad_voxel_feats, point_to_voxel, reduce_type))

    return compute_outputs


def _gather_rows(run: Run, grad: Array, group_index: Array, reduction: str) -> Array:
    """Return the gradient of a "sum" or a "mean" of rows."""
    sizes = None
    if reduction == "mean":
        sizes = _convert_sizes(run, compute_group_sizes(run, group_index, len(grad)), grad)
    return gather_groups(run, grad, group_index, sizes)


def _convert_sizes(run: Run, sizes: Array, features: Array) -> Array:
    """Return the int32 group sizes in the dtype of `features`."""
    run.reserve(sizes.shape, features.dtype)
    return run.device.convert(sizes, features.dtype)


class UniqueVoxel(Result):
    voxel_coors: Annotated[Index, "V 1|2|3|4"]
    point_to_voxel: Annotated[Index, "N"]
    count: Annotated[Index, "V"]
    rank: Annotated[Index, "N"]


@declare_operator(comparison=Comparison("scatter.compare_unique_voxel", "voxel_coors", ("count",)))
def unique_voxel(run: Run, coors: Annotated[Index, "N 1|2|3|4"]) -> Plan[UniqueVoxel]:
    """Find the unique rows of `coors`: `dynamic_scatter` without features.

    `rank` is the number of earlier rows in the same voxel. A row with a negative coordinate is
    dropped, and its `point_to_voxel` and `rank` are -1.
    """

    def compute_outputs() -> UniqueVoxel:
        voxel_coors, point_to_voxel = group_rows(run, coors)
        rank, count = rank_within_groups(run, point_to_voxel, len(voxel_coors))
        return UniqueVoxel(voxel_coors, point_to_voxel, count, rank)

    return compute_outputs


@unique_voxel.register_shapes
def _infer_unique_voxel_shapes(coors: Array) -> OutputShapes:
    return {"voxel_coors": ("V", coors.shape[1])}


class ScatterMean(Result):
    out: FeatureTensor
    count: Annotated[Counts, "..."]


@declare_operator(reduction="mean")
def scatter_mean(
    run: Run,
    src: FeatureTensor,
    index: IndexTensor,
    out: FeatureTensor | None = None,
    *,
    dim: int = 0,
    dim_size: Size | None = None,
) -> Plan[ScatterMean]:
    """Average the entries of `src` that share an index, along `dim`.

    `index` matches the leading dimensions of `src`, at least up to `dim`. It is broadcast over the
    remaining ones, and along any dimension of size 1 other than `dim`. It may also be 1-D, for any
    `dim`. An index of -1 is skipped.

    The result has the shape of `src` with M at `dim`. M is the size of `out` or `dim_size`, which
    must agree, or else max(index) + 1. The result is sum / max(count, 1). A given `out` is added to
    the sum, is not counted, and is not modified. `count` has the shape of `index` with M at `dim`,
    or [M] for a 1-D index.
    """
    scatter = AxisScatter(run, src, index, out, dim, dim_size)

    def compute_outputs() -> ScatterMean:
        layout, (means, sizes, _) = scatter.layout, scatter.reduce(run, "mean")
        if layout.is_broadcast:
            sizes = layout.count_entries(run, index, scatter.group_count)
        count = _convert_sizes(run, sizes, src)
        return ScatterMean(means, count.reshape(layout.get_count_shape(scatter.group_count)))

    return compute_outputs


@scatter_mean.register_shapes
def _infer_scatter_mean_shapes(
    src: Array, index: Array, out: Array | None, dim: int, dim_size: int | None
) -> OutputShapes:
    shape = infer_result_shape(src, out, dim, dim_size)
    index_dim = 0 if len(index.shape) == 1 else dim % len(shape)
    return {"out": shape, "count": with_size(index.shape, index_dim, shape[dim])}


@scatter_mean.register_backward(
    output="out", inputs=("src", "out"), saved_inputs=("index",), saved_outputs=("count",)
)
def _differentiate_scatter_mean(context: BackwardContext) -> Gradients:
    arguments = _get_gradient_arguments(context) | {"count": context.saved["count"]}
    gradients = {}
    if "src" in context.requested_inputs:
        index = context.saved["index"]
        gradients["src"] = context.call(scatter_mean_grad, index=index, **arguments).grad_in
    if "out" in context.requested_inputs:
        gradients["out"] = context.call(scatter_out_grad, **arguments).grad_in
    return gradients


def _get_gradient_arguments(context: BackwardContext) -> dict[str, Any]:
    return {"grad_out": context.grad_output, "dim": context.attrs["dim"]}


class ScatterGrad(Result):
    grad_in: FeatureTensor


@declare_operator()
def scatter_mean_grad(
    run: Run,
    grad_out: FeatureTensor,
    index: IndexTensor,
    count: Annotated[Counts, "..."],
    *,
    dim: int = 0,
) -> Plan[ScatterGrad]:
    """Compute the gradient of `scatter_mean` with respect to `src`.

    Each entry gets its group's gradient divided by max(count, 1), or 0 where its index is -1.
    """
    layout = check_gradient_index(run, grad_out, index, dim)
    count_shape = layout.get_count_shape(grad_out.shape[dim])
    check_shape("count", count, count_shape, "as scatter_mean returns it")
    return lambda: ScatterGrad(gather_gradient(run, layout, grad_out, index, count))


class ScatterAdd(Result):
    out: FeatureTensor


@declare_operator(reduction="sum")
def scatter_add(
    run: Run,
    src: FeatureTensor,
    index: IndexTensor,
    out: FeatureTensor | None = None,
    *,
    dim: int = 0,
    dim_size: Size | None = None,
) -> Plan[ScatterAdd]:
    """Add the entries of `src` that share an index, along `dim`.

    `index`, `out` and the result's shape are as in `scatter_mean`.
    """
    scatter = AxisScatter(run, src, index, out, dim, dim_size)
    return lambda: ScatterAdd(scatter.reduce(run, "sum")[0])


@scatter_add.register_shapes
def _infer_scatter_add_shapes(index: Array, **arguments: Any) -> OutputShapes:
    return {"out": infer_result_shape(**arguments)}


@scatter_add.register_backward(output="out", inputs=("src", "out"), saved_inputs=("index",))
def _differentiate_scatter_add(context: BackwardContext) -> Gradients:
    gradients = {"out": context.grad_output}
    if "src" in context.requested_inputs:
        arguments = _get_gradient_arguments(context)
        gradients["src"] = context.call(scatter_add_grad, **context.saved, **arguments).grad_in
    return gradients


@declare_operator()
def scatter_add_grad(
    run: Run, grad_out: FeatureTensor, index: IndexTensor, *, dim: int = 0
) -> Plan[ScatterGrad]:
    """Compute the gradient of `scatter_add` with respect to `src`.

    Each entry gets its group's gradient, or 0 where its index is -1.
    """
    layout = check_gradient_index(run, grad_out, index, dim)
    return lambda: ScatterGrad(gather_gradient(run, layout, grad_out, index, None))


@scatter_add_grad.register_shapes
@scatter_mean_grad.register_shapes
def _infer_gather_shapes(grad_out: Array, index: Array, dim: int, **_: Any) -> OutputShapes:
    return {"grad_in": infer_source_shape(grad_out, index, dim)}


class ScatterMax(Result):
    out: FeatureTensor
    argmax: IndexTensor


@declare_operator(reduction="max", comparison=Comparison("scatter.compare_scatter_max"))
def scatter_max(
    run: Run,
    src: FeatureTensor,
    index: IndexTensor,
    out: FeatureTensor | None = None,
    *,
    dim: int = 0,
    dim_size: Size | None = None,
) -> Plan[ScatterMax]:
    """Take the maximum of the entries of `src` that share an index, along `dim`.

    `index` and the result's shape are as in `scatter_mean`. `argmax` is the maximum's index along
    `dim`. An empty group gives 0 and -1. A given `out` is each group's initial value, and is not
    modified. Where no entry exceeds it, it is the result and `argmax` is -1.
    """
    scatter = AxisScatter(run, src, index, out, dim, dim_size)

    def compute_outputs() -> ScatterMax:
        maxima, _, argmax = scatter.reduce(run, "max", run.is_requested("argmax"))
        return ScatterMax(maxima, argmax)

    return compute_outputs


class ScatterMin(Result):
    out: FeatureTensor
    argmin: IndexTensor


@declare_operator(reduction="min", comparison=Comparison("scatter.compare_scatter_max"))
def scatter_min(
    run: Run,
    src: FeatureTensor,
    index: IndexTensor,
    out: FeatureTensor | None = None,
    *,
    dim: int = 0,
    dim_size: Size | None = None,
) -> Plan[ScatterMin]:
    """Take the minimum of the entries of `src` that share an index, along `dim`.

    It mirrors `scatter_max`. Its gradient is `scatter_max_grad`, with `argmin` as `argmax`.
    """
    scatter = AxisScatter(run, src, index, out, dim, dim_size)

    def compute_outputs() -> ScatterMin:
        minima, _, argmin = scatter.reduce(run, "min", run.is_requested("argmin"))
        return ScatterMin(minima, argmin)

    return compute_outputs


@scatter_max.register_shapes
def _infer_scatter_max_shapes(index: Array, **arguments: Any) -> OutputShapes:
    return dict.fromkeys(("out", "argmax"), infer_result_shape(**arguments))


@scatter_min.register_shapes
def _infer_scatter_min_shapes(index: Array, **arguments: Any) -> OutputShapes:
    return dict.fromkeys(("out", "argmin"), infer_result_shape(**arguments))


@scatter_max.register_backward(output="out", inputs=("src", "out"), saved_outputs=("argmax",))
@scatter_min.register_backward(output="out", inputs=("src", "out"), saved_outputs=("argmin",))
def _differentiate_selection(context: BackwardContext) -> Gradients:
    (argmax,), dim = context.saved.values(), context.attrs.get("dim", 0)
    arguments = {"grad_out": context.grad_output, "argmax": argmax, "dim": dim}
    gradients = {}
    if "src" in context.requested_inputs:
        size = context.input_shapes["src"][dim]
        gradients["src"] = context.call(scatter_max_grad, **arguments, size=size).grad_in
    if "out" in context.requested_inputs:
        gradients["out"] = context.call(scatter_out_grad, **arguments).grad_in
    return gradients


@declare_operator()
def scatter_max_grad(
    run: Run, grad_out: FeatureTensor, argmax: IndexTensor, *, dim: int = 0, size: Size
) -> Plan[ScatterGrad]:
    """Compute the gradient of `scatter_max` with respect to `src`.

    `size` is the size of `src` at `dim`.
    """
    dim, shape = resolve_axis("dim", dim, "grad_out", grad_out), grad_out.shape
    check_shape("argmax", argmax, shape, "like grad_out")
    require_index(run, "argmax", argmax, size)
    split_shape = (math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))

    def compute_outputs() -> ScatterGrad:
        run.check_allocation(with_size(shape, dim, size), grad_out.dtype)
        grad = add_at_argmax(run, grad_out.reshape(split_shape), argmax.reshape(split_shape), size)
        return ScatterGrad(grad.reshape(with_size(shape, dim, size)))

    return compute_outputs


@scatter_max_grad.register_shapes
def _infer_scatter_max_grad_shapes(grad_out: Array, dim: int, size: int, **_: Any) -> OutputShapes:
    return {"grad_in": with_size(grad_out.shape, dim, size)}


@declare_operator()
def scatter_out_grad(
    run: Run,
    grad_out: FeatureTensor,
    count: Annotated[Counts, "..."] | None = None,
    argmax: IndexTensor | None = None,
    *,
    dim: int = 0,
) -> Plan[ScatterGrad]:
    """Compute the gradient of a scatter with respect to its input `out`.

    With the `count` of `scatter_mean`, it is `grad_out` / max(count, 1). With the `argmax` of
    `scatter_max` or `scatter_min`, it is `grad_out` where that is -1, and 0 elsewhere. Give exactly
    one of the two. For `scatter_add`, the gradient is `grad_out` itself.
    """
    if count is not None and argmax is None:
        layout = IndexLayout("grad_out", grad_out, count, dim, index_name="count")

        def compute_outputs() -> ScatterGrad:
            grad, sizes = layout.split_axes(grad_out), layout.expand_index(run, count)
            return ScatterGrad(
                compute_initial_gradient(run, grad, sizes, None).reshape(layout.shape)
            )

        return compute_outputs
    if argmax is not None and count is None:
        check_shape("argmax", argmax, grad_out.shape, "like grad_out")
        return lambda: ScatterGrad(compute_initial_gradient(run, grad_out, None, argmax))
    raise InputError("scatter_out_grad needs exactly one of count and argmax", field="count")


class ScatterSoftmax(Result):
    out: FeatureTensor


@declare_operator()
def scatter_softmax(
    run: Run, src: FeatureTensor, index: IndexTensor, *, dim: int = 0
) -> Plan[ScatterSoftmax]:
    """Compute the softmax over the entries of `src` that share an index, along `dim`.

    The result has the shape of `src`: exp(src - the group's maximum), over the group's sum of
    these. `index` is as in `scatter_mean`, and an index of -1 gives 0. A group that has a NaN or
    +inf, or only -inf, gives NaN.
    """
    layout = IndexLayout("src", src, index, dim)
    group_count = check_index(run, index, None)

    def compute_outputs() -> ScatterSoftmax:
        rows = flatten_rows(layout.split_axes(src))
        out = compute_softmax(run, rows, *layout.flatten_groups(run, index, group_count))
        return ScatterSoftmax(out.reshape(src.shape))

    return compute_outputs


@scatter_softmax.register_shapes
def _infer_scatter_softmax_shapes(src: Array, **_: Any) -> OutputShapes:
    return {"out": src.shape}


@scatter_softmax.register_backward(
    output="out", inputs=("src",), saved_inputs=("index",), saved_outputs=("out",)
)
def _differentiate_scatter_softmax(context: BackwardContext) -> Gradients:
    arguments = _get_gradient_arguments(context)
    return {"src": context.call(scatter_softmax_grad, **context.saved, **arguments).grad_in}


@declare_operator()
def scatter_softmax_grad(
    run: Run, grad_out: FeatureTensor, out: FeatureTensor, index: IndexTensor, *, dim: int = 0
) -> Plan[ScatterGrad]:
    """Compute the gradient of `scatter_softmax` with respect to `src`, from its result `out`.

    It is out * (grad_out - the group's sum of out * grad_out), or 0 where the index is -1.
    """
    check_shape("out", out, grad_out.shape, "like grad_out")
    layout = IndexLayout("grad_out", grad_out, index, dim)
    group_count = check_index(run, index, None)

    def compute_outputs() -> ScatterGrad:
        grad, softmax = (flatten_rows(layout.split_axes(tensor)) for tensor in (grad_out, out))
        groups = layout.flatten_groups(run, index, group_count)
        return ScatterGrad(compute_softmax_gradient(run, grad, softmax, *groups).reshape(out.shape))

    return compute_outputs


@scatter_out_grad.register_shapes
@scatter_softmax_grad.register_shapes
def _infer_elementwise_gradient_shapes(grad_out: Array, **_: Any) -> OutputShapes:
    return {"grad_in": grad_out.shape}


class SegmentCsr(Result):
    out: FeatureTensor
    argmax: IndexTensor | None


@declare_operator(reduction="reduce", comparison=Comparison("scatter.compare_segment_csr"))
def segment_csr(
    run: Run, src: FeatureTensor, ptr: Annotated[Index, "1+"], *, reduce: ReductionWithMin = "sum"
) -> Plan[SegmentCsr]:
    """Reduce each segment of rows, `src[ptr[j]:ptr[j + 1]]`.

    `ptr` must not decrease, and rows outside every segment are ignored. `argmax` holds the selected
    rows, and is returned only for "max" and "min". An empty segment gives 0 and -1.
    """
    rows, shape = _check_segments(run, src, ptr)

    def compute_outputs() -> SegmentCsr:
        with_argmax = reduce in SELECTIONS and run.is_requested("argmax")
        if reduce == "sum" and rows.dtype.kind == "i":
            require_sums_fit(run, "src", rows, expand_ptr(run, ptr, len(rows)), shape[0])
        out, _, argmax = reduce_segments(run, rows, ptr, reduce, with_argmax)
        return SegmentCsr(out.reshape(shape), None if argmax is None else argmax.reshape(shape))

    return compute_outputs


def _check_segments(run: Run, src: Array, ptr: Array) -> tuple[Array, tuple[int, ...]]:
    """Return `src` as [N,C], and the shape of its reduction."""
    if not src.ndim:
        detail = "src has shape []; expected at least one dimension"
        raise InputError(detail, field="src", code="bad_shape")
    require_range(run, "ptr", ptr, 0, len(src), f"an offset from 0 to len(src) = {len(src)}")
    require_ascending(run, "ptr", ptr)
    return src.reshape(len(src), math.prod(src.shape[1:])), (len(ptr) - 1, *src.shape[1:])


@segment_csr.register_shapes
def _infer_segment_csr_shapes(src: Array, ptr: Array, reduce: str) -> OutputShapes:
    shape = (ptr.shape[0] - 1, *src.shape[1:])
    return {"out": shape, "argmax": shape if reduce in SELECTIONS else None}


for _selection in SELECTIONS:
    segment_csr.register_backward(
        output="out", inputs=("src",), saved_outputs=("argmax",), when={"reduce": _selection}
    )(_differentiate_selection)


@segment_csr.register_backward(output="out", inputs=("src",), saved_inputs=("src", "ptr"))
def _differentiate_segment_csr(context: BackwardContext) -> Gradients:
    arguments = {"grad_out": context.grad_output, **context.saved, **context.attrs}
    return {"src": context.call(segment_csr_grad, **arguments).grad_src}


class SegmentCsrGrad(Result):
    grad_src: FeatureTensor


@declare_operator()
def segment_csr_grad(
    run: Run,
    grad_out: FeatureTensor,
    src: FeatureTensor,
    ptr: Annotated[Index, "1+"],
    *,
    reduce: ReductionWithMin = "sum",
) -> Plan[SegmentCsrGrad]:
    """Compute the gradient of `segment_csr` with respect to `src`.

    Rows outside every segment get 0. For "max" and "min" it recomputes `argmax`; with a saved one,
    `scatter_max_grad` is faster.
    """
    rows, shape = _check_segments(run, src, ptr)
    check_shape("grad_out", grad_out, shape, "as segment_csr returns it")

    def compute_outputs() -> SegmentCsrGrad:
        grad = grad_out.reshape(shape[0], rows.shape[1])
        if reduce in SELECTIONS:
            argmax = reduce_segments(run, rows, ptr, reduce, with_argmax=True).argmax
            assert argmax is not None
            grad_rows = add_at_argmax(run, grad[None], argmax[None], len(rows))
        else:
            grad_rows = _gather_rows(run, grad, expand_ptr(run, ptr, len(rows)), reduce)
        return SegmentCsrGrad(grad_rows.reshape(src.shape))

    return compute_outputs


@segment_csr_grad.register_shapes
def _infer_segment_csr_grad_shapes(src: Array, **_: Any) -> OutputShapes:
    return {"grad_src": src.shape}
