"""Glue

These have NumPy's semantics and argument names, and take any numeric dtype. No result shares memory
with an input. Unlike in NumPy, a 64-bit integer that float64 cannot represent is refused wherever
it would be promoted to a float; `cast` rounds it.
"""

import builtins
import functools
import math
from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta

from pointserve.core.arrays import INT32_MAX, MAX_DIMS, Array
from pointserve.core.constraints import require_exact_in_float64, require_index
from pointserve.core.dtypes import FLOAT64, INT64, Dtype, can_cast, promote_types, to_dtype
from pointserve.core.errors import InputError
from pointserve.core.operator import Plan, declare_operator
from pointserve.core.results import Result
from pointserve.core.run import Run
from pointserve.core.shapes import check_shape, resolve_axis
from pointserve.core.tensors import AnyTensor, Features, Index
from pointserve.operators.glue import primitives
from pointserve.operators.grouping.primitives import Reduction, gather_groups
from pointserve.operators.sparse_conv.primitives import convolve

Tensor = Annotated[AnyTensor, "..."]
NewSize = Annotated[int, Meta(ge=-1, le=INT32_MAX)]
NewShape = NewSize | Annotated[tuple[NewSize, ...], Meta(max_length=MAX_DIMS)]
Axes = int | Annotated[tuple[int, ...], Meta(max_length=MAX_DIMS)]
DtypeName = Literal[
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
]


class Out(Result):
    out: Tensor


def _plan_copy(run: Run, view: Array, dtype: Dtype | None = None) -> Plan[Out]:
    return lambda: Out(primitives.copy_array(run, view, view.dtype if dtype is None else dtype))


def _require_exact_promotion(run: Run, operands: Mapping[str, Array], dtype: Dtype) -> None:
    """Refuse 64-bit integers that promotion to `dtype` would round."""
    for name, operand in operands.items():
        if dtype.kind == "f" and operand.dtype.kind in "iu" and operand.itemsize == 8:
            require_exact_in_float64(run, name, operand)


@declare_operator()
def gather(run: Run, a: Tensor, indices: Annotated[Index, "..."]) -> Plan[Out]:
    """Take rows of `a`: `a[indices]`, with zeros where an index is -1."""
    if not 0 < a.ndim <= MAX_DIMS + 1 - indices.ndim:
        detail = f"a has {a.ndim} dimensions; expected 1 to {MAX_DIMS + 1 - indices.ndim}"
        raise InputError(detail, field="a", code="bad_shape")
    require_index(run, "indices", indices, len(a))
    shape = (*indices.shape, *a.shape[1:])

    def compute_outputs() -> Out:
        run.check_allocation(shape, a.dtype)
        rows = a.reshape(len(a), math.prod(a.shape[1:]))
        return Out(gather_groups(run, rows, indices.reshape(-1)).reshape(shape))

    return compute_outputs


@declare_operator()
def concat(
    run: Run,
    x1: Tensor,
    x2: Tensor,
    x3: Tensor | None = None,
    x4: Tensor | None = None,
    *,
    axis: int = 0,
) -> Plan[Out]:
    """Concatenate two to four tensors along `axis`."""
    axis = resolve_axis("axis", axis, "x1", x1)
    parts = {f"x{n}": part for n, part in enumerate((x1, x2, x3, x4), 1) if part is not None}
    for name, part in parts.items():
        shape = (*x1.shape[:axis], *(part.shape[axis : axis + 1] or [1]), *x1.shape[axis + 1 :])
        check_shape(name, part, shape, f"like x1 except at axis {axis}")
    dtype = functools.reduce(promote_types, (part.dtype for part in parts.values()))
    _require_exact_promotion(run, parts, dtype)
    return lambda: Out(primitives.concatenate_arrays(run, list(parts.values()), axis))


