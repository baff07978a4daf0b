"""The adapters for RoI-aware pooling and its gradients."""

import math
from typing import ClassVar

import numpy as np

from pointserve.backends.ascend.adapter import Adapter, DeviceFunction, TestCases, run_on_cpu
from pointserve.backends.ascend.chips import Chip, KernelTiling
from pointserve.backends.ascend.limits import (
    Violations,
    check_int32_offset,
    check_maximum,
    check_values,
    report_unsupported,
)
from pointserve.backends.ascend.tiling.roi_pool import compute_maxpool_grad_tiling
from pointserve.core.arrays import Array
from pointserve.core.attributes import Triple, expand_to_axes
from pointserve.core.operator import Request
from pointserve.operators import OPERATORS

# The SDK's table has one row per cell: the point count, followed by the point indices.
_MAX_TABLE_WIDTH = 256
_MAX_GRAD_TABLE_WIDTH = 2048
_INITIAL_MAXIMUM = -1e10


class _ForwardKernelAdapter(Adapter):
    """The base of the operators for which the device's forward kernel builds the table."""

    @property
    def max_table_width(self) -> int:
        return min(_MAX_TABLE_WIDTH, len(self.inputs["pts"]))

    def check_cell_limits(self, grid: Triple) -> Violations:
        rois, points, max_width = self.inputs["rois"], self.inputs["pts"], self.max_table_width
        yield from check_maximum(100, "rois", len(rois), "boxes")
        yield from check_maximum(1000, "pts", len(points), "points")
        yield from check_maximum(1024, self.channel_input, self.get_channel_count(), "channels")
        yield from check_maximum(16, "a box", max(grid), "cells along one axis")
        if (width := self.attrs["max_pts_per_voxel"]) is not None:
            if not 2 <= width <= max_width:
                yield report_unsupported(
                    f"max_pts_per_voxel is {width}; the device supports 2 to {_MAX_TABLE_WIDTH}, "
                    "and at most the point count"
                )
        elif len(points) == 1:
            yield report_unsupported("pts has 1 point; the device requires at least 2")
        elif len(points) and self._is_any_cell_truncated(grid):
            yield report_unsupported(
                f"max_pts_per_voxel is not set, and a cell has {max_width} points or more; "
                f"the device keeps {max_width - 1}"
            )
        reason = "the device treats a NaN height as inside a box"
        yield from check_values("pts", points, np.isnan(points[:, 2]), reason)
        is_flat = (rois[:, 5] == 0) & (rois[:, 3] > 0) & (rois[:, 4] > 0)
        yield from check_values("rois", rois, is_flat, "the device divides by a box's height of 0")

    def _is_any_cell_truncated(self, grid: Triple) -> bool:
        """Return whether the widest table would omit any cell's highest point index."""
        points = self.inputs["pts"]
        point_indices = np.arange(len(points), dtype=np.float32)[:, None]
        inputs = {"rois": self.inputs["rois"], "pts": points, "pts_feature": point_indices}

        def find_last_points(width: int | None) -> Array:
            attrs = {"out_size": grid, "max_pts_per_voxel": width}
            request = Request(OPERATORS["roiaware_pool3d"], inputs, attrs)
            return run_on_cpu(request, self.run)["argmax"]

        return not np.array_equal(find_last_points(None), find_last_points(self.max_table_width))

    def call_device(self, device: DeviceFunction, **attrs: object) -> dict[str, Array]:
        width = self.attrs["max_pts_per_voxel"] or self.max_table_width
        tensors = {**self.inputs, "rois": self.inputs["rois"][:, :7]}
        return device(tensors, table_width=width, **attrs)


def _generate_scene(rng: np.random.Generator) -> dict[str, Array]:
    """Return overlapping rotated boxes, with points inside and outside them."""
    centers, sizes = rng.uniform(-2, 2, (50, 3)), rng.uniform(1, 4, (50, 3))
    rois = np.column_stack([centers, sizes, rng.uniform(-3, 3, 50)])
    return {"rois": rois, "pts": rng.uniform(-3, 3, (200, 3))}


