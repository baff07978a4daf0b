"""SparseInverseConv3dTilingData: feature rows are split over the cores, and copied in chunks."""

from pointserve.backends.ascend.chips import Chip, KernelTiling, ceil_div, get_last_chunk_size


def compute_img2col_tiling(
    chip: Chip, row_count: int, channel_count: int, tap_count: int
) -> KernelTiling:
    chunk_size = (chip.buffer_size - 1024) // (4 * (1 + tap_count + channel_count)) // 2
    rows_per_core = ceil_div(row_count, chip.cores)
    last_core_rows = get_last_chunk_size(row_count, rows_per_core)
    data: dict[str, int | float] = {
        "inChannel": channel_count,
        "kernelSize": tap_count,
        "moveLen": chunk_size,
        "vectorCoreTask": rows_per_core,
        "vectorLastCoreTask": last_core_rows,
        "coreRepeatTimes": ceil_div(rows_per_core, chunk_size),
        "coreMoveLenTail": get_last_chunk_size(rows_per_core, chunk_size),
        "lastCoreRepeatTimes": ceil_div(last_core_rows, chunk_size),
        "lastCoreMoveLenTail": get_last_chunk_size(last_core_rows, chunk_size),
    }
    return KernelTiling(0, ceil_div(row_count, rows_per_core), data)
