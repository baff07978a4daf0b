"""The decoder's invariants for any body, and valid seed messages."""

import json

import msgpack
import msgspec
import numpy as np

from pointserve import PointserveError
from pointserve.operators import OPERATORS
from pointserve.wire.json_format import JsonFormat
from pointserve.wire.messages import read_pipeline, read_request
from pointserve.wire.msgpack_format import MsgpackFormat
from pointserve.wire.problems import read_problem, write_problem

FORMATS = {"msgpack": MsgpackFormat(), "json": JsonFormat(1 << 24)}
ROUTES = ["pipeline", *sorted(OPERATORS)]


def decode_request(format_name, route, body):
    """Decode `body` as the service does, and validate its names and attributes."""
    buffer = np.frombuffer(bytearray(body), np.uint8)
    if route == "pipeline":
        pipeline = read_pipeline(FORMATS[format_name], buffer)
        pipeline.check()
        return pipeline
    request = read_request(FORMATS[format_name], OPERATORS[route], buffer)
    request.operator.bind_attributes(request.attrs)
    return request


def check_body(format_name, route, body):
    """Assert that `body` gives a short error, or the same tensors as the reference parser."""
    try:
        request = decode_request(format_name, route, body)
    except PointserveError as error:
        _check_error(error)
        return None
    for array in request.inputs.values():
        assert array.flags.carray  # Aligned, writable and contiguous.
    try:
        reference = parse_message(format_name, body)
    except (ValueError, TypeError, RecursionError):
        return request  # The value of a repeated key is skipped unread, so it may be malformed.
    tensors = {name: t for name, t in (reference.get("inputs") or {}).items() if t is not None}
    assert tensors.keys() == request.inputs.keys()
    for name, tensor in tensors.items():
        expected, actual = _decode_reference_tensor(tensor), request.inputs[name]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if format_name == "json":
            np.testing.assert_array_equal(actual, expected)
        else:
            assert actual.tobytes() == expected.tobytes()
    return request


def _check_error(error):
    assert error.status in (400, 413, 422)
    problem = write_problem(error)
    assert len(problem) < 8192
    assert str(read_problem(error.status, problem)) == str(error)


def _decode_reference_tensor(tensor):
    if b"data" in tensor:
        shape = () if tensor.get(b"nd") is False else tensor[b"shape"]
        return np.frombuffer(tensor[b"data"], tensor[b"type"]).reshape(shape)
    if isinstance(tensor["data"], bytes):
        return np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])
    values = np.array(tensor["data"], object).reshape(-1)
    values = [float(value) if isinstance(value, str) else value for value in values]
    return np.array(values, tensor["dtype"]).reshape(tensor["shape"])


def encode_plain_tensor(array):
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": array.tobytes()}


def encode_msgpack_numpy_tensor(array):
    fields = {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": list(array.shape)}
    return {**fields, b"data": array.tobytes()}


def encode_json_tensor(array):
    return {**encode_plain_tensor(array), "data": array.tolist()}


def encode_message(format_name, message):
    return json.dumps(message).encode() if format_name == "json" else msgpack.packb(message)


def parse_message(format_name, body):
    return (
        json.loads(body) if format_name == "json" else msgpack.unpackb(body, strict_map_key=False)
    )


TENSOR_ENCODINGS = [
    ("msgpack", encode_plain_tensor),
    ("msgpack", encode_msgpack_numpy_tensor),
    ("json", encode_json_tensor),
]


def iter_valid_messages():
    """Yield (format, route, message) for each operator's first example, as call and pipeline."""
    for name, operator in OPERATORS.items():
        request = operator.examples[0].build_request()
        attrs = json.loads(msgspec.json.encode(request.attrs))
        step = {"name": "s", "op": name, "inputs": {n: n for n in request.inputs}, "attrs": attrs}
        output = operator.output_names[0]
        for format_name, encode_tensor in TENSOR_ENCODINGS:
            inputs = {name: encode_tensor(array) for name, array in request.inputs.items()}
            common = {"inputs": inputs, "backend": "auto", "soc": "910B3"}
            yield format_name, name, {**common, "attrs": attrs, "outputs": [output]}
            yield format_name, "pipeline", {**common, "steps": [step], "outputs": [f"s.{output}"]}