class PoolAdapter(_ForwardKernelAdapter):
    input_shapes: ClassVar = {"rois": "R 7+", "pts": "N 3", "pts_feature": "N C"}
    attribute_names = ("out_size", "max_pts_per_voxel", "mode")
    attribute_choices: ClassVar = {"mode": ("max", "avg")}
    channel_input = "pts_feature"

    def check_limits(self) -> Violations:
        yield from self.check_cell_limits(expand_to_axes(self.attrs["out_size"]))
        if self.attrs["mode"] == "max":
            values = self.inputs["pts_feature"]
            reason = f"the device's max starts from {_INITIAL_MAXIMUM:g}, and ignores NaN"
            yield from check_values("pts_feature", values, ~(values > _INITIAL_MAXIMUM), reason)

    def compute_outputs(self, device: DeviceFunction) -> dict[str, Array]:
        grid = expand_to_axes(self.attrs["out_size"])
        shape = (len(self.inputs["rois"]), *grid, self.get_channel_count())
        self.run.check_allocation(shape, np.float32)
        return self.call_device(device, grid=grid, mode=self.attrs["mode"])

    @staticmethod
    def generate_test_cases(rng: np.random.Generator) -> TestCases:
        for mode, table_width in ("max", 3), ("avg", None):
            yield _generate_scene(rng) | {
                "pts_feature": rng.integers(-9, 9, (200, 11)).astype(float),
                "out_size": (2, 3, 1),
                "max_pts_per_voxel": table_width,
                "mode": mode,
            }


class AvgPoolGradAdapter(_ForwardKernelAdapter):
    input_shapes: ClassVar = {"rois": "R 7+", "pts": "N 3", "grad_out": "R X Y Z C"}
    attribute_names = ("max_pts_per_voxel",)
    channel_input = "grad_out"

    def check_limits(self) -> Violations:
        return self.check_cell_limits(self.inputs["grad_out"].shape[1:4])

    def compute_outputs(self, device: DeviceFunction) -> dict[str, Array]:
        return self.call_device(device)

    @staticmethod
    def generate_test_cases(rng: np.random.Generator) -> TestCases:
        grad_out = rng.normal(size=(50, 2, 3, 1, 11))
        yield _generate_scene(rng) | {"grad_out": grad_out, "max_pts_per_voxel": 4}


class MaxPoolGradAdapter(Adapter):
    input_shapes: ClassVar = {"argmax": "R X Y Z C", "grad_out": "R X Y Z C"}
    attribute_names = ("npoints",)
    channel_input = "grad_out"

    def _build_table(self) -> Array:
        """Return a table of each cell's distinct `argmax` entries.

        From 128 channels on, the published wheel may propagate gradients only to listed points.
        """
        argmax = self.inputs["argmax"]
        self.run.check_allocation(argmax.shape, np.int32, copies=5)
        points = np.sort(argmax, axis=-1)
        points[np.diff(points, prepend=np.int32(-1)) == 0] = -1
        counts = (points >= 0).sum(axis=-1, keepdims=True, dtype=np.int32)
        # The tiling rejects a table that is less than 2 wide.
        max_count = counts.max(initial=1)
        members = np.sort(points, axis=-1)[..., ::-1][..., :max_count]
        return np.concatenate([counts, members.clip(0)], axis=-1)

    def check_limits(self) -> Violations:
        grad, point_count = self.inputs["grad_out"], self.attrs["npoints"]
        channel_count = self.get_channel_count()
        yield from check_maximum(2048, "grad_out", channel_count, "channels")
        element_count = max(grad.size, point_count * channel_count)
        yield from check_int32_offset("the number of elements", element_count)
        if not point_count:
            yield report_unsupported("npoints is 0; the device requires at least 1")
        if channel_count >= _MAX_GRAD_TABLE_WIDTH:
            max_count, unit = self._build_table().shape[-1] - 1, "distinct points in one cell"
            yield from check_maximum(_MAX_GRAD_TABLE_WIDTH - 1, "argmax", max_count, unit)

    def compute_tiling(self, chip: Chip) -> KernelTiling | None:
        *grid, channel_count = self.inputs["grad_out"].shape
        sizes = math.prod(grid), channel_count
        point_count = self.attrs["npoints"]
        return compute_maxpool_grad_tiling(chip, *sizes, point_count) if all(sizes) else None

    def compute_outputs(self, device: DeviceFunction) -> dict[str, Array]:
        point_count = self.attrs["npoints"]
        self.run.check_allocation((point_count, self.get_channel_count()), np.float32)
        return device({**self.inputs, "table": self._build_table()}, point_count=point_count)

    @staticmethod
    def generate_test_cases(rng: np.random.Generator) -> TestCases:
        # The second case is large enough for the kernel that reads the table.
        for channel_count, point_count, choice_count in (11, 60, 60), (128, 2000, 4):
            shape = (7, 2, 3, 4, channel_count)
            argmax = rng.integers(-1, choice_count, shape)
            yield {"argmax": argmax, "grad_out": rng.normal(size=shape), "npoints": point_count}
