import msgpack
import numpy as np
import pytest

MSGPACK_HEADERS = {"Content-Type": "application/msgpack"}


def build_tensor(values, dtype="float32", **changes):
    array = np.asarray(values, dtype)
    return {"dtype": dtype, "shape": list(array.shape), "data": array.tobytes(), **changes}


POINT = build_tensor([[0, 0, 0]])


def build_radius_request(attrs=None, inputs=None, **options):
    return {
        "inputs": {"x": POINT, "y": POINT, **(inputs or {})},
        "attrs": attrs or {"r": 1},
        **options,
    }


def build_request_with_x(x):
    return build_radius_request(inputs={"x": x})


def check_problem(response):
    assert response.headers["content-type"] == "application/problem+json"
    body = response.json()
    assert body["status"] == response.status_code
    assert body["title"]
    assert body["code"]
    return body


OBJECT_ARRAY = {b"nd": True, b"type": [["", "|O"]], b"kind": b"O", b"shape": [1], b"data": b"N."}


@pytest.mark.parametrize(
    ("request_", "status", "field", "message"),
    [
        ([1, 2], 400, None, "the request cannot be read"),
        (
            build_request_with_x({**POINT, "data": b"123"}),
            400,
            "x",
            "3 bytes of data; float32 [1, 3] needs 12",
        ),
        (build_request_with_x({**POINT, "dtype": "object"}), 400, "x", "dtype 'object'"),
        (build_request_with_x({**POINT, "shape": [2**32, 2**32], "data": b""}), 400, "x", "shape"),
        (build_request_with_x({**POINT, "shape": [-1, 3]}), 400, "x", "shape [-1, 3]"),
        (build_request_with_x({**POINT, "data": "text"}), 400, "x", "the data of x"),
        (build_request_with_x({"dtype": "float32"}), 400, "x", "lacks its shape and data"),
        (build_request_with_x(OBJECT_ARRAY), 400, "x", "objects and records are refused"),
        (build_request_with_x(7), 400, "x", "the tensor x cannot be read"),
        (build_request_with_x(None), 422, "x", "needs the input x"),
        (
            build_request_with_x(build_tensor([[0, 0]])),
            422,
            "y",
            "expected [Ny, D] with D = 2, as in x",
        ),
        (build_request_with_x(build_tensor([[1, 0, 1]], "bool")), 422, "x", "dtype bool"),
        (build_radius_request(inputs={"z": POINT}), 422, "z", "unknown input of radius 'z'"),
        (
            build_radius_request(inputs={"batch_x": build_tensor([2**40], "int64")}),
            422,
            "batch_x",
            "fits int32",
        ),
        (build_radius_request({"r": -1}), 422, "r", "r is -1; expected a finite number >= 0"),
        (build_radius_request({"r": float("inf")}), 422, "r", "r is inf"),
        (
            build_radius_request({"r": 1, "max_neighbors": 1}),
            422,
            "max_neighbors",
            "'max_num_neighbors'?",
        ),
        (build_radius_request({"max_num_neighbors": 1}), 422, "r", "needs the attribute r"),
        (build_radius_request(backend="tpu"), 422, "backend", "unknown backend 'tpu'"),
        (build_radius_request(soc="H100"), 422, "soc", "unknown chip"),
        (build_radius_request(outputs=["edge"]), 422, "outputs", "did you mean 'edges'?"),
        (build_radius_request(attr={}), 422, "attr", "did you mean 'attrs'?"),
        (build_radius_request({"r": [{}] * 10_000}), 413, "attrs", "the limit is 4,096"),
        (
            build_radius_request(inputs=dict.fromkeys(map(str, range(999)), 0)),
            413,
            "inputs",
            "1,001 entries",
        ),
    ],
)
def test_bad_requests(http, request_, status, field, message):
    body = check_problem(
        http.post("/v1/ops/radius", content=msgpack.packb(request_), headers=MSGPACK_HEADERS)
    )
    assert (body["status"], body.get("field")) == (status, field)
    assert message in body["detail"]


