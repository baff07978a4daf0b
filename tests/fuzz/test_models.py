"""Mutated requests to a served pipeline and to the Open Inference Protocol."""

import copy
import json
from collections import Counter
from random import Random

import httpx
import pytest

from tests.fuzz.decoder import encode_message
from tests.fuzz.mutations import mutate_message
from tests.fuzz.test_api import ALLOWED_STATUSES, EXAMPLE_COUNT
from tests.support.server import run_server

JSON_TENSOR = {"dtype": "float32", "shape": [1, 4], "data": [0, 0, 0, 0]}
INFERENCE_INPUT = {"name": "points", "datatype": "FP32", "shape": [1, 4]}
BINARY_INPUT = INFERENCE_INPUT | {"parameters": {"binary_data_size": 16}}
OUTPUTS = [{"name": "coors", "parameters": {"binary_data": True}}]
GRID = {"voxel_size": "1,1,1", "coors_range": "0,0,0,4,4,4", "binary_data_output": False}
# Each is a path, a format, a valid message, and the binary data that follows it.
CASES = {
    "v1 json": (
        "/v1/models/voxels",
        "json",
        {"inputs": {"points": JSON_TENSOR}, "outputs": ["coors"]},
        b"",
    ),
    "v1 msgpack": (
        "/v1/models/voxels",
        "msgpack",
        {"inputs": {"points": JSON_TENSOR | {"data": bytes(16)}}, "outputs": ["coors"]},
        b"",
    ),
    "v2 json": (
        "/v2/models/voxels/infer",
        "json",
        {"id": "1", "inputs": [INFERENCE_INPUT | {"data": [0, 0, 0, 0]}], "outputs": OUTPUTS},
        b"",
    ),
    "v2 binary": (
        "/v2/models/dynamic_voxelize/infer",
        "json",
        {"inputs": [BINARY_INPUT], "outputs": OUTPUTS, "parameters": GRID},
        bytes(16),
    ),
}


@pytest.fixture(scope="module")
def http():
    flags = "--model=voxels=tests.models.pipeline:voxels", "--max-memory-mb=64"
    with run_server(*flags) as server, httpx.Client(base_url=server.url, timeout=60) as client:
        yield client
        assert "Traceback" not in server.log


@pytest.mark.parametrize("name", CASES)
def test_mutated_requests_cause_no_internal_error(http, name):
    path, format_name, valid_message, data = CASES[name]
    random, statuses = Random(0), Counter()
    for _ in range(25 * EXAMPLE_COUNT):
        message = copy.deepcopy(valid_message)
        mutate_message(format_name, message, random)
        header = encode_message(format_name, message)
        headers = {
            "content-type": f"application/{format_name}",
            "inference-header-content-length": str(len(header)),
        }
        response = http.post(path, content=header + data, headers=headers)
        assert response.status_code in ALLOWED_STATUSES, f"{message}\n{response.text}"
        if response.is_error:
            assert ("error" if name.startswith("v2") else "detail") in json.loads(response.content)
        statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400], statuses[422]) > 0
