"""LLVM's short vectors as a Numba type, with element-wise operators.

A scalar operand is broadcast to the lanes. LLVM maps a vector to whatever registers the CPU has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = ir.IntType(1)
        if vector.dtype != types.boolean:
            element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def emit_broadcast(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector that holds `value` in every lane."""
    undefined = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(undefined, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, undefined, ir.VectorType(ir.IntType(32), lanes)(None))


def emit_vector_operands(
    context: Any, builder: Any, vector: VectorType, value_types: Any, values: Any
) -> list[Any]:
    """Return `values`, with each scalar cast and broadcast to the type `vector`."""
    return [
        value
        if isinstance(value_type, VectorType)
        else emit_broadcast(
            builder, context.cast(builder, value, value_type, vector.dtype), vector.lanes
        )
        for value_type, value in zip(value_types, values, strict=True)
    ]


def find_vector_type(*value_types: Any) -> Any:
    return next(
        (value_type for value_type in value_types if isinstance(value_type, VectorType)), None
    )


def _define_operator(
    python_operator: Any, emit: Callable[..., Any], compares: bool = False
) -> None:
    """Type and lower an operator directly. `@overload` would compile a function per signature."""

    @infer_global(python_operator)
    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, args: Any, _: Any) -> Any:
            if not (vector := find_vector_type(*args)):
                return None
            return (VectorType(types.boolean, vector.lanes) if compares else vector)(*args)

    @lower_builtin(python_operator, VectorType, VectorType)
    @lower_builtin(python_operator, VectorType, types.Number)
    @lower_builtin(python_operator, types.Number, VectorType)
    @lower_builtin(python_operator, VectorType, types.Boolean)
    @lower_builtin(python_operator, types.Boolean, VectorType)
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = find_vector_type(*signature.args)
        operands = emit_vector_operands(context, builder, vector, signature.args, args)
        return emit(builder, isinstance(vector.dtype, types.Float), *operands)


def _create_arithmetic_emitter(on_floats: str, on_integers: str) -> Callable[..., Any]:
    return lambda builder, floats, a, b: getattr(builder, on_floats if floats else on_integers)(
        a, b
    )


def _create_comparison_emitter(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, floats: bool, a: Any, b: Any) -> Any:
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return (on_floats if floats else builder.icmp_signed)(symbol, a, b)

    return emit


_define_operator(operator.add, _create_arithmetic_emitter("fadd", "add"))
_define_operator(operator.sub, _create_arithmetic_emitter("fsub", "sub"))
_define_operator(operator.mul, _create_arithmetic_emitter("fmul", "mul"))
_define_operator(operator.truediv, _create_arithmetic_emitter("fdiv", "sdiv"))
_define_operator(operator.and_, _create_arithmetic_emitter("and_", "and_"))
_define_operator(operator.or_, _create_arithmetic_emitter("or_", "or_"))
for _name, _symbol in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items():
    _define_operator(getattr(operator, _name), _create_comparison_emitter(_symbol), compares=True)
