"""Seeded properties of the decoder."""

import copy
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pointserve import PointserveError
from pointserve.core.arrays import MAX_DIMS
from pointserve.core.errors import DecodeError
from pointserve.core.pipeline import PipelineRequest
from pointserve.wire.envelope import MAX_DEPTH
from pointserve.wire.messages import write_pipeline
from pointserve.wire.tensors import DTYPES
from tests.fuzz.decoder import (
    FORMATS,
    TENSOR_ENCODINGS,
    check_body,
    decode_request,
    encode_message,
    iter_valid_messages,
)
from tests.fuzz.mutations import mutate_message
from tests.support.memory import measure_memory

MESSAGES = list(iter_valid_messages())
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

# Names of different lengths put the data at every alignment.
tensors = st.dictionaries(
    st.text("ab", min_size=1, max_size=8),
    arrays.arrays(
        st.sampled_from(list(DTYPES.values())),
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
    ),
    max_size=4,
)


def assert_tensors_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


@pytest.mark.parametrize("format_name", FORMATS)
@seeded
@given(tensors)
def test_encoded_tensors_round_trip(format_name, inputs):
    body = b"".join(write_pipeline(FORMATS[format_name], PipelineRequest(inputs, [], [])))
    assert_tensors_equal(check_body(format_name, "pipeline", body).inputs, inputs)


@pytest.mark.parametrize(
    "encode_tensor",
    [encode_tensor for format_name, encode_tensor in TENSOR_ENCODINGS if format_name == "msgpack"],
)
@seeded
@given(tensors)
def test_tensors_from_the_msgpack_library_are_decoded(encode_tensor, inputs):
    encoded = {name: encode_tensor(array) for name, array in inputs.items()}
    body = encode_message("msgpack", {"inputs": encoded, "steps": [], "outputs": []})
    assert_tensors_equal(check_body("msgpack", "pipeline", body).inputs, inputs)


def test_the_seed_messages_are_accepted():
    for format_name, route, message in MESSAGES:
        assert check_body(format_name, route, encode_message(format_name, message))


def test_mutated_values_are_decoded_or_rejected():
    random, accepted = Random(0), []
    for _ in range(6000):
        format_name, route, message = copy.deepcopy(random.choice(MESSAGES))
        for _ in range(random.randint(1, 3)):
            mutate_message(format_name, message, random)
        accepted.append(
            check_body(format_name, route, encode_message(format_name, message)) is not None
        )
    assert 0.02 < np.mean(accepted) < 0.98


def test_mutated_bytes_are_decoded_or_rejected():
    random, accepted = Random(0), []
    bodies = [
        (format_name, route, encode_message(format_name, message))
        for format_name, route, message in MESSAGES
    ]
    for _ in range(15000):
        format_name, route, body = random.choice(bodies)
        offset = random.randrange(len(body))
        body = (
            body[:offset]
            + random.randbytes(random.randint(0, 2))
            + body[offset + random.randint(0, 2) :]
        )
        accepted.append(check_body(format_name, route, body) is not None)
    assert 0.02 < np.mean(accepted) < 0.98


def test_a_truncated_body_is_rejected():
    for format_name, route, message in MESSAGES[: 2 * len(TENSOR_ENCODINGS)]:
        body = encode_message(format_name, message)
        for end in range(len(body)):
            assert check_body(format_name, route, body[:end]) is None


PLACEHOLDER = "replace me"
OVERSIZED_VALUES = {
    "msgpack": [
        b"\x91" * 100_000 + b"\x00",
        b"\x81\xa1k" * 100_000 + b"\x00",
        b"\x91" * 3000 + b"\x00",
        b"\xdd\xff\xff\xff\xff",
        b"\xdf\xff\xff\xff\xff",
        b"\xc6\xff\xff\xff\xff",
        b"\xdd\x00\x02\x00\x00" + b"\x80" * 2**17,
    ],
    "json": [b"[" * 100_000 + b"]" * 100_000, b"[" * 900 + b"]" * 900, b"9" * 100_000],
}
TENSOR = {"dtype": "int8", "shape": [], "data": PLACEHOLDER}


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(
    "part",
    [
        {"inputs": PLACEHOLDER},
        {"inputs": {"x": PLACEHOLDER}},
        {"inputs": {"x": TENSOR}},
        {"inputs": {"x": {**TENSOR, "shape": PLACEHOLDER, "data": 0}}},
        {"steps": PLACEHOLDER},
        {"steps": [{"name": "s", "op": "radius", "inputs": {}, "attrs": {"r": PLACEHOLDER}}]},
        {"outputs": PLACEHOLDER},
        {"backend": PLACEHOLDER},
    ],
)
def test_deep_or_long_structures_are_rejected_in_bounded_memory(format_name, part):
    template = encode_message(format_name, {"inputs": {}, "steps": [], "outputs": [], **part})
    for value in OVERSIZED_VALUES[format_name]:
        body = template.replace(encode_message(format_name, PLACEHOLDER), value)
        with measure_memory() as peak:
            with pytest.raises(PointserveError) as error_info:
                decode_request(format_name, "pipeline", body)
            assert peak() < 2 * len(body) + 2**20
        assert error_info.value.status in (400, 413, 422)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("wrap", [lambda value: [0, [], value], lambda value: {'"]}\\': value}])
def test_the_depth_limit_is_exact(format_name, wrap):
    def check_depth(depth):
        value = ["[{" * 20_000]  # Brackets in a string are not nesting.
        for _ in range(depth - 2):
            value = wrap(value)
        body = encode_message(format_name, {"inputs": {}, "value": value})
        FORMATS[format_name].check_envelope(np.frombuffer(body, np.uint8))

    check_depth(MAX_DEPTH)
    with pytest.raises(DecodeError, match="nesting depth exceeds the limit of 32"):
        check_depth(MAX_DEPTH + 1)


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_tensor_with_the_maximum_rank_is_within_the_depth_limit(format_name):
    tensor = dict(TENSOR_ENCODINGS)[format_name](np.ones((1,) * MAX_DIMS))
    body = encode_message(format_name, {"inputs": {"x": tensor}})
    assert decode_request(format_name, "relu", body).inputs["x"].ndim == MAX_DIMS
