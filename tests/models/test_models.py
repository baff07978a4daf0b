"""Served models under /v1."""

import asyncio
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgpack
import numpy as np
import pytest
from openapi_spec_validator import validate

import pointserve
from pointserve import ops
from pointserve.core.pipeline import ModelRequest
from pointserve.server.models import load_models
from pointserve.server.settings import Settings
from tests.models import served
from tests.models.conftest import API_KEY, MODEL_NAMES
from tests.support.server import POINTSERVE


def trigger_fault(client, fault):
    return client.infer("faulty", value=[served.FAULTS.index(fault)])


@pytest.mark.parametrize("name", ["encoder", "voxels"])
def test_outputs_and_steps_equal_those_in_process(client, scan, name):
    actual, expected = (
        client.infer(name, points=scan.points),
        getattr(served, name).run(points=scan.points),
    )
    np.testing.assert_equal(actual.outputs, expected.outputs)
    assert all(len(array) > 100 for array in actual.outputs.values())
    assert [step.name for step in actual.steps] == [step.name for step in expected.steps]


def test_steps_report_each_operator_call(client, scan):
    steps = client.infer("encoder", points=scan.points).steps
    assert [step.name for step in steps] == [
        "dynamic_voxelize_0",
        "dynamic_scatter_1",
        "subm_conv3d_2",
    ]
    assert all(s.backend.name == "numba" and s.tiling.stages and s.timing.compute_ms for s in steps)


def test_the_async_client_calls_a_model(server):
    async def call_model():
        async with pointserve.AsyncClient(server.url, api_key=API_KEY) as client:
            return await client.infer("stateful", value=[7])

    assert asyncio.run(call_model()).outputs["value"].tolist() == [7]


@pytest.mark.parametrize(("name", "output"), [("encoder", "sites"), ("voxels", "coors")])
def test_stock_msgpack_and_httpx_select_an_output(http, scan, name, output):
    tensor = {"dtype": "float32", "shape": scan.points.shape, "data": scan.points.tobytes()}
    response = http.post(
        f"/v1/models/{name}",
        content=msgpack.packb({"inputs": {"points": tensor}, "outputs": [output]}),
        headers={"Content-Type": "application/msgpack"},
    )
    outputs = msgpack.unpackb(response.content)["outputs"]
    assert list(outputs) == [output]
    assert (
        outputs[output]["data"]
        == getattr(served, name).run(points=scan.points).outputs[output].tobytes()
    )


def test_listings_and_openapi_describe_each_model(http):
    assert [model["name"] for model in http.get("/v1/models").json()] == [*MODEL_NAMES, "alias"]
    assert http.get("/v1/models/encoder").json() == {
        "name": "encoder",
        "inputs": [{"name": "points", "dtype": "float32", "shape": [-1, 4]}],
        "outputs": [
            {"name": "features", "dtype": "float32", "shape": [-1, 8]},
            {"name": "sites", "dtype": "int32", "shape": [-1, 4]},
        ],
        "device": "cpu",
        "ready": True,
    }
    document = http.get("/openapi.json").json()
    paths = {path: item for path, item in document["paths"].items() if "/v1/ops" not in path}
    validate(document | {"paths": paths})
    for name in MODEL_NAMES:
        content = paths[f"/v1/models/{name}"]["post"]["requestBody"]["content"]
        assert http.post(
            f"/v1/models/{name}", json=content["application/json"]["example"]
        ).is_success
    assert 'operator="encoder",status="200"' in http.get("/metrics").text


