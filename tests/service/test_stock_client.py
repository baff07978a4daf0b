"""Requests built with only the msgpack and httpx libraries, as a third-party client does."""

import struct

import msgpack
import pytest


def build_tensor(dtype, shape, values):
    code = {"float32": "f", "float64": "d", "int64": "q"}[dtype]
    return {"dtype": dtype, "shape": shape, "data": struct.pack(f"<{len(values)}{code}", *values)}


@pytest.mark.parametrize(
    "media_type", ["application/msgpack", "application/x-msgpack", "application/vnd.msgpack"]
)
def test_radius(http, media_type):
    request = {
        "inputs": {
            "x": build_tensor("float32", [3, 2], [0, 0, 1, 0, 5, 5]),
            "y": build_tensor("float64", [2, 2], [0.5, 0, 5, 4.5]),
        },
        "attrs": {"r": 0.8},
    }
    response = http.post(
        "/v1/ops/radius",
        content=msgpack.packb(request),
        headers={"Content-Type": media_type},
    )
    reply = msgpack.unpackb(response.content)

    assert response.headers["content-type"] == "application/msgpack"
    assert reply["outputs"] == {
        "edges": {"dtype": "int32", "shape": [2, 3], "data": struct.pack("<6i", 0, 0, 1, 0, 1, 2)}
    }
    assert reply["backend"]["name"] == "numba"
    search = next(stage for stage in reply["tiling"]["stages"] if stage["name"] == "search")
    assert search["tasks"] == sum(core["tasks"] for core in search["per_core"]) == 2
    timing = reply["timing"]
    phases = [timing[f"{phase}_ms"] for phase in ("receive", "decode", "queue", "compute")]
    assert 0 < timing["compute_ms"] <= sum(phases) <= timing["total_ms"] + 1e-6
    assert f"compute;dur={timing['compute_ms']:.3f}" in response.headers["server-timing"]


def test_json_flat_and_nested_with_values_that_are_not_finite(http):
    inputs = {
        "src": {
            "dtype": "float32",
            "shape": [3, 2],
            "data": [[1, "NaN"], [3, 0], ["-Infinity", 2.5]],
        },
        "index": {"dtype": "int64", "shape": [3], "data": [0, 0, 1]},
    }
    reply = http.post("/v1/ops/scatter_mean", json={"inputs": inputs, "outputs": ["out"]}).json()
    assert reply["outputs"] == {
        "out": {"dtype": "float32", "shape": [2, 2], "data": [2, "NaN", "-Infinity", 2.5]}
    }


@pytest.mark.parametrize("order", "<>")
def test_the_map_that_msgpack_numpy_writes(http, order):
    def build_numpy_map(kind, code, values):
        data = struct.pack(f"{order}{len(values)}{code}", *values)
        return {
            b"nd": True,
            b"type": order + kind,
            b"kind": b"",
            b"shape": [len(values)],
            b"data": data,
        }

    request = {
        "inputs": {
            "src": build_numpy_map("f8", "d", [1, 2, 6]),
            "index": build_numpy_map("i4", "i", [1, 0, 1]),
        }
    }
    response = http.post(
        "/v1/ops/scatter_mean",
        content=msgpack.packb(request),
        headers={"Content-Type": "application/msgpack"},
    )
    assert msgpack.unpackb(response.content)["outputs"]["out"] == build_tensor(
        "float64", [2], [2, 3.5]
    )


def test_attributes_may_be_msgpack_numpy_numbers(http):
    def build_numpy_map(values, shape=None):
        metadata = {b"nd": True, b"kind": b"", b"shape": shape} if shape else {b"nd": False}
        return {**metadata, b"type": "<f4", b"data": struct.pack(f"<{len(values)}f", *values)}

    request = {
        "inputs": {"points": build_numpy_map([2.5, 1.5, 0.5], [1, 3])},
        "attrs": {
            "voxel_size": [build_numpy_map([1]), 1, 1],
            "coors_range": build_numpy_map([0, 0, 0, 4, 4, 4], [6]),
        },
    }
    headers = {"Content-Type": "application/msgpack"}
    reply = http.post("/v1/ops/dynamic_voxelize", content=msgpack.packb(request), headers=headers)
    coors = msgpack.unpackb(reply.raise_for_status().content)["outputs"]["coors"]
    assert struct.unpack("<3i", coors["data"]) == (0, 1, 2)
