"""Building kernel maps. Sites are given as `SortedSites.columns`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.core.tiling import choose_numpy_tile_size
from pointserve.operators.grouping.primitives.keys import pack_columns
from pointserve.operators.sparse_conv.geometry import Geometry


class KernelMap(NamedTuple):
    """`table[t, m]` is the input that output m reads through tap t, or -1. All arrays are int32.

    Inputs and outputs are numbered in sorted order. Input i is row `input_rows[i]` of the
    features, and output m is row `output_rows[m]` of the result.
    """

    table: Array
    input_rows: Array
    output_rows: Array


def run_per_tap(run: Run, stage: str, tap_count: int, process_tap: Callable[[int], None]) -> None:
    """Call `process_tap` for each tap in order, as one stage with a checkpoint per tap."""

    def process_taps(start: int, stop: int) -> None:
        for tap in range(start, stop):
            run.checkpoint()
            process_tap(tap)

    run.tiles(stage, tap_count, choose_numpy_tile_size(1), process_taps, serial=True)


def create_identity_map(run: Run, row_count: int) -> KernelMap:
    """Return the map with one tap, through which each row reads itself."""
    run.reserve(row_count, np.int32)
    rows = np.arange(row_count, dtype=np.int32)
    return KernelMap(rows[None], rows, rows)


@Primitive
def build_kernel_map(run: Run, inputs: Array, outputs: Array, geometry: Geometry) -> Array:
    """Return the `KernelMap.table` from the distinct `inputs` to `outputs`."""
    input_count = inputs.shape[1]
    table = run.full((geometry.tap_count, outputs.shape[1]), -1, np.int32)
    run.reserve(input_count + outputs.shape[1], np.int64, copies=16)
    origins = outputs * np.array([1, *geometry.stride])[:, None]

    def match_tap(tap: int) -> None:
        steps = np.array(np.unravel_index(tap, geometry.kernel))
        queries = origins + np.append(0, steps * geometry.dilation - geometry.padding)[:, None]
        valid = np.flatnonzero(((queries >= 0) & (queries <= INT32_MAX)).all(axis=0))
        keys, _ = pack_columns(np.hstack([inputs, queries[:, valid]]))
        input_keys, query_keys = np.split(keys, [input_count])
        index = np.searchsorted(input_keys, query_keys)
        table[tap, valid] = np.where(np.append(input_keys, -1)[index] == query_keys, index, -1)

    run_per_tap(run, "match", geometry.tap_count if table.size else 0, match_tap)
    return table


@Primitive
def transpose_table(run: Run, table: Array, input_count: int) -> Array:
    """Return [K,input_count]: the output that reads each input through each tap, or -1."""
    transposed = run.full((len(table), input_count), -1, np.int32)

    def transpose_tap(tap: int) -> None:
        outputs = np.flatnonzero(table[tap] >= 0)
        transposed[tap, table[tap, outputs]] = outputs

    run_per_tap(run, "transpose", len(table), transpose_tap)
    return transposed


@Primitive
def expand_submanifold_map(
    run: Run, table: Array, site_index: Array, order: Array, for_gradient: bool
) -> KernelMap:
    """Extend the submanifold `table` [K,U] of distinct sites to N rows in which sites repeat.

    Row i is at site `site_index[i]`, and `order` sorts the rows stably. Each row reads itself
    through the center tap. Through the other taps it reads the lowest row of a site.

    With `for_gradient`, only lowest rows have other taps, and they read site u from row N + u,
    which holds the sum of that site's rows.
    """
    (tap_count, site_count), row_count = table.shape, len(order)
    expanded = run.empty((tap_count, row_count), np.int32)
    run.reserve(row_count, np.int64, copies=5)
    sites = site_index[order].astype(np.intp)
    is_lowest = np.diff(sites, prepend=-1) > 0
    repeats = np.flatnonzero(~is_lowest)

    def expand_taps(start: int, stop: int) -> None:
        # The mode "raise" would buffer `out`.
        table[start:stop].take(sites, axis=1, out=expanded[start:stop], mode="wrap")
        if for_gradient:
            expanded[start:stop, repeats] = -1

    run.distribute_tasks("expand", tap_count, row_count, expand_taps)
    expanded[tap_count // 2] = site_count + np.arange(row_count)
    site_rows = row_count + np.arange(site_count) if for_gradient else order[is_lowest]
    return KernelMap(expanded, np.concatenate([site_rows, order], dtype=np.int32), order)