@pytest.mark.parametrize(
    ("name", "inputs", "status", "code"),
    [
        ("encoder", {"points": np.zeros((2, 3), "f")}, 422, "bad_shape"),
        ("voxels", {"points": np.zeros((2, 4))}, 422, "bad_dtype"),
        ("encoder", {}, 422, "missing"),
        ("encoder", {"point": np.zeros((2, 4), "f")}, 422, "unknown_name"),
        ("encodr", {}, 404, "unknown_model"),
        ("encoder", {"points": np.zeros((2**19, 4), "f")}, 413, "body_limit"),
    ],
)
def test_invalid_requests_are_rejected(client, name, inputs, status, code):
    with pytest.raises(pointserve.PointserveError) as raised:
        client.infer(name, **inputs)
    assert (raised.value.status, raised.value.code) == (status, code)


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("exception", 500, "the model faulty raised KeyError: 'no such anchor'"),
        ("exit", 500, "the model faulty raised SystemExit: 3"),
        ("wrong shape", 500, "the model's output value has shape [2]; expected [1]"),
        ("wrong type", 500, "the model returned 'Tensor'; expected a dict"),
        ("invalid call", 422, "step 'radius_0': r is -1"),
        ("large allocation", 413, "the limit is 64 MiB"),
    ],
)
def test_the_request_after_a_failure_succeeds(client, fault, status, message):
    with pytest.raises(pointserve.PointserveError, match=re.escape(message)) as raised:
        trigger_fault(client, fault)
    assert raised.value.status == status
    assert "Traceback" not in str(raised.value)
    assert trigger_fault(client, "none").outputs["value"].tolist() == [0]


def test_the_memory_budget_applies_to_each_call_separately(client):
    assert len(trigger_fault(client, "many allocations").steps) == 8


def test_concurrent_requests_do_not_share_state(client):
    def call_model(value):
        return client.infer(["stateful", "alias"][value % 2], value=[value]).outputs["value"].item()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(call_model, range(48))) == list(range(48))


def test_a_model_cannot_modify_the_callers_array_in_process():
    value = np.array([7])
    assert served.stateful.run(value=value).outputs["value"].tolist() == value.tolist() == [7]


def test_only_the_latest_model_keeps_its_openmp_threads(monkeypatch):
    stopped_threads = []
    monkeypatch.setattr(
        "pointserve.server.models.stop_openmp_threads",
        lambda: stopped_threads.append(threading.current_thread()),
    )
    models = load_models([f"{n}=tests.models.served:{n}" for n in ("stateful", "faulty")], 64)
    for name in "stateful", "stateful", "faulty", "faulty":
        arguments = ModelRequest({"value": [0]}), ops.engine, ops.engine.start_run()
        models[name].executor.submit(models[name].infer, *arguments).result()
    first_thread = models["stateful"].executor.submit(threading.current_thread).result()
    assert stopped_threads == [threading.current_thread()] * 2 + [first_thread]


def test_model_routes_require_the_key(server):
    with httpx.Client(base_url=server.url) as http:
        for path in "/v1/models", "/v1/models/encoder", "/v2", "/v2/models/encoder":
            assert http.get(path).status_code == 401
        for path in "/v1/models/encoder", "/v2/models/encoder/infer":
            assert http.post(path, json={}).status_code == 401
        assert http.get("/v2/health/live").json() == {"live": True}
        assert http.get("/v2/health/ready").json()["ready"]


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        (["a=tests.models.served:absent"], "has no attribute 'absent'"),
        (["a=tests.models.served:GRID"], "its type is dict"),
        (["a=tests.models.served:empty_pipeline"], "the pipeline has no outputs"),
        (["radius=tests.models.served:voxels"], "an operator is named radius"),
        (["a=tests.models.served:voxels"] * 2, "another model"),
    ],
)
def test_loading_reports_the_reason(entries, reason):
    with pytest.raises(pointserve.InputError, match=reason):
        load_models(entries, thread_count=1)


def test_a_load_failure_in_the_working_directory_stops_the_start(tmp_path):
    (tmp_path / "broken.py").write_text("open('weights.pt')")
    command = [*POINTSERVE, "serve", "--port=0", "--model=a=broken:model"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert process.returncode
    assert "--model a=broken:model failed to load: FileNotFoundError" in process.stderr
    assert "Traceback" not in process.stderr


def test_the_environment_variable_lists_models(monkeypatch):
    monkeypatch.setenv("POINTSERVE_MODEL", "a=first:model, b=package.second:model")
    assert Settings().model == ["a=first:model", "b=package.second:model"]
    with pytest.raises(ValueError, match="expected NAME=module:attribute"):
        Settings(model=["first:model"])
