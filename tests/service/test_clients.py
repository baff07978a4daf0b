import asyncio
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest

import pointserve
from pointserve import ops
from pointserve.operators import OPERATORS


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_client_results_equal_in_process_results(client, operator, backend):
    for example in operator.examples:
        request = example.build_request()
        arguments = {**request.inputs, **request.attrs, "backend": backend}
        local = getattr(ops, operator.name)(**arguments)
        remote = getattr(client, operator.name)(**arguments)
        assert type(remote) is type(local)
        assert remote.backend.name == backend
        np.testing.assert_equal(remote.outputs, local.outputs)
        for name, array in remote.outputs.items():
            assert array.dtype == local.outputs[name].dtype
            assert array.flags.writeable
            assert array.flags.aligned


def test_large_tensors_round_trip(client):
    rng = np.random.default_rng(0)
    grad, index = rng.random((40_001, 33), np.float32), rng.integers(0, 40_001, 90_003)
    result = client.scatter_mean_grad(grad, index, np.ones(len(grad)))
    np.testing.assert_array_equal(result.grad_in, grad[index])


def test_later_calls_do_not_overwrite_a_retained_result(client):
    def request_filled_array(value):
        return client.relu(np.full(3_000_000, value, np.float32)).out

    retained = request_filled_array(1)[5:][::2]
    for value in range(2, 6):
        assert (request_filled_array(value) == value).all()
    assert (retained == 1).all()


def test_numpy_numbers_as_attributes_and_any_layout_as_input(client, scan):
    xyz = scan.points[:, :3]
    fortran_order = np.asfortranarray(xyz.astype(">f4"))
    result = client.radius(
        fortran_order, xyz[::9], r=np.float32(0.5), max_num_neighbors=np.int64(4)
    )
    np.testing.assert_array_equal(
        result.edges, ops.radius(xyz, xyz[::9], r=0.5, max_num_neighbors=4).edges
    )


def test_only_requested_outputs_are_returned(client):
    result = client.dynamic_scatter([[1.0]], [[0, 0, 0]], outputs=["count"])
    assert result.count.tolist() == [1]
    assert result.voxel_feats is None


def test_bad_input_raises_the_same_error_as_in_process(client):
    errors = []
    for runner in ops, client:
        with pytest.raises(pointserve.InputError, match=r"index\[1\] \(row 1\) is 5") as caught:
            runner.scatter_mean([1.0, 2.0], [0, 5], dim_size=2)
        errors.append((str(caught.value), caught.value.field, caught.value.code))
    assert errors[0] == errors[1]
    assert issubclass(pointserve.InputError, ValueError)


def test_async_client(server):
    async def run_calls():
        async with pointserve.AsyncClient(server.url) as client:
            calls = [client.radius([[0.0], [1.0], [2.0]], [[0.0]], r=r) for r in (0.5, 1.5, 2.5)]
            with pytest.raises(pointserve.InputError, match="expected"):
                await client.radius([0.0], [[0.0]], r=1)
            return await asyncio.gather(*calls)

    assert [result.edges.shape[1] for result in asyncio.run(run_calls())] == [1, 2, 3]


def test_methods_have_the_functions_signature_and_docs(client):
    assert inspect.signature(client.radius) == inspect.signature(ops.radius)
    assert "max_num_neighbors" in inspect.signature(client.radius).parameters
    assert client.radius.__doc__ == ops.radius.__doc__ == OPERATORS["radius"].doc


def test_the_client_loads_neither_numba_nor_fastapi(server):
    program = f"""
import sys, pointserve
pointserve.Client({server.url!r}).radius([[0.0]], [[0.0]], r=1)
print(sorted({{"numba", "fastapi", "httpx"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['httpx']\n"


def test_listings(http):
    listed = {entry["name"]: entry for entry in http.get("/v1/ops").json()}
    assert list(listed) == list(OPERATORS)
    assert http.get("/v1/ops/radius").json() == listed["radius"]
    assert {"numba", "numpy"} <= set(listed["radius"]["backends"])
    backends = {entry["name"]: entry for entry in http.get("/v1/backends").json()}
    assert backends["numba"]["available"]
    assert "reason" not in backends["numba"]


def test_one_output_may_be_named_without_a_list(client):
    for api in ops, client:
        assert list(api.scatter_mean([1.0], [0], outputs="count").outputs) == ["count"]


FORK_PROGRAM = """
import multiprocessing, sys, pointserve

client = pointserve.Client(sys.argv[1], timeout=20)
client.relu([1.0])

def count_wrong_results(value):
    return sum(int(client.relu([value]).out[0] != value) for _ in range(100))

with multiprocessing.get_context("fork").Pool(4) as pool:
    print(pool.map(count_wrong_results, [1.0, 2.0, 3.0, 4.0], 1), count_wrong_results(5.0))
"""


def test_forked_workers_use_separate_connections(server):
    command = [sys.executable, "-c", FORK_PROGRAM, server.url]
    assert subprocess.check_output(command, text=True, timeout=120) == "[0, 0, 0, 0] 0\n"


def test_a_client_can_be_pickled(client):
    with pickle.loads(pickle.dumps(client)) as copy:
        assert copy.relu([-1.0, 2.0]).out.tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_async_client_outlives_its_event_loop(server):
    client = pointserve.AsyncClient(server.url)
    assert [asyncio.run(client.relu([x])).out[0] for x in (1.0, 2.0)] == [1, 2]


def test_a_result_unpacks_and_numpy_dtypes_are_accepted(client):
    for api in ops, client:
        out, argmax = api.scatter_max([1.0, 3.0], [0, 0])
        assert (out.tolist(), argmax.tolist()) == ([3], [1])
        for dtype in np.float16, np.dtype("f2"):
            assert api.cast([1], dtype=dtype).out.dtype == np.float16
