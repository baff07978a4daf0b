"""Each tiling assigns every task to exactly one core, when interpreted as the kernels do."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from pointserve.backends.ascend.chips import PHYSICAL_BUFFER_SIZE, USABLE_BUFFER_SIZE, Chip
from pointserve.backends.ascend.tiling.neighbors import compute_radius_tiling
from pointserve.backends.ascend.tiling.roi_pool import compute_maxpool_grad_tiling
from pointserve.backends.ascend.tiling.scatter import (
    compute_dynamic_scatter_tiling,
    compute_scatter_mean_grad_tiling,
    count_lost_gradient_rows,
)
from pointserve.backends.ascend.tiling.sparse_conv import compute_img2col_tiling

chips = st.builds(
    Chip, st.sampled_from([40, 48]), st.sampled_from([USABLE_BUFFER_SIZE, PHYSICAL_BUFFER_SIZE])
)
many_examples = settings(max_examples=200, deadline=None)


def draw_sizes(maximum):
    return st.integers(1, min(maximum, 120)) | st.integers(1, maximum)


def count_unassigned_tasks(chip, tiling, ranges, tasks):
    """Count the tasks in no (start, length) range. Ranges must be disjoint and in bounds."""
    assert 1 <= tiling.cores <= chip.cores
    gap_size = end = 0
    for start, length in sorted(task_range for task_range in ranges if task_range[1]):
        assert start >= end
        assert length > 0
        gap_size, end = gap_size + start - end, start + length
    assert end <= tasks
    return gap_size + tasks - end


def get_first_task(core, big_cores, big_core_tasks):
    """The first `big_cores` cores take `big_share` tasks each, and the others one fewer."""
    return core * big_core_tasks - max(core - big_cores, 0)


def split_range(start, count, size, last):
    return [(start + i * size, last if i == count - 1 else size) for i in range(count)]


@many_examples
@given(chips, draw_sizes(5000))
def test_radius(chip, batches):
    tiling = compute_radius_tiling(chip, 3, 10, 10, batches, 1.0, 4)
    head, big, small = map(tiling.data.get, ["headCoreNum", "batchPerCore", "batchPerCoreTail"])
    ranges = [
        (get_first_task(c, head, big), big if c < head else small) for c in range(tiling.cores)
    ]
    assert count_unassigned_tasks(chip, tiling, ranges, batches) == 0
    assert tiling.data["numLocalPtr"] > big


@many_examples
@given(chips, draw_sizes(10**7), draw_sizes(2048), st.sampled_from(["sum", "mean", "max"]))
def test_dynamic_scatter(chip, voxels, channels, reduction):
    tiling = compute_dynamic_scatter_tiling(chip, voxels, channels, voxels, reduction)
    each, last = tiling.data["voxelNumPerCore"], tiling.data["voxelNumLastCore"]
    assert (
        count_unassigned_tasks(chip, tiling, split_range(0, tiling.cores, each, last), voxels) == 0
    )


@many_examples
@given(chips, draw_sizes(10**7), draw_sizes(2048))
def test_roiaware_maxpool3d_grad(chip, cells, channels):
    tiling = compute_maxpool_grad_tiling(chip, cells, channels, 10)
    big_cores, big = tiling.data["firstSmallCoreIdx"], tiling.data["coreTask"]
    ranges = [
        (get_first_task(c, big_cores, big), big - (c >= big_cores)) for c in range(tiling.cores)
    ]
    assert count_unassigned_tasks(chip, tiling, ranges, cells) == 0
    assert min(tiling.data["singleLoopTask"], tiling.data["singleLoopOutput"]) >= 1


@many_examples
@given(chips, draw_sizes(200_000), draw_sizes(128), draw_sizes(27))
def test_img2col(chip, rows, blocks, taps):
    tiling = compute_img2col_tiling(chip, rows, 8 * blocks, taps)
    data, ranges = tiling.data, []
    for core in range(tiling.cores):
        kind = "lastCore" if core == tiling.cores - 1 else "core"
        count, last = data[f"{kind}RepeatTimes"], data[f"{kind}MoveLenTail"]
        ranges += split_range(core * data["vectorCoreTask"], count, data["moveLen"], last)
    assert count_unassigned_tasks(chip, tiling, ranges, rows) == 0


@many_examples
@given(chips, draw_sizes(3000), draw_sizes(60_000), draw_sizes(100_000))
@example(Chip(40), 100, 500, 64)
@example(Chip(40), 1, 100_000, 1000)
@example(Chip(40), 64, 1000, 30_000)
def test_scatter_mean_grad_without_a_tail(chip, heads, rows, groups):
    tiling = compute_scatter_mean_grad_tiling(chip, heads, rows, groups, 1)
    data, ranges = tiling.data, []
    big = (data["taskNumBig"] - 1) * data["headTaskBig"] + data["headLastTaskBig"]
    for core in range(tiling.cores):
        kind = "Big" if core < data["bigCoreNum"] else "Small"
        shape = (data[field + kind] for field in ("taskNum", "headTask", "headLastTask"))
        ranges += split_range(get_first_task(core, data["bigCoreNum"], big), *shape)
    assert count_unassigned_tasks(chip, tiling, ranges, heads * data["taskEachHead"]) == 0
    assert data["taskEachHead"] * data["gradOutUbSize"] >= groups


@many_examples
@given(chips, draw_sizes(300_000), st.integers(2, 3000) | st.sampled_from([8, 64, 504]))
@example(Chip(40), 29_500, 64)
@example(Chip(48), 4500, 504)
def test_scatter_mean_grad_by_lines_omits_the_reported_rows(chip, rows, tail):
    tiling = compute_scatter_mean_grad_tiling(chip, 1, rows, 5, tail)
    data, ranges = tiling.data, []
    for core in range(tiling.cores):
        count, last = data["taskNum"], data["taskLastLine"]
        if core >= data["bigCoreNum"]:
            count, last = (count - 1, last) if last == 1 else (count, last - 1)
        start = get_first_task(core, data["bigCoreNum"], data["bacthSmallCore"] + 1)
        ranges += split_range(start, count, data["taskEachLine"], last)
    assert count_unassigned_tasks(chip, tiling, ranges, rows) == count_lost_gradient_rows(tiling)
