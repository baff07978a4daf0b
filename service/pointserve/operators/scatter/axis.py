"""The checks and plans that the scatters along an axis share."""

from collections.abc import Sequence

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.constraints import require_index
from pointserve.core.errors import InputError
from pointserve.core.run import NOT_REQUESTED, Run
from pointserve.core.shapes import check_shape, resolve_axis
from pointserve.operators.grouping.primitives import (
    ReductionWithMin,
    require_sums_fit,
)
from pointserve.operators.scatter.layout import IndexLayout, with_size
from pointserve.operators.scatter.primitives import (
    find_max_index,
    flatten_rows,
    gather_along_axis,
    reduce_along_axis,
)


class AxisScatter:
    """The checked arguments of a scatter along `dim`."""

    def __init__(
        self, run: Run, src: Array, index: Array, out: Array | None, dim: int, dim_size: int | None
    ) -> None:
        self.src, self.index, self.out = src, index, out
        self.layout = layout = IndexLayout("src", src, index, dim)
        if out is not None:
            out_size = out.shape[layout.dim] if out.ndim == src.ndim else 0
            reason = f"like src except at dim {layout.dim}"
            check_shape("out", out, layout.with_size(out_size), reason)
            if dim_size not in (None, out_size):
                detail = (
                    f"dim_size is {dim_size}; expected {out_size}, the size of out at dim {dim}"
                )
                raise InputError(detail, field="dim_size", code="bad_attribute")
            dim_size = out_size
        self.group_count = check_index(run, index, dim_size)
        self.shape = layout.with_size(self.group_count)

    def reduce(
        self, run: Run, reduction: ReductionWithMin, with_argmax: bool = False
    ) -> tuple[Array, Array, Array]:
        """Return the result, the flat group sizes, and the argmax in the result's shape."""
        layout, group_count = self.layout, self.group_count
        run.check_allocation(self.shape, self.src.dtype)
        layout.check_row_count(group_count)
        src, index = layout.split_axes(self.src), layout.expand_index(run, self.index)
        initial = None if self.out is None else layout.split_axes(self.out)
        if reduction == "sum" and src.dtype.kind == "i":
            groups = layout.flatten_groups(run, self.index, group_count)
            initial_rows = None if initial is None else flatten_rows(initial)
            require_sums_fit(run, "src", flatten_rows(src), *groups, initial_rows)
        values, sizes, argmax = reduce_along_axis(
            run, src, index, group_count, reduction, initial, with_argmax
        )
        return (
            values.reshape(self.shape),
            sizes,
            NOT_REQUESTED if argmax is None else argmax.reshape(self.shape),
        )


def check_index(run: Run, index: Array, group_count: int | None) -> int:
    """State the constraint on `index`, and return `group_count` or else max(index) + 1."""
    require_index(run, "index", index, INT32_MAX if group_count is None else group_count)
    if group_count is None:
        return run.read_sizes(find_max_index(run, index))[0] + 1
    return group_count


def check_gradient_index(run: Run, grad_out: Array, index: Array, dim: int) -> IndexLayout:
    """Check `index` against the gradient of a scatter's result, and return the layout of `src`."""
    dim = resolve_axis("dim", dim, "grad_out", grad_out)
    length = index.shape[min(dim, index.ndim - 1)] if index.ndim else 0
    layout = IndexLayout("grad_out", grad_out, index, dim, length)
    require_index(run, "index", index, grad_out.shape[dim])
    return layout


def gather_gradient(
    run: Run, layout: IndexLayout, grad_out: Array, index: Array, count: Array | None
) -> Array:
    """Return each entry's group's gradient, divided by max(count, 1) if `count` is given."""
    run.check_allocation(layout.shape, grad_out.dtype)
    layout.check_row_count(grad_out.shape[layout.dim])
    sizes = None if count is None else layout.expand_index(run, count)
    index = layout.expand_index(run, index)
    return gather_along_axis(run, layout.split_axes(grad_out), index, sizes).reshape(layout.shape)


def infer_result_shape(
    src: Array, out: Array | None, dim: int, dim_size: int | None
) -> Sequence[int | str]:
    if out is not None:
        return out.shape
    return with_size(src.shape, dim, "M" if dim_size is None else dim_size)


def infer_source_shape(grad_out: Array, index: Array, dim: int) -> Sequence[int]:
    length = index.shape[0 if len(index.shape) == 1 else dim % len(grad_out.shape)]
    return with_size(grad_out.shape, dim, length)