@declare_operator()
def slice(
    run: Run,
    a: Tensor,
    *,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
    axis: int = 0,
) -> Plan[Out]:
    """Take `start:stop:step` along `axis`."""
    axis = resolve_axis("axis", axis, "a", a)
    if step == 0:
        raise InputError(
            "step is 0; expected any other integer", field="step", code="bad_attribute"
        )
    # A view's step must be positive, so a negative one is applied in the copy.
    selected = range(a.shape[axis])[start:stop:step]
    ascending = (selected if step > 0 else selected[::-1]) or range(0)
    key = builtins.slice(ascending.start, ascending.stop, ascending.step)
    view = a[(builtins.slice(None),) * axis + (key,)]
    if step > 0:
        return _plan_copy(run, view)
    return lambda: Out(primitives.reverse_axis(run, view, axis))


@declare_operator()
def reshape(run: Run, a: Tensor, *, shape: NewShape) -> Plan[Out]:
    """Give `a` another shape. One size may be -1, and is then inferred."""
    try:
        return _plan_copy(run, a.reshape(shape))
    except ValueError:
        detail = f"shape is {shape}; expected one that fits a, which is {list(a.shape)}"
        raise InputError(detail, field="shape", code="bad_attribute") from None


@declare_operator()
def cast(run: Run, a: Tensor, *, dtype: DtypeName) -> Plan[Out]:
    """Convert to `dtype`. A value that an integer type cannot hold is refused, never wrapped."""
    target = to_dtype(dtype)
    if target.kind in "iu" and not can_cast(a.dtype, target):
        primitives.require_representable(run, "a", a, target)
    return _plan_copy(run, a, target)


def _plan_binary_operation(
    run: Run, operation: primitives.BinaryOperation, x1: Array, x2: Array
) -> Plan[Out]:
    operands, shape = {"x1": x1, "x2": x2}, _broadcast_shapes(x1, x2)
    dtype = _promote_operands(x1, x2)
    if operation == "divide" and dtype.kind != "f":
        dtype = FLOAT64
    if operation == "subtract" and dtype.kind == "b":
        detail = "x1 and x2 have dtype bool; expected a number type for at least one of them"
        raise InputError(detail, field="x2", code="bad_dtype")
    _require_exact_promotion(run, operands, dtype)
    for name, operand in operands.items():
        if dtype.kind in "iu" and not can_cast(operand.dtype, dtype):
            primitives.require_representable(run, name, operand, dtype)
    return lambda: Out(primitives.apply_binary_operation(run, operation, x1, x2, shape, dtype))


def _broadcast_shapes(x1: Array, x2: Array) -> tuple[int, ...]:
    ndim = max(x1.ndim, x2.ndim)
    sizes = list(zip(*((1,) * (ndim - x.ndim) + x.shape for x in (x1, x2)), strict=True))
    if any(left != right and 1 not in (left, right) for left, right in sizes):
        detail = f"x2 has shape {list(x2.shape)}; expected one that broadcasts to {list(x1.shape)}"
        raise InputError(detail, field="x2", code="bad_shape")
    return tuple(right if left == 1 else left for left, right in sizes)


def _promote_operands(x1: Array, x2: Array) -> Dtype:
    """Promote as NumPy does, with a 0-d operand as a Python scalar: float32 * 0.5 is float32."""
    if bool(x1.ndim) == bool(x2.ndim):
        return promote_types(x1.dtype, x2.dtype)
    tensor, scalar = (x1, x2) if x1.ndim else (x2, x1)
    if scalar.dtype.kind == "f":
        return tensor.dtype if tensor.dtype.kind == "f" else FLOAT64
    return INT64 if tensor.dtype.kind == "b" and scalar.dtype.kind != "b" else tensor.dtype


@declare_operator()
def add(run: Run, x1: Tensor, x2: Tensor) -> Plan[Out]:
    """Compute `x1 + x2`, broadcast. A scalar takes the other operand's type where it can."""
    return _plan_binary_operation(run, "add", x1, x2)


