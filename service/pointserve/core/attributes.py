"""The attributes of a declaration: typed values, checked by msgspec."""

import inspect
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from pointserve.core.arrays import INT32_MAX
from pointserve.core.errors import InputError, quote_value

Size = Annotated[int, Meta(ge=0, le=INT32_MAX)]
Positive = Annotated[int, Meta(ge=1, le=INT32_MAX)]
# An upper bound on a count: all values above the actual count are equivalent.
Cap = Annotated[int, Meta(ge=0)]
Distance = Annotated[float, Meta(ge=0)]
# One number for all three axes, or one for each. Not a fixed tuple, since msgspec 0.23 crashes on
# the union of one with a constrained int.
Size3 = Size | Annotated[tuple[Size, ...], Meta(min_length=3, max_length=3)]
Positive3 = Positive | Annotated[tuple[Positive, ...], Meta(min_length=3, max_length=3)]

Triple = tuple[int, int, int]

_SCALAR_TYPES = frozenset([int, float, bool, str, type(None)])


def expand_to_axes(value: int | tuple[int, ...]) -> Triple:
    a, b, c = (value,) * 3 if isinstance(value, int) else value
    return a, b, c


@dataclass(frozen=True)
class AttributeSpec:
    """One keyword-only parameter of an operator."""

    name: str
    annotation: Any
    default: Any

    @cached_property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def expected(self) -> str:
        """A description of the valid values."""
        return _describe_schema(self.schema())

    def schema(self) -> dict[str, Any]:
        schema = msgspec.json.schema(self.annotation)
        return schema if self.required else {**schema, "default": msgspec.to_builtins(self.default)}

    @cached_property
    def _holder_type(self) -> Any:
        """A struct of the value. msgspec parses its annotation once, and a bare one every time."""
        return msgspec.defstruct(self.name, [("value", self.annotation)], array_like=True)

    def bind(self, value: object) -> Any:
        builtin = value if type(value) in _SCALAR_TYPES else _to_builtin(value)
        try:
            checked = msgspec.convert((builtin,), self._holder_type).value
        except (msgspec.ValidationError, OverflowError):
            pass
        else:
            for number in checked if type(checked) is tuple else (checked,):
                if type(number) is float and not math.isfinite(number):
                    break
            else:
                return checked
        detail = f"{self.name} is {quote_value(builtin)}; expected {self.expected}"
        raise InputError(detail, field=self.name, code="bad_attribute")


def _to_builtin(value: object) -> object:
    """Convert NumPy and torch numbers, also in a list, to built-ins, and a dtype to its name."""
    if isinstance(value, (list, tuple)):
        return [item if type(item) in _SCALAR_TYPES else _to_number(item) for item in value]
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, type) and value in np.ScalarType:
        return np.dtype(value).name
    return _to_number(value)


def _to_number(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def _describe_schema(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return ", or ".join(map(_describe_schema, schema["anyOf"]))
    if "enum" in schema:
        return "one of " + ", ".join(f'"{choice}"' for choice in schema["enum"])
    if schema["type"] == "array":
        low, high = schema.get("minItems"), schema.get("maxItems")
        length = high if low == high else f"{low or 'up'} to {high}"
        return f"a list of {length}, each {_describe_schema(schema['items'])}"
    bounds = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<="}
    limits = " and ".join(f"{sign} {schema[key]}" for key, sign in bounds.items() if key in schema)
    kinds = {"integer": "an integer", "number": "a finite number", "boolean": "true or false"}
    return f"{kinds.get(schema['type'], schema['type'])} {limits}".strip()
