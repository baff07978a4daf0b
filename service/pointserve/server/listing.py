"""The response schemas of the health, operator, backend and model listings."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from pointserve.core.backend import Backend
from pointserve.core.operator import Operator
from pointserve.core.tensor_type import TensorType
from pointserve.core.tensors import Role, TensorSpec


class Health(Struct):
    status: str


class TensorInfo(Struct):
    name: str
    holds: str
    shape: str
    optional: bool


class AttributeInfo(Struct):
    name: str
    required: bool
    schema: dict[str, Any]


class OperatorInfo(Struct):
    name: str
    signature: str
    doc: str
    inputs: list[TensorInfo]
    attrs: list[AttributeInfo]
    outputs: list[TensorInfo]
    backends: list[str]


class BackendInfo(Struct, omit_defaults=True):
    """A backend's status. `reason` is present only if it is unavailable.

    `excluded` maps each operator that is never routed to it to the reason. `devices` describes what
    it runs on.
    """

    name: str
    priority: int
    available: bool
    reason: str | None = None
    excluded: dict[str, str] | None = None
    devices: str | None = None


class ModelTensorInfo(Struct):
    """A size of -1 is variable. `dtype` or `shape` is null if it depends on the inputs."""

    name: str
    dtype: str | None
    shape: list[int] | None


class ModelInfo(Struct):
    """`device` is that of a torch model's inputs, or "auto" for a pipeline."""

    name: str
    inputs: list[ModelTensorInfo]
    outputs: list[ModelTensorInfo]
    device: str
    ready: bool


class ServerMetadata(Struct):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(Struct):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(Struct):
    name: str
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


def describe_model_tensor(name: str, declaration: TensorType | TensorSpec) -> ModelTensorInfo:
    if isinstance(declaration, TensorType):
        return ModelTensorInfo(name, declaration.dtype.name, list(declaration.shape))
    dims = declaration.shape.dims
    shape = None if dims is None else [int(dim) if dim.isdigit() else -1 for dim in dims]
    return ModelTensorInfo(name, "int32" if declaration.role is Role.INDEX else None, shape)


def describe_operator(operator: Operator, backends: Iterable[Backend]) -> OperatorInfo:
    return OperatorInfo(
        operator.name,
        operator.signature_text,
        operator.doc,
        [_describe_tensor(spec) for spec in operator.inputs],
        [AttributeInfo(spec.name, spec.required, spec.schema()) for spec in operator.attributes],
        [_describe_tensor(spec) for spec in operator.outputs],
        [backend.name for backend in backends if backend.implements(operator)],
    )


def describe_backend(backend: Backend) -> BackendInfo:
    reason, excluded = backend.unavailable(), dict(backend.excluded())
    return BackendInfo(
        backend.name,
        backend.priority,
        reason is None,
        reason,
        excluded or None,
        backend.describe_devices(),
    )


def _describe_tensor(spec: TensorSpec) -> TensorInfo:
    return TensorInfo(spec.name, spec.role.value, str(spec.shape), spec.optional)
