"""Under `auto`, the first call of each class is compared with the CPU."""

import numpy as np
import pytest

from pointserve import BackendError
from tests.ascend.boundaries import make_mean_grad_call, make_noise, make_voxel_call
from tests.ascend.support import execute_call, get_ascend_backend, start_npu_engine


@pytest.fixture
def engine(standin):
    with start_npu_engine(**standin.settings, ascend_min_mb=0) as started:
        yield started


def test_first_call_of_each_class_is_answered_by_cpu(engine):
    def list_backends(**overrides):
        arguments = make_voxel_call(**{"point_count": 40, "channel_count": 4, **overrides})
        replies = [execute_call(engine, "dynamic_scatter", **arguments) for _ in range(2)]
        return [reply.backend.name for reply in replies]

    assert list_backends() == ["numba", "ascend"]
    assert list_backends(point_count=41) == ["ascend", "ascend"]
    assert list_backends(channel_count=5) == ["numba", "ascend"]
    assert list_backends(reduce_type="mean") == ["numba", "ascend"]
    assert list_backends(point_count=400) == ["numba", "ascend"]


def test_tiling_key_is_part_of_the_class(engine):
    def get_backend_name(group_count):
        grad = {"grad_out": make_noise(group_count), "count": np.ones(group_count, np.float32)}
        return execute_call(engine, "scatter_mean_grad", **grad, index=np.arange(3000)).backend.name

    # The key changes at 21984 groups.
    names = [get_backend_name(count) for count in (21_500, 21_600, 22_500, 22_600)]
    assert names == ["numba", "ascend", "numba", "ascend"]


@pytest.mark.parametrize(("fault", "scale"), [("off_by_one", 1), ("zeros", 1e-8)])
def test_mismatch_excludes_operator_and_returns_cpu_result(engine, standin, fault, scale):
    arguments = make_mean_grad_call()
    arguments["grad_out"] *= scale
    standin.set_faults({"npu_scatter_mean_grad": fault})
    reply = execute_call(engine, "scatter_mean_grad", **arguments)
    expected = execute_call(engine, "scatter_mean_grad", "numba", **arguments).outputs
    np.testing.assert_equal(reply.outputs, expected)
    reason = reply.backend.skipped["ascend"]
    assert reason.startswith("its result differed from the CPU's: grad_in[0, 0] is")
    assert get_ascend_backend(engine).excluded() == {"scatter_mean_grad": reason}
    standin.set_faults({})
    with pytest.raises(BackendError, match="differed"):
        execute_call(engine, "scatter_mean_grad", "ascend", **arguments)


def test_outputs_that_are_not_requested_are_verified_too(engine, standin):
    standin.set_faults({"voxel_to_point": "off_by_one"})
    reply = execute_call(engine, "dynamic_scatter", **make_voxel_call(), outputs=["count"])
    assert list(reply.outputs) == ["count"]
    assert "voxel_coors[0, 0] is 2; expected 1" in reply.backend.skipped["ascend"]
