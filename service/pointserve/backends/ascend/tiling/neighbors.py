"""RadiusTilingData: whole batches are distributed over the cores."""

from pointserve.backends.ascend.chips import Chip, KernelTiling


def compute_radius_tiling(
    chip: Chip,
    dimension_count: int,
    x_count: int,
    y_count: int,
    batch_count: int,
    r_squared: float,
    max_neighbor_count: int,
) -> KernelTiling:
    core_count = min(batch_count, chip.cores)
    small_core_tasks, head_core_count = divmod(batch_count, chip.cores)
    ptr_bytes = (4 * (small_core_tasks + 2) // 32 + 1) * 32
    data = {
        "coordinateDim": dimension_count,
        "batchSize": batch_count,
        "numPointsX": x_count,
        "numPointsY": y_count,
        "maxNumNeighbors": max_neighbor_count,
        "usedCoreNum": core_count,
        "headCoreNum": head_core_count,
        "batchPerCore": small_core_tasks + 1,
        "batchPerCoreTail": small_core_tasks,
        "bufferSizePtr": ptr_bytes,
        "bufferSizePoints": 65536,
        "numLocalPtr": ptr_bytes // 4,
        "numLocalPoints": 2048,
        "r": r_squared,
    }
    return KernelTiling(0, core_count, data)
