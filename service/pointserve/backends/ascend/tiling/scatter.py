"""DynamicScatterTilingData and ScatterMeanGradTilingData."""

from pointserve.backends.ascend.chips import (
    Chip,
    KernelTiling,
    ceil_div,
    get_last_chunk_size,
    round_up,
)

_REDUCTION_KEYS = {"sum": 100, "mean": 101, "max": 102}
_SMALL_KEY, _LINE_KEY, _LARGE_KEY = 1, 2, 3


def compute_dynamic_scatter_tiling(
    chip: Chip, point_count: int, channel_count: int, voxel_count: int, reduction: str
) -> KernelTiling:
    rows_per_core = ceil_div(voxel_count, chip.cores)
    core_count = ceil_div(voxel_count, rows_per_core)
    last_core_rows = get_last_chunk_size(voxel_count, rows_per_core)
    aligned_channels = round_up(channel_count, 8)
    mask_bytes = ceil_div(channel_count, 8) if reduction == "max" else 0
    aligned_mask_bytes = round_up(mask_bytes, 32)
    available_bytes = (
        chip.buffer_size - 16384 - 4000 - 3 * aligned_mask_bytes - 4 * aligned_channels
    )
    data: dict[str, int | float] = {
        "totalPointNum": point_count,
        "totalVoxelNum": voxel_count,
        "featsDim": channel_count,
        "pointFeatsNum": point_count * channel_count,
        "voxelNumPerCore": rows_per_core,
        "voxelNumLastCore": last_core_rows,
        "voxelFeatsNumPerCore": rows_per_core * channel_count,
        "voxelFeatsNumLastCore": last_core_rows * channel_count,
        "alignedNum": 8,
        "featsDimAligned": aligned_channels,
        "availablePointNum": max(available_bytes, 0) // (4 * aligned_channels),
        "maskNum": point_count * mask_bytes,
        "maskDim": mask_bytes,
        "maskDimAligned": aligned_mask_bytes,
        "maskDimAlignedB16": aligned_mask_bytes // 2,
        "blockLen": aligned_channels // 8,
        "blockLenPad": 0 if aligned_channels == channel_count else 4 * channel_count,
        "blockLenMask": mask_bytes,
        "repeatTimes": channel_count // 64 + 1 if mask_bytes else 1,
        "usedCoreNum": core_count,
        "isFeatsAligned": int(aligned_channels == channel_count),
    }
    return KernelTiling(_REDUCTION_KEYS[reduction], core_count, data)


def compute_scatter_mean_grad_tiling(
    chip: Chip,
    head_count: int,
    row_count: int,
    group_count: int,
    tail_size: int,
    lane_count: int = 1,
) -> KernelTiling:
    """Tile an index [heads, rows, lanes] into a gradient [heads, groups, lanes, tail]."""
    available_bytes = chip.buffer_size - 4096
    if tail_size == 1:  # The binding moves the scattered axis last.
        head_count, lane_count = head_count * lane_count, 1
        key, core_count, kernel_fields = _tile_without_tail(
            chip.cores, available_bytes, head_count, row_count, group_count
        )
    else:
        key, core_count, kernel_fields = _tile_by_lines(
            chip.cores, available_bytes, head_count * row_count * lane_count, tail_size
        )
    common_fields = {
        "dimRange": row_count,
        "dimRangeOut": group_count,
        "paramsPro": lane_count * tail_size,
        "indexSumUbSize": 1,
        "gradInNum": head_count * row_count * lane_count * tail_size,
        "indexNum": head_count * row_count * lane_count,
        "gradOutNum": head_count * group_count * lane_count * tail_size,
        "countNum": head_count * group_count * lane_count,
        "tail": tail_size,
    }
    return KernelTiling(key, core_count, {**common_fields, **kernel_fields})


def count_lost_gradient_rows(tiling: KernelTiling) -> int:
    """Return the number of gradient rows that the kernel of key 2 leaves at zero.

    A core with one row fewer omits the final one-row task, but still truncates its last task.
    """
    data = tiling.data
    if tiling.key != _LINE_KEY or data["taskLastLine"] != 1 or data["taskNum"] < 2:
        return 0
    return int((tiling.cores - data["bigCoreNum"]) * (data["taskEachLine"] - 1))


