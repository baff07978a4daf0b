"""The adapter for `radius`."""

import math
from typing import ClassVar

import numpy as np

from pointserve.backends.ascend.adapter import Adapter, DeviceFunction, TestCases
from pointserve.backends.ascend.chips import Chip, KernelTiling
from pointserve.backends.ascend.limits import (
    Violations,
    check_int32_offset,
    check_maximum,
    report_unsupported,
)
from pointserve.backends.ascend.tiling.neighbors import compute_radius_tiling
from pointserve.core.arrays import Array
from pointserve.core.operator import Call
from pointserve.core.run import Run


class RadiusAdapter(Adapter):
    input_shapes: ClassVar = {
        "x": "N D",
        "y": "M D",
        "ptr_x": "B",
        "ptr_y": "B",
        "batch_x": "N",
        "batch_y": "M",
    }
    attribute_names = ("r", "max_num_neighbors")
    channel_input = "x"

    def __init__(self, call: Call, run: Run) -> None:
        super().__init__(call, run)
        (x_ids, x_batch_count), (y_ids, y_batch_count) = map(self._get_batch_ids, "xy")
        self.batch_count = max(x_batch_count, y_batch_count)
        # The device gets only the batches that have a point on either side.
        used_ids = np.union1d(x_ids, y_ids)
        self.ptr_x, self.ptr_y = (
            np.append(np.searchsorted(ids, used_ids), len(ids)).astype(np.int32)
            for ids in (x_ids, y_ids)
        )
        self.max_x_count = int(np.diff(self.ptr_x).max(initial=0))
        self.max_y_count = int(np.diff(self.ptr_y).max(initial=0))
        max_count = self.attrs["max_num_neighbors"]
        self.max_neighbor_count = self.max_x_count if max_count is None else max_count
        self.r_squared = float(np.square(np.float32(self.attrs["r"])))

    def _get_batch_ids(self, side: str) -> tuple[Array, int]:
        """Return the batch id of each point of `x` or `y`, and the number of batches."""
        point_count = len(self.inputs[side])
        self.run.reserve(point_count, np.int64, copies=3)
        if (ptr := self.inputs.get(f"ptr_{side}")) is not None:
            return np.searchsorted(ptr, np.arange(point_count), side="right") - 1, len(ptr) - 1
        if (ids := self.inputs.get(f"batch_{side}")) is not None:
            return ids, int(ids.max(initial=-1)) + 1
        return np.zeros(point_count, np.int32), 1

    def check_limits(self) -> Violations:
        yield from check_maximum(8, "x", self.get_channel_count(), "coordinates per point")
        yield from check_maximum(1024, "the call", self.batch_count, "batches")
        yield from check_maximum(512, "x", self.max_x_count, "points in one batch")
        yield from check_maximum(512, "y", self.max_y_count, "points in one batch")
        edge_capacity = len(self.inputs["y"]) * self.max_neighbor_count
        yield from check_int32_offset("2 * Ny * max_num_neighbors", 2 * edge_capacity)
        if self.attrs["max_num_neighbors"] == 0:
            yield report_unsupported("max_num_neighbors is 0; the device requires at least 1")
        if math.isinf(self.r_squared):
            yield report_unsupported(f"r is {self.attrs['r']:g}, whose square overflows float32")

    def compute_tiling(self, chip: Chip) -> KernelTiling | None:
        if not self.batch_count or math.isinf(self.r_squared):
            return None
        (x_count, dimension_count), y_count = self.inputs["x"].shape, len(self.inputs["y"])
        sizes = dimension_count, x_count, y_count, self.batch_count
        return compute_radius_tiling(chip, *sizes, self.r_squared, self.max_neighbor_count)

    def compute_outputs(self, device: DeviceFunction) -> dict[str, Array]:
        return device(
            {
                "x": self.inputs["x"],
                "y": self.inputs["y"],
                "ptr_x": self.ptr_x,
                "ptr_y": self.ptr_y,
            },
            r=self.attrs["r"],
            max_neighbor_count=min(self.max_neighbor_count, self.max_x_count),
        )

    @staticmethod
    def generate_test_cases(rng: np.random.Generator) -> TestCases:
        for dimension_count, max_neighbor_count in (3, 4), (2, None):
            yield {
                "x": rng.random((2000, dimension_count)),
                "y": rng.random((300, dimension_count)),
                "batch_x": np.sort(rng.integers(0, 50, 2000)),
                "batch_y": np.sort(rng.integers(0, 50, 300)),
                "r": 0.3,
                "max_num_neighbors": max_neighbor_count,
            }
