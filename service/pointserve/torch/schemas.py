"""Translates a declaration's attributes to and from a `torch.library` schema."""

import json
from collections.abc import Mapping
from typing import Any

from torch import SymInt

from pointserve.core.attributes import AttributeSpec
from pointserve.core.operator import Operator

# By JSON type. `int[1]` is a list of any length that also accepts a single integer.
_SCALAR_TYPES = {"integer": "SymInt", "number": "float", "boolean": "bool", "string": "str"}
_LIST_TYPES = {"integer": "int[1]", "number": "float[]"}


class AttributeSchema:
    """An operator's attributes as keyword-only parameters of a schema."""

    def __init__(self, operator: Operator) -> None:
        variants = {spec.name: _list_variants(spec) for spec in operator.attributes}
        self.parameters = [_format_parameter(s, variants[s.name]) for s in operator.attributes]
        # The attributes that are a scalar or a list. A schema has no union type, so a scalar is
        # passed as a list of one.
        self._union_names = tuple(
            name for name, by_type in variants.items() if len(by_type.keys() - {"null"}) > 1
        )

    def encode(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """Convert a caller's attributes to the schema's types."""
        encoded = {}
        for name, value in attrs.items():
            if not isinstance(value, (int, float, str, list, tuple)) and hasattr(value, "tolist"):
                value = value.tolist()
            if isinstance(value, tuple):
                value = list(value)
            elif name in self._union_names and value is not None and not isinstance(value, list):
                value = [value]
            encoded[name] = value
        return encoded

    def decode(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Invert `encode`."""
        return {
            name: value[0] if name in self._union_names and len(value or ()) == 1 else value
            for name, value in arguments.items()
        }


def bind_attributes(operator: Operator, values: Mapping[str, Any]) -> dict[str, Any]:
    """Check the attributes and add the defaults. A symbolic size is checked when the graph runs."""
    bound = {spec.name: spec.default for spec in operator.attributes}
    for spec in operator.attributes:
        if spec.name in values:
            value = values[spec.name]
            bound[spec.name] = value if isinstance(value, SymInt) else spec.bind(value)
    return bound


def _list_variants(spec: AttributeSpec) -> dict[str, dict[str, Any]]:
    """Return the alternatives of the attribute's JSON schema, by their JSON type."""
    schema = spec.schema()
    return {variant.get("type", "string"): variant for variant in schema.get("anyOf", [schema])}


def _format_parameter(spec: AttributeSpec, variants: Mapping[str, dict[str, Any]]) -> str:
    if "array" in variants:
        type_name = _LIST_TYPES[variants["array"]["items"]["type"]]
    else:
        [type_name] = [_SCALAR_TYPES[json_type] for json_type in variants if json_type != "null"]
    parameter = f"{type_name}{'?' * ('null' in variants)} {spec.name}"
    if spec.required:
        return parameter
    default = (
        float(spec.default) if type_name == "float" and spec.default is not None else spec.default
    )
    return f"{parameter}={json.dumps(default) if isinstance(default, str | tuple) else default}"
