"""Sites that are sorted once, and that cache the kernel maps built on them."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.constraints import require_range
from pointserve.core.dtypes import INT32
from pointserve.core.prepared import PreparedIndex
from pointserve.core.run import Run
from pointserve.operators.grouping.primitives import gather_groups, group_rows, reduce_groups
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.geometry import Geometry
from pointserve.operators.sparse_conv.primitives import KernelMap


class Sites(PreparedIndex):
    """Rows of (batch, *coordinates), with their sorted `columns` and `order` (see `SortedSites`).

    Other sites are referenced weakly, so a kernel map is freed with either of its two sites.
    """

    def __init__(self, run: Run, array: Array, name: str) -> None:
        require_range(run, name, array, 0, INT32_MAX, "a non-negative coordinate")
        self._initialize(array, primitives.sort_sites(run, array), None)

    def _initialize(
        self, array: Array, sorted_sites: primitives.SortedSites, grid: tuple[int, ...] | None
    ) -> None:
        self.array = array
        self.columns, self.order, self.repeat_count = sorted_sites
        # The spatial shape, if a kernel produced the sites. They are then distinct and inside it.
        self._grid = grid
        self._outputs: WeakValueDictionary[object, Sites] = WeakValueDictionary()
        # By output sites, then by geometry and whether the map is transposed.
        self._kernel_maps: WeakKeyDictionary[Sites, dict[tuple[Geometry, bool], KernelMap]]
        self._kernel_maps = WeakKeyDictionary()
        self._has_repeats = None if grid is None else False
        self._distinct: DistinctSites | None = None
        self._expanded_maps: dict[tuple[Geometry, bool], KernelMap] = {}

    @classmethod
    def from_sorted(
        cls, array: Array, sorted_sites: primitives.SortedSites, grid: tuple[int, ...] | None = None
    ) -> Sites:
        """Wrap sites that are already sorted. `grid` marks them as distinct and inside it."""
        sites = cls.__new__(cls)
        sites._initialize(array, sorted_sites, grid)
        return sites

    @property
    def axis_count(self) -> int:
        return self.array.shape[1] - 1

    @property
    def nbytes(self) -> int:
        arrays = [self.columns, self.order]
        arrays += [each.table for maps in self._kernel_maps.values() for each in maps.values()]
        arrays += [array for each in self._expanded_maps.values() for array in each[:2]]
        if self._distinct and self._distinct.site_index is not None:
            arrays += [self._distinct.sites.array, self._distinct.site_index]
        return sum(array.nbytes for array in arrays)

    @property
    def dependencies(self) -> list[PreparedIndex]:
        return [self._distinct.sites] if self._distinct else []

    def require_distinct(self, run: Run, name: str) -> None:
        if self._has_repeats is not False:
            primitives.require_distinct_sites(run, name, self.array, self.repeat_count)
            run.call_after_constraints(self.mark_distinct)

    def mark_distinct(self) -> None:
        """Record that no site repeats, so that later calls need no synchronization to check it."""
        self._has_repeats = False

    def require_inside(self, run: Run, name: str, spatial_shape: tuple[int, ...]) -> None:
        if self._grid is None or any(a > b for a, b in zip(self._grid, spatial_shape, strict=True)):
            primitives.require_sites_in_grid(run, name, self.array, self.columns, spatial_shape)

    def get_distinct(self, run: Run) -> DistinctSites:
        """Return these sites without their repeats. The first call reads from the device."""
        if self._has_repeats is None:
            self._has_repeats = run.read_sizes(self.repeat_count) != [0]
        if self._has_repeats and self._distinct is None:
            indices, site_index = group_rows(run, self.array)
            sites = Sites.from_sorted(indices, primitives.sort_sites(run, indices))
            self._distinct = DistinctSites(sites, site_index)
        return self._distinct or DistinctSites(self)

    def get_outputs(
        self, run: Run, geometry: Geometry, out_shape: tuple[int, ...], *, transposed: bool = False
    ) -> Sites:
        """Return the sites in a grid of `out_shape` that these reach, in ascending order."""
        key = geometry, out_shape, transposed
        if (outputs := self._outputs.get(key)) is None:
            run.check_allocation((geometry.tap_count, len(self)), INT32)
            arrays = primitives.compute_output_coordinates(run, self.columns, *key)
            outputs = self._outputs[key] = Sites.from_sorted(*arrays, out_shape)
        return outputs

    def get_kernel_map(
        self, run: Run, geometry: Geometry, outputs: Sites, *, transposed: bool = False
    ) -> KernelMap:
        """Return the kernel map from these sites to `outputs`, or its transpose."""
        cache = self._kernel_maps.setdefault(outputs, {})
        if (geometry, transposed) not in cache:
            # The search takes time in proportion to the table of the larger side.
            run.check_allocation((geometry.tap_count, max(len(self), len(outputs))), INT32)
            if transposed:
                forward = self.get_kernel_map(run, geometry, outputs)
                table = primitives.transpose_table(run, forward.table, len(self))
                cache[geometry, True] = KernelMap(table, outputs.order, self.order)
            else:
                table = primitives.build_kernel_map(run, self.columns, outputs.columns, geometry)
                cache[geometry, False] = KernelMap(table, self.order, outputs.order)
        return cache[geometry, transposed]

    def get_expanded_map(
        self, run: Run, geometry: Geometry, *, for_gradient: bool = False
    ) -> KernelMap:
        """Return the submanifold kernel map of sites that repeat. See `expand_submanifold_map`."""
        if (key := (geometry, for_gradient)) not in self._expanded_maps:
            sites, site_index = self.get_distinct(run)
            assert site_index is not None
            table = sites.get_kernel_map(run, geometry, sites).table
            self._expanded_maps[key] = primitives.expand_submanifold_map(
                run, table, site_index, self.order, for_gradient
            )
        return self._expanded_maps[key]

    def set_kernel_map(
        self, geometry: Geometry, outputs: Sites, table: Array, out_shape: tuple[int, ...] = ()
    ) -> None:
        """Cache a `table` built earlier and, with `out_shape`, the result of `get_outputs`."""
        kernel_map = KernelMap(table, self.order, outputs.order)
        self._kernel_maps.setdefault(outputs, {})[geometry, False] = kernel_map
        if out_shape:
            self._outputs[geometry, out_shape, False] = outputs


class DistinctSites(NamedTuple):
    """Row i of some indices is row `site_index[i]` of `sites`. Without it, they are the same."""

    sites: Sites
    site_index: Array | None = None

    def sum_repeats(self, run: Run, values: Array) -> Array:
        """Return, for each distinct site, the sum of its rows of `values`."""
        if self.site_index is None:
            return values
        return reduce_groups(run, values, self.site_index, len(self.sites), "sum").values

    def fill_repeats(self, run: Run, values: Array) -> Array:
        """Return, for each row of the indices, its site's row of `values`."""
        return values if self.site_index is None else gather_groups(run, values, self.site_index)
