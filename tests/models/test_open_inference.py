"""The Open Inference Protocol, with Triton's binary tensor extension."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from pointserve import ops
from pointserve.operators import OPERATORS
from pointserve.wire.open_inference import DATATYPES
from tests.models import served
from tests.models.conftest import API_KEY, AUTHORIZATION

HEADER_LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def triton():
    return pytest.importorskip("tritonclient.http")


@pytest.fixture
def triton_client(triton, server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        client.register_plugin(lambda request: request.headers.update(AUTHORIZATION))
        yield client


def create_triton_input(triton, name, array, is_binary=True):
    tensor = triton.InferInput(name, list(array.shape), DATATYPES[array.dtype.name])
    return tensor.set_data_from_numpy(array, binary_data=is_binary)


def describe_tensor(name, array, **fields):
    return {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape, **fields}


def test_tritonclient_reads_health_and_metadata(triton_client):
    assert triton_client.is_server_live()
    assert triton_client.is_server_ready()
    assert triton_client.is_model_ready("encoder")
    assert not triton_client.is_model_ready("absent")
    assert triton_client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = triton_client.get_model_metadata("encoder")
    assert metadata["inputs"] == [{"name": "points", "datatype": "FP32", "shape": [-1, 4]}]
    metadata = triton_client.get_model_metadata("radius")
    assert {"name": "edges", "datatype": "INT32", "shape": [2, -1]} in metadata["outputs"]


@pytest.mark.parametrize("is_binary", [True, False])
def test_tritonclient_calls_a_model(triton, triton_client, scan, is_binary):
    outputs = [
        triton.InferRequestedOutput("sites", binary_data=not is_binary),
        triton.InferRequestedOutput("features", binary_data=is_binary),
    ]
    inputs = [create_triton_input(triton, "points", scan.points, is_binary)]
    result = triton_client.infer("encoder", inputs, outputs=outputs, request_id="42")
    assert result.get_response()["id"] == "42"
    for name, expected in served.encoder.run(points=scan.points).outputs.items():
        np.testing.assert_array_equal(result.as_numpy(name), expected, strict=True)


@pytest.mark.parametrize("point_count", [0, 100])
def test_tritonclient_calls_an_operator(triton, triton_client, scan, point_count):
    points = scan.points[:point_count]
    parameters = {name: ",".join(map(str, value)) for name, value in served.GRID.items()}
    result = triton_client.infer(
        "dynamic_voxelize",
        [create_triton_input(triton, "points", points)],
        parameters=parameters | {"backend": "numpy"},
    )
    assert result.get_response()["parameters"]["backend"] == "numpy"
    expected = ops.dynamic_voxelize(points, **served.GRID).coors
    np.testing.assert_array_equal(result.as_numpy("coors"), expected)


def test_tritonclient_reads_an_error(triton, triton_client):
    inputs = [create_triton_input(triton, "points", np.zeros((2, 3), "f"))]
    with pytest.raises(triton.InferenceServerException, match=r"\[422\] points has shape \[2, 3\]"):
        triton_client.infer("encoder", inputs)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_node_calls_a_model(server):
    command = ["node", Path(__file__).with_name("infer.mjs"), server.url, API_KEY]
    boxes = json.loads(subprocess.check_output(command))
    assert boxes == [-2, -1, 0, 4, 2, 1.5, 0, 4, 3, 1, 4, 2, 1.5, 0]


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_example_matches_the_library(http, name):
    request = OPERATORS[name].examples[0].build_request()
    arrays = request.inputs
    parameters = {
        key: ",".join(map(str, value)) if isinstance(value, list | tuple) else value
        for key, value in request.attrs.items()
        if value is not None
    }
    inputs = [
        describe_tensor(key, array, parameters={"binary_data_size": array.nbytes})
        for key, array in arrays.items()
    ]
    header = json.dumps({"inputs": inputs, "parameters": parameters | {"binary_data_output": True}})
    response = http.post(
        f"/v2/models/{name}/infer",
        content=header.encode() + b"".join(array.tobytes() for array in arrays.values()),
        headers={HEADER_LENGTH: str(len(header))},
    )
    assert response.is_success, response.text
    expected = b"".join(array.tobytes() for array in ops.submit(request).outputs.values())
    assert response.content[int(response.headers[HEADER_LENGTH]) :] == expected
    metadata = http.get(f"/v2/models/{name}").json()
    assert [tensor["name"] for tensor in metadata["inputs"]] == OPERATORS[name].input_names


@pytest.mark.parametrize(
    ("fields", "data", "header_length", "status", "message"),
    [
        ({"parameters": {"binary_data_size": 8}}, bytes(7), None, 400, "has 7 bytes of data"),
        ({"parameters": {"binary_data_size": 8}}, bytes(9), None, 400, "inputs declare 8"),
        ({"parameters": {"binary_data_size": -8}}, bytes(8), None, 400, "either data, or"),
        ({}, b"", None, 400, "either data, or"),
        ({"data": [1], "datatype": "BYTES"}, b"", None, 400, "expected one of FP16"),
        ({"data": [1.5]}, b"", None, 400, "expected int64"),
        ({"data": [1]}, b"", "9999", 400, "but the body has"),
        ({"data": [1]}, b"", "-1", 400, "expected a byte count"),
        ({"data": [1]}, b"", str(2**40), 413, "the limit is"),
    ],
)
def test_invalid_bodies_get_the_protocol_error(http, fields, data, header_length, status, message):
    header = json.dumps({"inputs": [describe_tensor("value", np.int64([1]), **fields)]}).encode()
    response = http.post(
        "/v2/models/stateful/infer",
        content=header + data,
        headers={HEADER_LENGTH: header_length or str(len(header))},
    )
    assert response.status_code == status
    assert message in response.json()["error"]


def test_routing_errors_use_the_protocol_format(http):
    assert http.get("/v2/models/radiu").json() == {
        "error": "unknown model 'radiu'; did you mean 'radius'?"
    }
    assert list(http.get("/v2/models/radius/versions/1").json()) == ["error"]
