"""Choosing tile sizes, and running a stage's tiles on several threads."""

import math
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

from pointserve.core.results import CoreShare, Stage

# Elements in the temporary arrays of one NumPy tile.
NUMPY_TILE_ELEMENTS = 1 << 19
# The shortest tile that is worth handing to another thread.
MIN_TILE_NS = 40_000


class Executor(Protocol):
    def run_parallel(self, function: Callable[[int], None], thread_count: int) -> None: ...


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def choose_numpy_tile_size(elements_per_task: float) -> int:
    """Return the tasks per tile, where each task takes this many temporary elements."""
    return max(1, int(NUMPY_TILE_ELEMENTS / max(elements_per_task, 1)))


def choose_tile_size(task_count: int, ns_per_task: float) -> int:
    """Return a tile size that splits the tasks evenly, independently of the thread count.

    Threads contend for the GIL between tiles, so a longer stage has both more and longer tiles.
    """
    max_tile_count = int(task_count * ns_per_task) // MIN_TILE_NS
    if max_tile_count < 2:
        return task_count or 1
    tile_count = min(max_tile_count, 3 * math.isqrt(max_tile_count))
    return ceil_div(task_count, 1 << tile_count.bit_length() - 1)


def choose_partial_sum_tile_size(
    task_count: int, accumulator_count: int, ns_per_task: float
) -> int:
    """Return a tile size for tiles that each have private accumulators, merged afterwards."""
    max_tile_count = 1 << max((task_count // (4 * accumulator_count + 1)).bit_length() - 1, 0)
    return max(choose_tile_size(task_count, ns_per_task), ceil_div(task_count, max_tile_count))


def run_stage[T](
    stage: Stage,
    work: Callable[..., T],
    args: tuple[Any, ...],
    checkpoint: Callable[[], None],
    executor: Executor | None,
    thread_count: int,
) -> list[T]:
    """Call `work(start, stop, *args)` for each tile, and add each thread's share to `stage`."""
    task_count, tile_size, tile_count = stage.tasks, stage.tile_size, stage.tiles
    # Each thread starts on a contiguous range, so that two rarely fault in the same page.
    queues = [
        deque(range(tile_count * n // thread_count, tile_count * (n + 1) // thread_count))
        for n in range(thread_count)
    ]
    results: list[Any] = [None] * tile_count

    def process_tiles(thread_index: int) -> None:
        """Run this thread's tiles, and then steal from the end of the longest queue."""
        queue, completed_count, start_time = queues[thread_index], 0, perf_counter()
        try:
            while queue or any(queues):
                try:
                    tile = queue.popleft() if queue else max(queues, key=len).pop()
                except IndexError:  # Another thread emptied the queue first.
                    continue
                checkpoint()
                start = tile * tile_size
                stop = min(start + tile_size, task_count)
                results[tile] = work(start, stop, *args)
                completed_count += stop - start
        except BaseException:
            for queue in queues:
                queue.clear()
            raise
        if completed_count:
            stage.per_core.append(CoreShare(completed_count, (perf_counter() - start_time) * 1e3))

    if executor:
        executor.run_parallel(process_tiles, thread_count)
    else:
        process_tiles(0)
    return results
