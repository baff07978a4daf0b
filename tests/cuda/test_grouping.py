"""Paths of the grouping kernels that the operators' small seeded calls do not reach."""

import numpy as np
import pytest

from pointserve import ops
from pointserve.kernels.triton.grouping import tiles
from tests.cuda.harness import assert_matches_numpy, requires_gpu

# Segments that start, end and lie between the boundaries of the 64-member chunks.
SEGMENT_LENGTHS = [3, 0, 61, 64, 1, 200, 63, 130, 2]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def create_long_groups(rng):
    """Return a shuffled index with `SEGMENT_LENGTHS`, after one chunk of skipped rows."""
    return rng.permutation(np.repeat(np.arange(-1, len(SEGMENT_LENGTHS)), [64, *SEGMENT_LENGTHS]))


def list_stages(result):
    return [stage.name for stage in result.tiling.stages]


@pytest.mark.parametrize("name", ["scatter_add", "scatter_mean", "scatter_softmax"])
def test_sums_of_groups_that_span_several_chunks(name, rng):
    index = create_long_groups(rng)
    assert_matches_numpy(name, dict(src=rng.normal(size=(len(index), 3)), index=index))


@pytest.mark.parametrize("name", ["scatter_max", "scatter_min"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_and_nan_across_chunks_select_the_first_row(name, dtype, rng):
    index = create_long_groups(rng)
    choices = [[-0.0, 0.0], [-np.inf], [np.inf], [-1, 1], [1, np.inf, -np.inf, 1, np.nan, -np.nan]]
    src = np.column_stack([rng.choice(values, len(index)) for values in choices]).astype(dtype)
    # This extremum occurs only in the middle of the longest group, within a whole chunk.
    src[np.flatnonzero(index == 5)[[100, 101]], 3] = 2 if name == "scatter_max" else -2
    outputs = assert_matches_numpy(name, dict(src=src, index=index))
    first_rows = [np.flatnonzero(index == group)[0] for group in (0, 5)]
    assert np.array_equal(np.signbit(outputs["out"][[0, 5], 0]), np.signbit(src[first_rows, 0]))


@pytest.mark.parametrize("reduce", ["sum", "max", "min"])
def test_long_segments_of_int64_are_exact(reduce, rng):
    ptr = np.cumsum([5, *SEGMENT_LENGTHS])
    src = rng.integers(-(2**55), 2**55, (ptr[-1] + 70, 2))
    if reduce != "sum":
        src[:, 1] = -(2**63) if reduce == "max" else 2**63 - 1
    outputs = assert_matches_numpy("segment_csr", dict(src=src, ptr=ptr, reduce=reduce))
    assert outputs["out"].dtype == np.int64


@pytest.mark.parametrize("ptr", [[0, 300, 10, 200], [-(2**31), 2**31 - 1], [2**31 - 1, -(2**31)]])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_an_invalid_ptr_over_several_chunks_is_refused(ptr, reduce):
    arguments = dict(src=np.ones((300, 2), np.float32), ptr=np.int32(ptr), reduce=reduce)
    assert assert_matches_numpy("segment_csr", arguments)[1] == "ptr"


def test_channels_beyond_one_grid_axis_are_covered(monkeypatch, rng):
    monkeypatch.setattr(tiles, "_MAX_GRID_SIZE", 2)
    assert_matches_numpy("scatter_mean", dict(src=rng.normal(size=(4, 130)), index=[1, 0, 1, -1]))


@pytest.mark.parametrize(
    "largest_row",
    [
        [2**11 - 1, 2**17 - 1, 2**17 - 1, 2**17 - 1],
        [2**11, 0, 0, 0],
        [0, 0, 0, 2**17],
        [2**31 - 1] * 4,
        [2**20 - 1, 2**21 - 1, 2**21 - 1],
        [0, 2**21, 0],
        [2**31 - 1] * 2,
    ],
    ids=str,
)
def test_coordinates_at_and_beyond_the_widths_of_a_key(largest_row, rng):
    coors = np.where(
        rng.random((40, len(largest_row))) < 0.5, largest_row, rng.integers(2, size=(40, 1))
    )
    coors[0], coors[1, -1], coors[2, 0] = largest_row, -1, -5
    assert_matches_numpy("unique_voxel", dict(coors=coors))


@pytest.mark.parametrize(("argmax", "is_sorted"), [([0, 2, -1], False), ([2, 0, 2], True)])
def test_only_a_repeated_argmax_is_sorted(argmax, is_sorted):
    arguments = dict(grad_out=np.float32([1, 2, 4]), argmax=argmax, size=3)
    assert_matches_numpy("scatter_max_grad", arguments)
    stages = list_stages(ops.scatter_max_grad(**arguments, backend="cuda"))
    assert ("reduce_segments" in stages) == is_sorted


def test_long_weighted_sums_skip_terms_with_any_index_of_minus_one(rng):
    ranks_bev = create_long_groups(rng)
    ranks_depth, ranks_feat = rng.integers(-1, 5, (2, len(ranks_bev)))
    arguments = dict(
        feat=rng.normal(size=(5, 3)),
        depth=rng.normal(size=5),
        ranks_bev=ranks_bev,
        ranks_depth=ranks_depth,
        ranks_feat=ranks_feat,
        num_cells=9,
    )
    assert_matches_numpy("bev_pool", arguments)
    assert_matches_numpy("bev_pool_grad", dict(arguments, grad_out=rng.normal(size=(9, 3))))


def test_samples_at_one_location_add_their_value_gradients(rng):
    shape = (1, 20, 2, 1, 4)
    arguments = dict(
        grad_out=rng.normal(size=(1, 20, 6)),
        value=rng.normal(size=(1, 6, 2, 3)),
        spatial_shapes=[[2, 3]],
        level_start_index=[0],
        sampling_locations=np.full((*shape, 2), 0.4),
        attention_weights=rng.normal(size=shape),
    )
    assert_matches_numpy("multi_scale_deformable_attn_grad", arguments)


@requires_gpu
def test_ten_million_values_in_one_group_are_added_accurately(rng):
    src = rng.random(10**7, np.float32)
    result = ops.scatter_add(src, np.zeros(len(src), np.int32), backend="cuda")
    np.testing.assert_allclose(result.out, [src.sum(dtype=np.float64)], rtol=1e-7)
