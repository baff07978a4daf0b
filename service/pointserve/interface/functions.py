"""Operators as Python functions and methods, for `ops`, the clients and the pipeline builder."""

import inspect
from collections.abc import Callable
from typing import Any

from pointserve.core.operator import Operator, Request

# The keywords that every operator takes beside its own, with their defaults.
OPTIONS = {"backend": "auto", "outputs": None, "soc": None}


def build_request(operator: Operator, args: tuple[object, ...], kwargs: dict[str, Any]) -> Request:
    """Split a Python call's arguments into inputs, attributes and options."""
    if len(args) > len(operator.inputs):
        raise TypeError(
            f"{operator.name}() takes at most {len(operator.inputs)} tensors by position, "
            "and its attributes by keyword"
        )
    names = operator.input_names
    inputs = {names[index]: value for index, value in enumerate(args) if value is not None}
    attrs: dict[str, object] = {}
    options: dict[str, Any] = {}
    for name, value in kwargs.items():
        if name in OPTIONS:
            options[name] = [value] if name == "outputs" and isinstance(value, str) else value
        elif name not in names:
            attrs[name] = value
        elif names.index(name) < len(args):
            raise TypeError(f"{operator.name}() got multiple values for {name!r}")
        elif value is not None:
            inputs[name] = value
    return Request(operator, inputs, attrs, **options)


def create_function(operator: Operator, submit: Callable[[Request], Any]) -> Callable[..., Any]:
    """Return a function with the operator's signature that passes its request to `submit`."""

    def call_operator(*args: object, **kwargs: object) -> Any:
        return submit(build_request(operator, args, kwargs))

    return _set_function_metadata(call_operator, operator)


def create_method(operator: Operator) -> Callable[..., Any]:
    """Return a method with the operator's signature that calls the instance's `submit`."""

    def call_method(self: Any, /, *args: object, **kwargs: object) -> Any:
        return self.submit(build_request(operator, args, kwargs))

    return _set_function_metadata(
        call_method, operator, inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    )


def _set_function_metadata(
    function: Any, operator: Operator, *leading: inspect.Parameter
) -> Callable[..., Any]:
    parameters = [p.replace(annotation=p.empty) for p in operator.signature.parameters.values()]
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in OPTIONS.items()
    ]
    function.__name__ = function.__qualname__ = operator.name
    function.__doc__ = operator.doc
    function.__signature__ = inspect.Signature(
        [*leading, *parameters, *options], return_annotation=operator.result
    )
    return function
