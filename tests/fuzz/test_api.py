"""Generated requests against a real process whose kernels check their bounds.

An access out of bounds raises there, and so shows as a 500 and a traceback in the log.
"""

import copy
import os
import sys
from collections import Counter
from random import Random

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from pointserve.server.openapi import build_openapi
from tests.fuzz.decoder import encode_message, iter_valid_messages
from tests.fuzz.mutations import mutate_message
from tests.support import work_counter
from tests.support.server import run_server

EXAMPLE_COUNT = int(os.environ.get("FUZZ_EXAMPLES", 20))
# 504 is correct for a generated attribute that requires hours of computation.
ALLOWED_STATUSES = {200, 400, 404, 409, 413, 415, 422, 504}


def remove_msgpack_bodies(document):
    """schemathesis cannot write msgpack, which has the same schemas and its own test below."""
    for methods in document["paths"].values():
        if "post" in methods:
            methods["post"]["requestBody"]["content"].pop("application/msgpack", None)
    return document


CALL_PATHS = ("/v1/ops/", "/v1/pipeline")
DOCUMENT = remove_msgpack_bodies(build_openapi())
SCHEMA = schemathesis.openapi.from_dict(DOCUMENT)
OPERATIONS = [(method, path) for path, methods in DOCUMENT["paths"].items() for method in methods]


@pytest.fixture(scope="module")
def checked_server():
    flags = "--max-memory-mb", 64, "--timeout", 2, "--log-level", "warning"
    # This program loads the bounds-checked kernels that `make kernels` has compiled.
    program = [sys.executable, "-P", work_counter.__file__]
    with run_server(*flags, env={"NUMBA_BOUNDSCHECK": "1"}, program=program) as server:
        yield server
        assert server.process.poll() is None
        assert "Traceback" not in server.log


def send_case(case, server):
    response = case.call(base_url=server.url, timeout=60)
    assert response.status_code in ALLOWED_STATUSES, f"{response.text}\n{server.log}"
    case.validate_response(response, [content_type_conformance, response_schema_conformance])
    return response.status_code


def test_each_get_matches_the_schema(checked_server):
    for method, path in OPERATIONS:
        if method == "get" and "{name}" not in path:
            assert send_case(SCHEMA[path][method].Case(), checked_server) == 200


@pytest.mark.parametrize(
    "path",
    [path for method, path in OPERATIONS if method == "post" and path.startswith(CALL_PATHS)],
)
def test_generated_calls_match_the_schema(checked_server, path):
    operation = SCHEMA[path]["post"]
    example = DOCUMENT["paths"][path]["post"]["requestBody"]["content"]["application/json"][
        "example"
    ]
    assert (
        send_case(operation.Case(body=example, media_type="application/json"), checked_server)
        == 200
    )

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=EXAMPLE_COUNT,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode]))
    def call(case):
        send_case(case, checked_server)
        # Generated tensors are rarely valid, so also send the attributes with the example's.
        if isinstance(case.body, dict) and isinstance(attrs := case.body.get("attrs"), dict):
            body = {**example, "attrs": {**example.get("attrs", {}), **attrs}}
            send_case(operation.Case(body=body, media_type="application/json"), checked_server)

    call()


def test_mutated_examples_cause_no_internal_error(checked_server):
    random, messages, statuses = Random(0), list(iter_valid_messages()), Counter()
    with httpx.Client(base_url=checked_server.url, timeout=60) as http:
        for _ in range(150 * EXAMPLE_COUNT):
            format_name, route, message = copy.deepcopy(random.choice(messages))
            mutate_message(format_name, message, random)
            response = http.post(
                "/v1/pipeline" if route == "pipeline" else f"/v1/ops/{route}",
                content=encode_message(format_name, message),
                headers={"content-type": f"application/{format_name}"},
            )
            assert response.status_code in ALLOWED_STATUSES, (
                f"{route} {message}\n{checked_server.log}"
            )
            statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400], statuses[422]) > 50