@declare_operator()
def subtract(run: Run, x1: Tensor, x2: Tensor) -> Plan[Out]:
    """Compute `x1 - x2`, broadcast as in `add`."""
    return _plan_binary_operation(run, "subtract", x1, x2)


@declare_operator()
def multiply(run: Run, x1: Tensor, x2: Tensor) -> Plan[Out]:
    """Compute `x1 * x2`, broadcast as in `add`."""
    return _plan_binary_operation(run, "multiply", x1, x2)


@declare_operator()
def divide(run: Run, x1: Tensor, x2: Tensor) -> Plan[Out]:
    """Compute `x1 / x2`, broadcast as in `add`."""
    return _plan_binary_operation(run, "divide", x1, x2)


@declare_operator()
def relu(run: Run, x: Tensor) -> Plan[Out]:
    """Compute `maximum(x, 0)`."""
    return lambda: Out(primitives.apply_relu(run, x))


class Linear(Result):
    out: Annotated[Features, "..."]


@declare_operator()
def linear(
    run: Run,
    x: Annotated[Features, "..."],
    weight: Annotated[Features, "Cin Cout"],
    bias: Annotated[Features, "Cout"] | None = None,
) -> Plan[Linear]:
    """Compute `x @ weight + bias`, over the last axis of `x`.

    `weight` is the transpose of torch's.
    """
    leading, (c_in, c_out) = x.shape[:-1], weight.shape
    check_shape("x", x, (*leading, c_in), "to match weight, which is [Cin, Cout]")

    def compute_outputs() -> Linear:
        run.check_allocation((*leading, c_out), x.dtype)
        rows = x.reshape(math.prod(leading), c_in)
        out = convolve(run, rows, None, weight[None], bias)
        return Linear(out.reshape(*leading, c_out))

    return compute_outputs


@declare_operator(reduction="op")
def reduce(
    run: Run, a: Tensor, *, op: Reduction = "max", axis: Axes | None = None, keepdims: bool = False
) -> Plan[Out]:
    """Compute the maximum, sum or mean along one axis, several, or all.

    Floats are added in float64. A sum of integers is int64, and is refused if it overflows.
    """
    given_axes = range(a.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = sorted({resolve_axis("axis", dim, "a", a) for dim in given_axes})
    if len(axes) < len(given_axes):
        detail = f"axis is {list(given_axes)}; expected each axis once"
        raise InputError(detail, field="axis", code="bad_attribute")
    length = math.prod(a.shape[dim] for dim in axes)
    if op == "max" and not length:
        detail = f"a has shape {list(a.shape)}; expected at least one element along axes {axes}"
        raise InputError(detail, field="a", code="bad_shape")
    dtype = a.dtype if op == "max" or a.dtype.kind == "f" else INT64 if op == "sum" else FLOAT64
    _require_exact_promotion(run, {"a": a}, dtype)
    other_axes = [dim for dim in range(a.ndim) if dim not in axes]
    shape = [
        1 if dim in axes else a.shape[dim] for dim in (range(a.ndim) if keepdims else other_axes)
    ]
    outer_ndim = axes[0] if axes else 0
    outer_axes, inner_axes = other_axes[:outer_ndim], other_axes[outer_ndim:]

    def compute_outputs() -> Out:
        array = a.transpose([*outer_axes, *axes, *inner_axes])
        if not run.device.is_contiguous(array):
            array = primitives.copy_array(run, array, a.dtype)
        inner_size = math.prod(a.shape[dim] for dim in inner_axes)
        array = array.reshape(math.prod(a.shape[:outer_ndim]), length, inner_size)
        if op == "sum" and a.dtype.kind in "iu":
            primitives.require_axis_sums_fit(run, "a", array)
        return Out(primitives.reduce_middle_axis(run, array, op, dtype).reshape(shape))

    return compute_outputs
