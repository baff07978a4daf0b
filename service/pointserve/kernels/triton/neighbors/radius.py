"""`radius` and `ball_query`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointserve.core.run import Run
from pointserve.kernels.triton.launch import allocate, allocate_filled, launch, register_kernel
from pointserve.kernels.triton.spatial.matches import Search, find_edges, select_lowest_rows
from pointserve.kernels.triton.spatial.tree import build_tree
from pointserve.operators.neighbors.primitives import search

_BLOCK_SIZE = 1024

type Clouds = tuple[Tensor, Tensor, Tensor, Tensor]


def _prepare_search(run: Run, clouds: Clouds, r: float, min_radius: float = 0) -> Search:
    x, y, ptr_x, ptr_y = clouds
    tree, _ = build_tree(run, x, x, ptr_x)
    return Search(tree, len(x), y, ptr_y, ptr_x, r, min_radius)


@register_kernel(search.find_radius_edges)
def find_radius_edges(run: Run, clouds: Clouds, r: float, max_count: int) -> Tensor:
    if not (len(clouds[1]) and max_count):
        return allocate(run, (2, 0), torch.int32)
    return find_edges(run, _prepare_search(run, clouds, r), max_count)


@register_kernel(search.find_ball_neighbors)
def find_ball_neighbors(
    run: Run, clouds: Clouds, min_radius: float, r: float, k: int
) -> tuple[Tensor, Tensor]:
    x, y, _, _ = clouds
    table = allocate(run, (len(y), k), torch.int32)
    if len(x) and table.numel():
        counts = select_lowest_rows(run, _prepare_search(run, clouds, r, min_radius), table)
    else:
        counts = allocate_filled(run, len(y), 0, torch.int32)
    return pad_table(run, table, counts), counts


def pad_table(run: Run, table: Tensor, counts: Tensor) -> Tensor:
    """Fill each row of `table` after its `counts` entries with its first entry, or with -1."""
    arguments = table, counts, table.numel(), table.shape[1]
    launch(run, _pad_table_kernel, table.numel(), _BLOCK_SIZE, *arguments, block_size=_BLOCK_SIZE)
    return table


@triton.jit(do_not_specialize=["element_count", "width"])
def _pad_table_kernel(table, counts, element_count, width, block_size: tl.constexpr):
    elements = tl.program_id(0).to(tl.int64) * block_size + tl.arange(0, block_size)
    rows = elements // width
    count = tl.load(counts + rows, elements < element_count, other=width)
    is_padding = elements - rows * width >= count
    first = tl.load(table + rows * width, is_padding & (count > 0), other=-1)
    tl.store(table + elements, first, is_padding)
