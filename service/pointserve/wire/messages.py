"""Serialization of requests and replies. A body is a writable uint8 array."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from pointserve.core.arrays import Array, as_array
from pointserve.core.errors import InputError, annotate_step_errors, check_known, quote_value
from pointserve.core.operator import Operator, Request
from pointserve.core.pipeline import (
    MAX_STEPS,
    MAX_TENSORS,
    ModelRequest,
    PipelineReply,
    PipelineRequest,
    Step,
    check_name,
)
from pointserve.core.results import Reply
from pointserve.operators import OPERATORS
from pointserve.wire.format import Format
from pointserve.wire.packing import Parts

_REQUEST_KEYS = ("inputs", "attrs", "backend", "outputs", "soc")
_PIPELINE_KEYS = ("inputs", "steps", "outputs", "backend", "soc")
_STEP_KEYS = ("name", "op", "inputs", "attrs", "backend", "soc")
# Each reply's type, with tensors that are not yet decoded.
_RAW_REPLY_TYPES = {
    base: msgspec.defstruct(base.__name__, [("outputs", dict[str, Raw])], bases=(base,))
    for base in (Reply, PipelineReply)
}


def read_request(wire_format: Format, operator: Operator, body: Array) -> Request:
    wire_format.check_envelope(body)
    entries = wire_format.read_record("the request", body, _REQUEST_KEYS)
    inputs = (
        wire_format.read_map("inputs", entries["inputs"], field="inputs")
        if "inputs" in entries
        else {}
    )
    operator.check_input_names(inputs)
    outputs = (
        wire_format.read_value("outputs", entries["outputs"], list[str])
        if "outputs" in entries
        else None
    )
    return Request(
        operator,
        {name: wire_format.read_tensor(name, raw, body) for name, raw in inputs.items()},
        _read_attrs(wire_format, entries),
        outputs=outputs,
        **_read_options(wire_format, entries),
    )


def read_pipeline(wire_format: Format, body: Array) -> PipelineRequest:
    wire_format.check_envelope(body)
    entries = wire_format.read_record("the pipeline", body, _PIPELINE_KEYS)
    _require_keys("the pipeline", entries, "inputs", "steps", "outputs")
    steps = wire_format.read_container("steps", entries["steps"], list[Raw], MAX_STEPS, "steps")
    inputs = wire_format.read_map("inputs", entries["inputs"], MAX_TENSORS, "inputs")
    for name in inputs:
        check_name("input", name, "inputs")
    return PipelineRequest(
        {name: wire_format.read_tensor(name, raw, body) for name, raw in inputs.items()},
        [_read_step(wire_format, step_index, raw) for step_index, raw in enumerate(steps)],
        wire_format.read_value("outputs", entries["outputs"], list[str], max_size=32 * MAX_TENSORS),
        **_read_options(wire_format, entries),
    )


def read_model_request(wire_format: Format, body: Array) -> ModelRequest:
    wire_format.check_envelope(body)
    entries = wire_format.read_record("the request", body, ("inputs", "outputs"))
    _require_keys("the request", entries, "inputs")
    inputs = wire_format.read_map("inputs", entries["inputs"], MAX_TENSORS, "inputs")
    for name in inputs:
        check_name("input", name, "inputs")
    outputs = None
    if "outputs" in entries:
        outputs = wire_format.read_value("outputs", entries["outputs"], list[str])
    return ModelRequest(
        {name: wire_format.read_tensor(name, raw, body) for name, raw in inputs.items()}, outputs
    )


def _read_step(wire_format: Format, step_index: int, raw: Raw) -> Step:
    entries = wire_format.read_record(f"steps[{step_index}]", raw, _STEP_KEYS, "steps")
    _require_keys(f"steps[{step_index}]", entries, "name", "op", "inputs")
    name = wire_format.read_value("name", entries["name"], str)
    with annotate_step_errors(name):
        operator = wire_format.read_value("op", entries["op"], str)
        check_known("operator", operator, OPERATORS, "op")
        inputs = wire_format.read_value("inputs", entries["inputs"], dict[str, Any])
        references = {key: reference for key, reference in inputs.items() if reference is not None}
        OPERATORS[operator].check_input_names(references)
        for key, reference in references.items():
            if not isinstance(reference, str):
                expected = "the name of one of the pipeline's inputs, or a step.output"
                raise InputError(
                    f"{key} is {quote_value(reference)}; expected {expected}", field=key
                )
        attrs = _read_attrs(wire_format, entries)
        # Validated now, so that many steps cannot accumulate invalid values in memory.
        OPERATORS[operator].bind_attributes(attrs)
        return Step(
            name, OPERATORS[operator], references, attrs, **_read_options(wire_format, entries)
        )


def _read_attrs(wire_format: Format, entries: Mapping[str, Raw]) -> dict[str, Any]:
    attrs = (
        wire_format.read_value("attrs", entries["attrs"], dict[str, Any])
        if "attrs" in entries
        else {}
    )
    return {name: wire_format.convert_attribute(name[:80], value) for name, value in attrs.items()}


def _read_options(wire_format: Format, entries: Mapping[str, Raw]) -> dict[str, Any]:
    return {
        key: wire_format.read_value(key, entries[key], str)
        for key in ("backend", "soc")
        if key in entries
    }


def _require_keys(description: str, entries: Mapping[str, Raw], *keys: str) -> None:
    for key in keys:
        if key not in entries:
            raise InputError(f"{description} needs the key {key}", field=key, code="missing")


def write_request(wire_format: Format, request: Request) -> Parts:
    message = {
        "inputs": {name: as_array(name, value) for name, value in request.inputs.items()},
        "attrs": _write_attrs(request.operator, request.attrs),
        "backend": request.backend,
        "outputs": None if request.outputs is None else list(request.outputs),
        "soc": request.soc,
    }
    return wire_format.encode(message, "inputs")


def write_pipeline(wire_format: Format, pipeline: PipelineRequest) -> Parts:
    pipeline.check()
    steps = [
        {
            "name": step.name,
            "op": step.operator.name,
            "inputs": step.inputs,
            "attrs": _write_attrs(step.operator, step.attrs),
            "backend": step.backend,
            "soc": step.soc,
        }
        for step in pipeline.steps
    ]
    message = {
        "inputs": {name: as_array(name, value) for name, value in pipeline.inputs.items()},
        "steps": steps,
        "outputs": pipeline.outputs,
        "backend": pipeline.backend,
        "soc": pipeline.soc,
    }
    return wire_format.encode(message, "inputs")


def write_model_request(wire_format: Format, inputs: Mapping[str, object]) -> Parts:
    arrays = {name: as_array(name, value) for name, value in inputs.items()}
    return wire_format.encode({"inputs": arrays}, "inputs")


def _write_attrs(operator: Operator, attrs: Mapping[str, object]) -> dict[str, Any]:
    """Validate the attributes, which also converts them to serializable Python values."""
    bound = operator.bind_attributes(attrs)
    return {name: bound[name] for name in attrs}


def write_reply(wire_format: Format, reply: Reply | PipelineReply) -> Parts:
    message = msgspec.to_builtins(msgspec.structs.replace(reply, outputs={}))
    message["outputs"] = {name: as_array(name, value) for name, value in reply.outputs.items()}
    return wire_format.encode(message, "outputs")


def read_reply[AnyReply: (Reply, PipelineReply)](
    wire_format: Format, reply_type: type[AnyReply], body: Array
) -> AnyReply:
    reply = wire_format.decode("the reply", body, _RAW_REPLY_TYPES[reply_type])
    outputs = {
        name: wire_format.read_tensor(name, raw, body) for name, raw in reply.outputs.items()
    }
    return reply_type(**{**msgspec.structs.asdict(reply), "outputs": outputs})
