"""RoiawareMaxpool3dGradTilingData: the cells of all boxes are distributed over all cores."""

from pointserve.backends.ascend.chips import (
    Chip,
    KernelTiling,
    ceil_div,
    get_last_chunk_size,
    round_up,
)


def compute_maxpool_grad_tiling(
    chip: Chip, cell_count: int, channel_count: int, point_count: int
) -> KernelTiling:
    aligned_channels = round_up(channel_count, 8)
    data: dict[str, int | float] = {
        "totalTask": cell_count,
        "coreTask": ceil_div(cell_count, chip.cores),
        "firstSmallCoreIdx": get_last_chunk_size(cell_count, chip.cores),
        "singleLoopTask": min(
            3 * chip.buffer_size // (100 * aligned_channels), 255, 16320 // aligned_channels
        ),
        "singleLoopOutput": chip.buffer_size // (60 * aligned_channels),
        "channelAligned": aligned_channels,
        "channels": channel_count,
        "npoints": point_count,
    }
    return KernelTiling(0, chip.cores, data)