@pytest.mark.parametrize(
    "body", [b"", b"\xc1", msgpack.packb(build_radius_request())[:-5], b"\x81\xa1a" * 9999]
)
def test_bodies_that_are_not_msgpack(http, body):
    assert (
        check_problem(http.post("/v1/ops/radius", content=body, headers=MSGPACK_HEADERS))["status"]
        == 400
    )


@pytest.mark.parametrize(
    ("dtype", "data", "message"),
    [
        ("float32", [1, 2], "does not fit its shape [1, 3]"),
        ("float32", [[1, 2], [3]], "does not fit its shape"),
        ("float32", [1, 2, "3"], "value 2 of x is '3'"),
        ("float32", [1, None, 3], "value 1 of x is None"),
        ("float32", [1, 2, 1e300], "does not fit float32"),
        ("int32", [1, 2, 3.5], "value 2 of x is 3.5; expected int32"),
        ("int8", [1, 2, 300], "does not fit int8"),
    ],
)
def test_bad_json_data(http, dtype, data, message):
    x = {"dtype": dtype, "shape": [1, 3], "data": data}
    body = check_problem(
        http.post("/v1/ops/radius", json={"inputs": {"x": x, "y": x}, "attrs": {"r": 1}})
    )
    assert (body["status"], body["field"]) == (400, "x")
    assert message in body["detail"]


def test_wrong_content_type_operator_path_and_method(http):
    assert check_problem(http.post("/v1/ops/radius", data={"r": "1"}))["status"] == 415
    unknown = check_problem(http.post("/v1/ops/radios", json={}))
    assert unknown["status"] == 404
    assert "did you mean 'radius'?" in unknown["detail"]
    assert check_problem(http.get("/v3"))["status"] == 404
    assert check_problem(http.delete("/v1/ops"))["status"] == 405


def test_a_json_reply_has_a_size_limit(http):
    inputs = {name: {"dtype": "int32", "shape": [1], "data": [0]} for name in ("src", "index")}
    request = {"inputs": inputs, "attrs": {"dim_size": 10_000_000}}
    body = check_problem(http.post("/v1/ops/scatter_mean", json=request))
    assert body["status"] == 413
    assert "Use msgpack" in body["detail"]


@pytest.mark.parametrize(
    ("dtype", "data", "message"),
    [
        ("float16", "[1, 1e6, 1e7]", "value 1 of x is 1000000.0, which does not fit float16"),
        ("int8", "[1, 2, 300]", "value 2 of x is 300, which does not fit int8"),
        ("float32", "[1, -Infinity, NaN]", 'Write "NaN" and "Infinity" in quotes'),
    ],
)
def test_the_error_names_an_invalid_json_value(http, dtype, data, message):
    body = f'{{"inputs": {{"x": {{"dtype": "{dtype}", "shape": [3], "data": {data}}}}}}}'
    reply = http.post("/v1/ops/relu", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == 400
    assert message in reply.json()["detail"]


def test_the_error_names_a_literal_used_as_a_reference(http):
    step = {"name": "s", "op": "add", "inputs": {"x1": "a", "x2": 1}}
    problem = http.post("/v1/pipeline", json={"inputs": {}, "steps": [step], "outputs": []}).json()
    assert (problem["status"], problem["field"], problem["step"]) == (422, "x2", "s")
    assert "step.output" in problem["detail"]


def test_a_byte_order_mark_is_skipped_and_compression_is_rejected(http):
    body = '{"inputs": {"x": {"dtype": "int8", "shape": [1], "data": [7]}}}'.encode("utf-8-sig")
    headers = {"Content-Type": "application/json"}
    reply = http.post("/v1/ops/relu", content=body, headers=headers)
    assert reply.json()["outputs"]["out"]["data"] == [7]
    reply = http.post("/v1/ops/relu", content=body, headers=headers | {"Content-Encoding": "gzip"})
    assert reply.status_code == 415
    assert "gzip" in reply.json()["detail"]