def _tile_without_tail(
    core_count: int, available_bytes: int, head_count: int, row_count: int, group_count: int
) -> tuple[int, int, dict[str, int]]:
    index_slice = min(round_up(row_count, 8), 2048)
    grad_slice = round_up((available_bytes - 8 * index_slice) // 8, 8)
    if 8 * (group_count + row_count) < available_bytes:
        key, mode = _SMALL_KEY, 0
        data = _distribute_heads(
            core_count, head_count, available_bytes // (8 * (group_count + row_count))
        )
        grad_size, index_size = data["headTaskBig"] * group_count, data["headTaskBig"] * row_count
    elif group_count < grad_slice:
        key, mode = _SMALL_KEY, 1
        data = _distribute_heads(core_count, head_count, grad_slice // group_count)
        grad_size = data["headTaskBig"] * group_count
        index_size = round_up(min((available_bytes - 8 * grad_size) // 8, row_count), 8)
    else:
        key, mode = _LARGE_KEY, 3
        data = _distribute_slices(core_count, head_count, ceil_div(group_count, grad_slice))
        grad_size, index_size = grad_slice, index_slice
    data.update(tilingMode=mode, gradInUbSize=1, indexUbSize=index_size, gradOutUbSize=grad_size)
    return key, core_count if data["taskNumSmall"] else data["bigCoreNum"], data


def _distribute_heads(core_count: int, head_count: int, max_heads_per_task: int) -> dict[str, int]:
    big_core_tasks = ceil_div(head_count, core_count)
    data = {"bigCoreNum": head_count - (big_core_tasks - 1) * core_count, "taskEachHead": 1}
    for kind, core_heads in ("Big", big_core_tasks), ("Small", big_core_tasks - 1):
        rows_per_task = min(max_heads_per_task, core_heads)
        data[f"headTask{kind}"] = rows_per_task
        data[f"taskNum{kind}"] = ceil_div(core_heads, rows_per_task)
        data[f"headLastTask{kind}"] = get_last_chunk_size(core_heads, rows_per_task)
    return data


def _distribute_slices(core_count: int, head_count: int, slice_count: int) -> dict[str, int]:
    small_core_tasks, big_core_count = divmod(head_count * slice_count, core_count)
    return {
        "bigCoreNum": big_core_count,
        "taskEachHead": slice_count,
        "taskNumBig": small_core_tasks + 1,
        "taskNumSmall": small_core_tasks,
        **dict.fromkeys(
            ["headTaskBig", "headLastTaskBig", "headTaskSmall", "headLastTaskSmall"], 1
        ),
    }


def _tile_by_lines(
    core_count: int, available_bytes: int, line_count: int, tail_size: int
) -> tuple[int, int, dict[str, int]]:
    if line_count <= 8:
        big_core_tasks, small_core_tasks, core_count, big_core_count = line_count, 1, 1, 1
    else:
        big_core_tasks = max(ceil_div(line_count, core_count), 4)
        small_core_tasks, core_count = big_core_tasks - 1, ceil_div(line_count, big_core_tasks)
        big_core_count = line_count - small_core_tasks * core_count
    if tail_size % 8 == 0 and tail_size < 512:
        rows_per_task = min(
            big_core_tasks, (available_bytes - 8 * tail_size) // 4 // (tail_size + 1)
        )
        buffers = {
            "tilingMode": 1,
            "indexUbSize": round_up(rows_per_task, 8),
            "ubTailNum": tail_size,
            "gradOutUbSize": tail_size,
            "gradInUbSize": tail_size * rows_per_task,
        }
    else:
        rows_per_task = min(
            big_core_tasks, (available_bytes - 8 * min(round_up(tail_size, 8), 2048)) // 4
        )
        chunk_size = min((available_bytes - 4 * rows_per_task) // 64 * 8, round_up(tail_size, 8))
        buffers = {
            "tilingMode": 0,
            "indexUbSize": rows_per_task,
            "ubTailNum": chunk_size,
            "gradOutUbSize": 2 * chunk_size,
            "gradInUbSize": 0,
        }
    task_fields = {
        "bigCoreNum": big_core_count,
        "bacthSmallCore": small_core_tasks,  # The SDK's spelling.
        "taskNum": ceil_div(big_core_tasks, rows_per_task),
        "taskEachLine": rows_per_task,
        "taskLastLine": get_last_chunk_size(big_core_tasks, rows_per_task),
    }
    return _LINE_KEY, core_count, task_fields | buffers
