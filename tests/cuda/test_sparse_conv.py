"""The paths of the sparse convolution kernels that small or random inputs do not reach."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from pointserve import InputError, ops
from pointserve.core.primitive import KernelTable
from pointserve.kernels.triton.device import DEVICE, IS_INTERPRETED
from pointserve.kernels.triton.sparse_conv import convolution, gradients, schedules
from pointserve.operators.sparse_conv.primitives import KernelMap
from pointserve.operators.sparse_conv.sites import Sites
from tests.cuda.harness import assert_matches_numpy

INT32_MAX = 2**31 - 1


def draw_sites(count, shape):
    cells = np.random.default_rng(count).choice(np.prod(shape), count, replace=False)
    return np.column_stack(np.unravel_index(cells, shape)).astype(np.int32)


def draw_operands(indices, kernel_size, c_in=3, c_out=5, dtype=np.float32):
    rng = np.random.default_rng(0)
    return {
        "features": rng.normal(size=(len(indices), c_in)).astype(dtype),
        "indices": np.asarray(indices, np.int32),
        "weight": rng.normal(size=(*kernel_size, c_in, c_out)).astype(dtype),
    }


def add_grad_out(operands):
    shape, weight = (len(operands["indices"]), operands["weight"].shape[-1]), operands["weight"]
    grad_out = np.random.default_rng(1).normal(size=shape).astype(weight.dtype)
    return {"grad_out": grad_out, **operands}


def list_stages(name, arguments):
    return [stage.name for stage in getattr(ops, name)(**arguments, backend="cuda").tiling.stages]


def create_kernel_map(table):
    rows = torch.arange(table.shape[1], dtype=torch.int32, device=DEVICE.torch_device)
    return KernelMap(torch.tensor(table, dtype=torch.int32, device=rows.device), rows, rows)


def test_sorting_rows_by_mask_does_not_change_the_result(monkeypatch):
    monkeypatch.setattr(schedules, "_TAP_BLOCK_SIZE", 4)
    operands = draw_operands(draw_sites(70, (2, 12, 12)), (3, 3))
    expected = assert_matches_numpy("subm_conv3d", operands)["features"]
    monkeypatch.setitem(convolution._MIN_WORK_TO_SORT, "ieee", 0)
    actual = ops.subm_conv3d(**operands, backend="cuda")
    assert "compute_mask_keys" in [stage.name for stage in actual.tiling.stages]
    # The interpreter multiplies with BLAS, whose rounding depends on a row's index.
    np.testing.assert_allclose(actual.features, expected, 0, 1e-5 if IS_INTERPRETED else 0)


def test_sorted_tiles_list_only_the_taps_of_their_rows():
    rows = np.arange(128)
    kernel_map = create_kernel_map(np.where(rows % 2 == np.arange(2)[:, None], rows, -1))
    run = ops.engine.start_run()
    assert schedules.get_tiles(run, kernel_map, 64, False).taps[:, 0].tolist() == [2, 2]
    assert schedules.get_tiles(run, kernel_map, 64, True).taps[:, 0].tolist() == [1, 1]


def test_schedules_are_reused_and_freed_with_their_table():
    kernel_map, run = create_kernel_map(np.arange(4)[None]), ops.engine.start_run()
    tiles = schedules.get_tiles(run, kernel_map, 64, True)
    pair_lists = schedules.get_pair_lists(run, kernel_map)
    assert schedules.get_tiles(run, kernel_map, 64, False) is tiles
    assert schedules.get_pair_lists(run, kernel_map) is pair_lists
    references = [weakref.ref(tiles.taps), weakref.ref(pair_lists.counts)]
    del kernel_map, tiles, pair_lists
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("max_program_count", [1, 6, 4096])
def test_the_weight_gradient_sums_every_chunk(monkeypatch, max_program_count):
    monkeypatch.setattr(schedules, "CHUNK_SIZE", 32)
    monkeypatch.setattr(gradients, "_MAX_PROGRAM_COUNT", max_program_count)
    operands = draw_operands(draw_sites(90, (1, 4, 32)), (1, 3))
    assert_matches_numpy("subm_conv3d_grad", add_grad_out(operands))


@pytest.mark.parametrize(
    ("dtype", "c_in", "c_out"), [(np.float16, 130, 131), (np.float32, 70, 67), (np.float64, 17, 18)]
)
def test_channel_counts_larger_than_a_block(dtype, c_in, c_out):
    operands = draw_operands(draw_sites(9, (1, 2, 6)), (1, 3), c_in, c_out, dtype)
    assert_matches_numpy("subm_conv3d", {**operands, "bias": np.arange(c_out, dtype=dtype)})
    assert_matches_numpy("subm_conv3d_grad", add_grad_out(operands))


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_non_finite_weight_affects_only_the_rows_that_use_its_tap(value):
    operands = draw_operands([[0, 0, 0], [0, 0, 1], [0, 0, 5]], (1, 3), c_out=20)
    operands["weight"][0, 0, 1, 17] = value
    with np.errstate(invalid="ignore"):
        features = assert_matches_numpy("subm_conv3d", operands)["features"]
    assert np.argwhere(~np.isfinite(features)).tolist() == [[1, 17]]


def test_taps_do_not_wrap_around_the_coordinate_range():
    indices = [[0, 0, 0, INT32_MAX], [0, 0, 1, 0], [0, INT32_MAX, 0, 0], [1, 0, 0, 0]]
    indices += [[INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX - offset] for offset in (0, 1)]
    assert_matches_numpy("subm_conv3d", draw_operands(indices, (3, 3, 3)))


@pytest.mark.parametrize("name", ["sparse_conv3d", "sparse_conv_transpose3d"])
@pytest.mark.parametrize(
    ("last_batch", "height", "expected_stages"),
    [
        (1, 9, ["mark_outputs", "decode_bitmap"]),
        (10**6, 9, ["mark_outputs", "list_candidates"]),
        (1, 10**8, ["list_candidates"]),
    ],
)
def test_outputs_are_sorted_if_the_bitmap_is_too_small(name, last_batch, height, expected_stages):
    indices = draw_sites(10, (2, 9, 70)) * [last_batch, 1, 1]
    arguments = draw_operands(indices, (2, 3)) | {"spatial_shape": (height, 70), "padding": 1}
    assert_matches_numpy(name, arguments)
    stages = {"mark_outputs", "decode_bitmap", "list_candidates"}
    assert [stage for stage in list_stages(name, arguments) if stage in stages] == expected_stages


@pytest.mark.parametrize(("stride", "dilation"), [(2, 3), (3, 2), (4, 6), (5, 7), (6, 3)])
def test_outputs_with_both_a_stride_and_a_dilation(stride, dilation):
    arguments = {"indices": draw_sites(30, (1, 2, 64)), "spatial_shape": (2, 64), "padding": (0, 3)}
    attributes = {"kernel_size": (1, 7), "stride": (1, stride), "dilation": dilation}
    outputs = assert_matches_numpy("sparse_conv3d_rulebook", arguments | attributes)
    assert len(outputs["out_indices"]) > 0


def start_cuda_run():
    run = ops.engine.start_run()
    run.select_device(DEVICE, KernelTable("triton"))
    return run


def check_distinct(sites):
    run = start_cuda_run()
    sites.require_distinct(run, "indices")
    run.check_deferred_constraints()


def test_distinct_sites_are_checked_once(monkeypatch):
    sites = Sites(start_cuda_run(), DEVICE.upload(draw_sites(3, (1, 2, 2))), "indices")
    read_scalars = mock.Mock(wraps=DEVICE.read_scalars)
    monkeypatch.setattr(DEVICE, "read_scalars", read_scalars)
    check_distinct(sites)
    check_distinct(sites)
    assert read_scalars.call_count == 1


def test_repeated_sites_are_refused_on_every_call():
    sites = Sites(start_cuda_run(), DEVICE.upload(np.ones((2, 3), np.int32)), "indices")
    for _ in range(2):
        with pytest.raises(InputError, match="each site once"):
            check_distinct(sites)
