"""The bodies of the Open Inference Protocol (KServe v2), with Triton's binary tensor extension.

A body is a JSON header, followed by the data of each tensor that has a `binary_data_size`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from pointserve.core.arrays import Array, make_contiguous
from pointserve.core.attributes import AttributeSpec
from pointserve.core.errors import DecodeError, InputError
from pointserve.core.operator import Operator, Request
from pointserve.core.pipeline import MAX_TENSORS
from pointserve.wire.json_format import JsonFormat, encode_json_tensor
from pointserve.wire.packing import Parts
from pointserve.wire.tensors import DTYPES, get_dtype_name, parse_dtype, parse_shape, view_bytes

HEADER_LENGTH_FIELD = "inference-header-content-length"
# The protocol's name of each dtype, such as FP32 for float32.
DATATYPES = {name: name.replace("float", "fp").upper() for name in DTYPES}

_DTYPES_BY_DATATYPE = {DATATYPES[name]: dtype for name, dtype in DTYPES.items()}
_Parameters = dict[str, bool | int | float | str]


class _RequestedOutput(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


@dataclass(frozen=True)
class ResponseOptions:
    """`binary_by_name` has the requested outputs, or is empty if all are requested."""

    request_id: str | None
    is_binary_default: bool
    binary_by_name: dict[str, bool]

    def is_binary(self, name: str) -> bool:
        return self.binary_by_name.get(name, self.is_binary_default)


@dataclass(frozen=True)
class InferenceRequest:
    inputs: dict[str, Array]
    parameters: dict[str, Any]
    options: ResponseOptions

    @property
    def output_names(self) -> list[str] | None:
        return list(self.options.binary_by_name) or None


def read_inference_request(json: JsonFormat, body: Array, header_size: int) -> InferenceRequest:
    header, binary_data = body[:header_size], body[header_size:]
    json.check_envelope(header)
    # Unknown keys are ignored, since clients add some, such as `model_name`.
    entries = json.read_map("the request", header)
    if "inputs" not in entries:
        raise InputError("the request needs the key inputs", field="inputs", code="missing")
    parameters = _read_optional(json, entries, "parameters", _Parameters) or {}
    is_binary_default = _pop_flag(parameters, "binary_data_output", False)
    binary_by_name = {
        output.name: _read_binary_flag(output, is_binary_default)
        for output in _read_optional(json, entries, "outputs", list[_RequestedOutput]) or ()
    }
    request_id = _read_optional(json, entries, "id", str)
    options = ResponseOptions(request_id, is_binary_default, binary_by_name)
    return InferenceRequest(_read_inputs(json, entries["inputs"], binary_data), parameters, options)


def build_operator_request(operator: Operator, request: InferenceRequest) -> Request:
    """Translate the parameters to the operator's attributes, `backend` and `soc`."""
    attrs = dict(request.parameters)
    options = {key: str(attrs.pop(key)) for key in ("backend", "soc") if key in attrs}
    for spec in operator.attributes:
        if isinstance(attrs.get(spec.name), str):
            attrs[spec.name] = _parse_attribute(spec, attrs[spec.name])
    return Request(operator, request.inputs, attrs, outputs=request.output_names, **options)


def write_inference_response(
    json: JsonFormat,
    model_name: str,
    outputs: Mapping[str, Array],
    parameters: Mapping[str, object],
    options: ResponseOptions,
) -> Parts:
    """Return the JSON header, and then one part per binary output."""
    tensors, buffers = [], []
    for name in [name for name in options.binary_by_name or outputs if name in outputs]:
        array, dtype_name = outputs[name], get_dtype_name(outputs[name])
        tensor = {"name": name, "datatype": DATATYPES[dtype_name], "shape": array.shape}
        if options.is_binary(name):
            tensors.append(tensor | {"parameters": {"binary_data_size": array.nbytes}})
            contiguous = make_contiguous(array, DTYPES[dtype_name])
            buffers.append(contiguous.reshape(-1).view(np.uint8).data)
        else:
            tensors.append(tensor | {"data": encode_json_tensor(array)["data"]})
    message = {"model_name": model_name, "parameters": parameters, "outputs": tensors}
    if options.request_id is not None:
        message["id"] = options.request_id
    header = msgspec.json.encode(message)
    json.check_reply_size(len(header))
    return [header, *buffers]


def _read_inputs(json: JsonFormat, raw_inputs: Raw, binary_data: Array) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    offset = 0
    raw_tensors = json.read_container("inputs", raw_inputs, list[Raw], MAX_TENSORS, "inputs")
    for index, raw in enumerate(raw_tensors):
        entries = json.read_map(f"inputs[{index}]", raw, field="inputs")
        name = (_read_optional(json, entries, "name", str) or "")[:80]
        if not name or name in inputs:
            raise DecodeError(f"the name of inputs[{index}] is missing or repeated", field="inputs")
        dtype = parse_dtype(name, _read_optional(json, entries, "datatype"), _DTYPES_BY_DATATYPE)
        shape = parse_shape(name, _read_optional(json, entries, "shape"))
        parameters = _read_optional(json, entries, "parameters", _Parameters) or {}
        size = parameters.get("binary_data_size")
        if size is None and "data" in entries:
            inputs[name] = json.read_tensor_data(name, dtype, shape, entries["data"])
        elif type(size) is int and size >= 0 and "data" not in entries:
            array = view_bytes(name, dtype, shape, binary_data[offset : offset + size])
            # Tensors follow each other without padding, and kernels require alignment.
            inputs[name] = np.require(array, requirements="A")
            offset += size
        else:
            detail = f"{name} needs either data, or a binary_data_size of 0 or more"
            raise DecodeError(detail, field=name)
    if offset != len(binary_data):
        detail = f"the body has {len(binary_data)} bytes of binary data; inputs declare {offset}"
        raise DecodeError(detail, field="inputs")
    return inputs


def _read_optional(
    json: JsonFormat, entries: Mapping[str, Raw], key: str, expected_type: Any = Any
) -> Any:
    return json.read_value(key, entries[key], expected_type) if key in entries else None


def _pop_flag(parameters: _Parameters, name: str, default: bool) -> bool:
    if not isinstance(value := parameters.pop(name, default), bool):
        raise InputError(f"the parameter {name} must be true or false", field=name)
    return value


def _read_binary_flag(output: _RequestedOutput, default: bool) -> bool:
    parameters = output.parameters or {}
    is_binary = _pop_flag(parameters, "binary_data", default)
    if parameters:  # Such as `classification`, which would change the output's meaning.
        detail = "binary_data is the only supported parameter of an output"
        raise InputError(detail, field="outputs")
    return is_binary


def _parse_attribute(spec: AttributeSpec, text: str) -> object:
    """Parse numbers that are separated by commas, and return any other text unchanged."""
    try:
        numbers = msgspec.json.decode(f"[{text}]", type=list[int | float])
    except msgspec.DecodeError:
        return text
    return numbers[0] if len(numbers) == 1 and spec.schema().get("type") != "array" else numbers
